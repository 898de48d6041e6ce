"""Indexes the functions of a whole driver, so that the rewriter can follow calls from one file into another.

It also numbers the functions and the *sites*, the places in the source at which rewritten code may access a
register or force a value. The run time identifies both by these numbers.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Literal

from drivershim.register_port import AccessSite
from drivershim.rewriter.kernel_api import KernelApi
from drivershim.rewriter.source import PreprocessedUnit
from drivershim.rewriter.syntax_tree import Category, Function, NodeKind, SyntaxNode, Unit, Variable
from drivershim.symbols.rewritten import AccessorCall

_PURE_BUILTIN = re.compile(r"__builtin_((ffs|clz|ctz|clrsb|popcount|parity)l{0,2}|l{0,2}abs|bswap\d+)")
_UNCALLED_NAME = re.compile(r"\b\w+\b(?!\s*\()")

# A function that is called through a pointer is known only by which of its parameters are integers.
_Callee = Function | tuple[bool, ...]
Callbacks = dict[Variable, Function]  # the functions that some of a function's parameters point to


class DriverIndex:
    """All the parsed functions of a driver, and the sites that have been numbered so far."""

    def __init__(self, units: Mapping[PreprocessedUnit, Unit], api: KernelApi) -> None:
        self.api = api
        self.sites: list[AccessSite] = []
        functions = [function for unit in units.values() for function in unit.functions]
        self.numbers = {function: number for number, function in enumerate(functions, 1)}
        self._units: dict[PreprocessedUnit, dict[str, Function | None]] = {
            source: {function.name: function for function in unit.functions}
            | dict.fromkeys(function.name for function in unit.unrewritten)
            for source, unit in units.items()
        }
        self._exported = {function.name: function for function in functions if not function.is_static}
        self._calls_of: dict[_Callee | None, list[tuple[Function, SyntaxNode]]] = {}
        self._readers = self._find_readers(functions)

    def functions_in(self, source: PreprocessedUnit) -> list[Function]:
        return [function for function in self._units[source].values() if function]

    def target(self, caller: Function, call: SyntaxNode) -> Function | None:
        """Returns the function that a direct call calls, or None if it is not a rewritten one."""
        return self._named(caller, call.callee)

    def pointee(self, function: Function, pointer: SyntaxNode, callbacks: Callbacks) -> Function | None:
        """Returns the rewritten function that an expression points to, if that is known."""
        while pointer.kind in (NodeKind.ADDRESS, NodeKind.DEREFERENCE) and _is_function(pointer):
            pointer = pointer.children[0]
        if pointer.variable:
            return callbacks.get(pointer.variable)
        is_named = pointer.kind is NodeKind.NAME and pointer.type.category is Category.FUNCTION
        return self._named(function, pointer.name) if is_named else None

    def callbacks_passed(
        self, caller: Function, call: SyntaxNode, callee: Function, callbacks: Callbacks
    ) -> Callbacks:
        """Returns the functions that a call passes in parameters which the callee never changes."""
        return {
            parameter: pointee
            for parameter, argument in zip(callee.parameters, call.children[1:], strict=False)
            if parameter.keeps_first_value
            and not parameter.address_taken
            and (pointee := self.pointee(caller, argument, callbacks))
        }

    def callbacks_of(self, function: Function, callees: tuple[Function, ...] = ()) -> Iterator[Callbacks]:
        """Yields the functions that each direct call of `function` passes to it, also through wrappers."""
        for caller, call in self._calls_of.get(function, ()):
            passed = {argument.variable for argument in call.children[1:]}
            forwards = any(each in passed and each.is_function_pointer for each in caller.parameters)
            outer = (
                [*self.callbacks_of(caller, (*callees, function))]
                if forwards and caller not in callees
                else []
            )
            for callbacks in outer or [{}]:
                yield self.callbacks_passed(caller, call, function, callbacks)

    def is_pure(self, name: str) -> bool:
        """Returns whether the result of this kernel function or builtin depends on its arguments alone."""
        return name in self.api.pure or bool(_PURE_BUILTIN.fullmatch(name))

    def reads_registers(self, function: Function, node: SyntaxNode) -> bool:
        """Returns whether the code at `node` may read a register, directly or through the functions it calls.

        A call through a pointer counts if a function that reads one could be behind it.
        """
        return any(
            self.api.reads_registers(call.callee) or self._reached_by(function, call) in self._readers
            for call in _calls(node)
        )

    def accesses_in(self, source: PreprocessedUnit) -> list[AccessorCall]:
        """Returns every call of a register accessor in the unit's functions."""
        accesses = []
        for function in self.functions_in(source):
            for call in _calls(function.body):
                if self.api.accesses_registers(call.callee):
                    file, line = source.place(call.start)
                    name = PreprocessedUnit.decode(function.name)
                    kind: Literal["read", "write"] = (
                        "read" if self.api.reads_registers(call.callee) else "write"
                    )
                    accesses.append(
                        AccessorCall(file, name, line, kind, call.callee, self.api.width(call.callee))
                    )
        return accesses

    def new_site(self, source: PreprocessedUnit, function: str, offset: int) -> int:
        """Adds a site for a place in a function, and returns its number."""
        file, line = source.place(offset)
        self.sites.append(AccessSite(len(self.sites), file, PreprocessedUnit.decode(function), line))
        return len(self.sites) - 1

    def _named(self, user: Function, name: str) -> Function | None:
        return self._units[user.source].get(name, self._exported.get(name))

    def _reached_by(self, caller: Function, call: SyntaxNode) -> _Callee | None:
        if call.callee:
            return self.target(caller, call)
        return tuple(argument.type.is_integer for argument in call.children[1:])

    def _find_readers(self, functions: list[Function]) -> set[_Callee]:
        """Returns the functions, and the kinds of function pointer, whose calls may read a register."""
        pending: list[_Callee] = []
        for function in functions:
            for call in _calls(function.body):
                self._calls_of.setdefault(self._reached_by(function, call), []).append((function, call))
                if self.api.reads_registers(call.callee):
                    pending.append(function)
        # The text is searched, since tables of operations lie outside any function.
        uncalled = {name for source in self._units for name in _UNCALLED_NAME.findall(source.text)}
        readers: set[_Callee] = set()
        while pending:
            reader = pending.pop()
            if reader in readers:
                continue
            readers.add(reader)
            pending += (caller for caller, _ in self._calls_of.get(reader, ()))
            if isinstance(reader, Function) and reader.name in uncalled:
                pending.append(tuple(parameter.type.is_integer for parameter in reader.parameters))
        return readers


def _is_function(operation: SyntaxNode) -> bool:
    """Returns whether a `&` or `*` is that of a function, and so changes nothing."""
    function = operation.children[0] if operation.kind is NodeKind.ADDRESS else operation
    return function.type.category is Category.FUNCTION


def _calls(node: SyntaxNode) -> list[SyntaxNode]:
    return [part for part in node.walk() if part.kind is NodeKind.CALL]
