"""Indexes the functions of a whole driver, so that the rewriter can follow calls from one file into another.

It also numbers the functions and the *sites*, the places in the source at which rewritten code may access a
register or force a value. The run time identifies both by these numbers.
"""

import re
from collections.abc import Mapping

from drivershim.register_port import AccessSite
from drivershim.rewriter.kernel_api import KernelApi
from drivershim.rewriter.source import PreprocessedUnit
from drivershim.rewriter.syntax_tree import Function, NodeKind, SyntaxNode
from drivershim.symbols.rewritten import AccessorCall

_PURE_BUILTIN = re.compile(r"__builtin_((ffs|clz|ctz|clrsb|popcount|parity)l{0,2}|l{0,2}abs|bswap\d+)")
_UNCALLED_NAME = re.compile(r"\b\w+\b(?!\s*\()")

# A function that is called through a pointer is known only by which of its parameters are integers.
_Callee = Function | tuple[bool, ...]


class DriverIndex:
    """All the parsed functions of a driver, and the sites that have been numbered so far."""

    def __init__(self, units: Mapping[PreprocessedUnit, list[Function]], api: KernelApi) -> None:
        self.api = api
        self.sites: list[AccessSite] = []
        functions = [function for unit in units.values() for function in unit]
        self.numbers = {function: number for number, function in enumerate(functions, 1)}
        self._units = {
            source: {function.name: function for function in unit} for source, unit in units.items()
        }
        self._exported = {function.name: function for function in functions if not function.is_static}
        self._readers = self._find_readers(functions)

    def functions_in(self, source: PreprocessedUnit) -> list[Function]:
        return list(self._units[source].values())

    def target(self, caller: Function, call: SyntaxNode) -> Function | None:
        """Returns the function that a direct call calls, or None if the driver does not define it."""
        return self._units[caller.source].get(call.callee) or self._exported.get(call.callee)

    def is_pure(self, name: str) -> bool:
        """Returns whether the result of this kernel function or builtin depends on its arguments alone."""
        return name in self.api.pure or bool(_PURE_BUILTIN.fullmatch(name))

    def reads_registers(self, function: Function, node: SyntaxNode) -> bool:
        """Returns whether the code at `node` may read a register, directly or through the functions it calls.

        A call through a pointer counts if a function that reads one could be behind it.
        """
        return any(
            call.callee in self.api.readers or self._reached_by(function, call) in self._readers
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
                    is_read = call.callee in self.api.readers
                    accesses.append(
                        AccessorCall(file, name, line, "read" if is_read else "write", call.callee)
                    )
        return accesses

    def new_site(self, function: Function, node: SyntaxNode) -> int:
        """Adds a site for the node's place in the source, and returns its number."""
        file, line = function.source.place(node.start)
        self.sites.append(AccessSite(len(self.sites), file, PreprocessedUnit.decode(function.name), line))
        return len(self.sites) - 1

    def _reached_by(self, caller: Function, call: SyntaxNode) -> _Callee | None:
        if call.callee:
            return self.target(caller, call)
        return tuple(argument.type.is_integer for argument in call.children[1:])

    def _find_readers(self, functions: list[Function]) -> set[_Callee]:
        """Returns the functions, and the kinds of function pointer, whose calls may read a register."""
        callers: dict[_Callee | None, list[Function]] = {}
        pending: list[_Callee] = []
        for function in functions:
            for call in _calls(function.body):
                callers.setdefault(self._reached_by(function, call), []).append(function)
                if call.callee in self.api.readers:
                    pending.append(function)
        # The text is searched, since tables of operations lie outside any function.
        uncalled = {name for source in self._units for name in _UNCALLED_NAME.findall(source.text)}
        readers = set()
        while pending:
            reader = pending.pop()
            readers.add(reader)
            pending += callers.pop(reader, [])
            if isinstance(reader, Function) and reader.name in uncalled:
                pending.append(tuple(parameter.type.is_integer for parameter in reader.parameters))
        return readers


def _calls(node: SyntaxNode) -> list[SyntaxNode]:
    return [part for part in node.walk() if part.kind is NodeKind.CALL]
