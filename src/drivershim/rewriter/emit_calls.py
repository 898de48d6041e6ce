"""Writes calls. Arguments are evaluated from left to right, and only then is any of them forced."""

from collections.abc import Callable

from drivershim.rewriter.function_context import FunctionContext, sequence
from drivershim.rewriter.kernel_api import ArgumentSpan, MemoryUse
from drivershim.rewriter.parse_expressions import POINTER
from drivershim.rewriter.syntax_tree import Category, NodeKind, SyntaxNode

_SCALARS = (Category.INTEGER, Category.POINTER, Category.ARRAY, Category.FUNCTION)


class CallWriter:
    def __init__(
        self, frame: FunctionContext, pair: Callable[[SyntaxNode], str], plain: Callable[[SyntaxNode], str]
    ) -> None:
        self.frame = frame
        self.pair = pair
        self.plain = plain

    def write(self, node: SyntaxNode) -> str:
        """A pair if the result is an integer, and otherwise plain C."""
        return _Call(self, node).write()


class _Call:
    def __init__(self, writer: CallWriter, node: SyntaxNode) -> None:
        self._writer = writer
        self._frame = writer.frame
        self._node = node
        self._arguments = node.children[1:]
        self._site = self._frame.site(node)
        self._steps: list[str] = []
        self._held: list[str] = []  # the variable that holds each argument

    def write(self) -> str:
        result = self._direct() if self._node.callee else self._indirect()
        if all(argument.type.category in _SCALARS for argument in self._arguments):
            return sequence(*self._steps, result)
        # Only a declaration can hold a structure, and the block around it ends a compound literal's life.
        for argument in self._arguments:
            if argument.type.category is not Category.OTHER and any(
                part.kind is NodeKind.LITERAL for part in argument.walk()
            ):
                cause = "a compound literal cannot be kept alive beside a structure argument: name it"
                raise self._frame.function.source.refusal(argument.start, cause)
        return f"({{ {'; '.join(self._steps)}; {result}; }})"

    def _direct(self) -> str:
        program, name = self._frame.program, self._node.callee
        api = program.api
        self._evaluate_arguments()
        if function := program.target(self._frame.function, self._node):
            return self._with_tags(name, str(program.numbers[function]))
        if name in api.readers:
            return self._as_result(f"grt_read({self._site}, {self._register(api.readers[name])})")
        if writer := api.writers.get(name):
            address, value = self._register(writer.address), self._argument(writer.value)
            return self._as_nothing(f"grt_write({self._site}, {address}, {value})")

        self._force_arguments(0)
        call, barrier = self._invocation(name), f"grt_barrier({self._site})"
        if pause := api.delays.get(name):
            length = f"{self._argument(pause.length)}.word * {pause.nanoseconds_per_unit}"
            return self._as_nothing(f"(grt_exploring ? grt_poll_delay({length}) : ({barrier}, {call}))")
        if name in api.clocks:
            return self._as_result(
                f"grt_exploring ? grt_poll_clock({api.clocks[name]}) : grt_concrete({call})"
            )
        if use := api.memory.get(name.removeprefix("__builtin_")):
            call = self._using_memory(use, call)
        elif name in api.quiet:
            self._steps.append(barrier)
        elif not program.is_pure(name):
            self._steps.append(f"grt_call({self._site}, 0)")
        return f"grt_concrete({call})" if self._node.type.is_integer else call

    def _register(self, position: int) -> str:
        """Its address."""
        self._check(position < len(self._held))
        argument, held = self._arguments[position], self._held[position]
        by_offset = self._node.callee in self._frame.program.api.by_offset
        if not argument.type.is_integer:
            self._check(not by_offset and argument.type.category in (Category.POINTER, Category.ARRAY))
            return held
        self._check(by_offset or argument.type.size == POINTER.size)
        number = f"grt_force({self._frame.site(argument)}, {held})"
        return f"grt_register_at({number})" if by_offset else f"(void *){number}"

    def _indirect(self) -> str:
        frame, callee = self._frame, self._node.children[0]
        pointer, number = frame.new_pointer(), frame.new_int("callee")
        self._steps.append(f"{pointer} = (void *){self._writer.plain(callee)}")
        self._evaluate_arguments()
        self._steps.append(f"{number} = grt_function_at({pointer})")
        return self._with_tags(f"((__typeof__(&*({frame.text(callee)}))){pointer})", number)

    def _evaluate_arguments(self) -> None:
        for argument in self._arguments:
            if argument.type.is_integer:
                name = self._frame.new_pair()
                self._steps.append(f"{name} = {self._writer.pair(argument)}")
            elif argument.type.category in _SCALARS:
                name = self._frame.new_pointer()
                self._steps.append(f"{name} = (void *){self._writer.plain(argument)}")
            else:
                name = self._frame.new_name("argument")
                self._steps.append(f"__auto_type {name} = {self._writer.plain(argument)}")
            self._held.append(name)

    def _force_arguments(self, first: int) -> None:
        for argument, name in zip(self._arguments[first:], self._held[first:], strict=True):
            if argument.type.is_integer and argument.kind is not NodeKind.CONSTANT:
                self._steps.append(f"{name}.word = grt_force({self._frame.site(argument)}, {name})")

    def _with_tags(self, callee: str, number: str) -> str:
        self._force_arguments(self._node.prototyped)
        for position, name in enumerate(self._held[: self._node.prototyped]):
            if self._arguments[position].type.is_integer:
                self._steps.append(f"{name} = grt_pass({self._site}, {number}, {position}, {name})")
        self._steps.append(f"grt_call({self._site}, {number})")
        call = self._invocation(callee)
        return f"grt_result({call})" if self._node.type.is_integer else call

    def _invocation(self, callee: str) -> str:
        words = []
        for argument, name in zip(self._arguments, self._held, strict=True):
            if argument.kind is NodeKind.CONSTANT:  # some builtins take nothing else
                words.append(self._writer.plain(argument))
            elif argument.type.is_integer:
                words.append(f"({argument.type.spelling}){name}.word")
            elif callee.endswith("_overflow") and callee.startswith("__builtin_"):  # generic in this type
                words.append(f"(__typeof__(&*({self._frame.text(argument)}))){name}")
            else:
                words.append(name)
        return f"{callee}({', '.join(words)})"

    def _using_memory(self, use: MemoryUse, call: str) -> str:
        for action, spans in (("settle", use.reads), ("forget", use.overwrites)):
            self._steps += [f"grt_{action}({self._site}, {self._span(span)})" for span in spans]
        if use.frees is not None:
            self._steps.append(f"grt_freeing({self._site}, {self._argument(use.frees, integer=False)})")
        if use.enters_kernel:
            self._steps.append(f"grt_barrier({self._site})")
        return f"grt_allocated({call}, {self._product(use.allocates, 1)})" if use.allocates else call

    def _span(self, span: ArgumentSpan) -> str:
        return f"{self._argument(span.pointer, integer=False)}, {self._product(span.counts, span.unit)}"

    def _product(self, positions: tuple[int, ...], unit: int) -> str:
        return " * ".join([str(unit), *(f"{self._argument(position)}.word" for position in positions)])

    def _argument(self, position: int, *, integer: bool = True) -> str:
        self._check(position < len(self._held) and self._arguments[position].type.is_integer == integer)
        return self._held[position]

    def _as_result(self, pair: str) -> str:
        self._check(self._node.type.is_integer)
        return f"grt_cast({self._site}, {self._node.type.bits}, {pair})"

    def _as_nothing(self, text: str) -> str:
        self._check(self._node.type.category is Category.VOID)
        return text

    def _check(self, matches: bool) -> None:
        if not matches:
            cause = f"{self._node.callee} is not declared as the kernel API describes it: mend one of them"
            raise self._frame.function.source.refusal(self._node.start, cause)
