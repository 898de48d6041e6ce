"""Emits the C for a function call in a rewritten driver.

In rewritten code an integer is a *pair* of a number and a *tag*. The tag is 0 if the number is known.
Otherwise it names the expression of register reads that the integer stands for.

A register accessor becomes a request to the run time. A call of one of the driver's own functions passes each
integer's tag along, so that unknown register values stay symbolic. Any other call first *forces* its integer
arguments to numbers. Arguments are evaluated from left to right, and only then is any of them forced.
A call into the kernel is also a *barrier*: the register accesses that are queued are committed before it.
"""

from collections.abc import Callable

from drivershim.rewriter.function_context import FunctionContext, sequence
from drivershim.rewriter.kernel_api import ArgumentSpan, MemoryUse
from drivershim.rewriter.parse_expressions import POINTER
from drivershim.rewriter.syntax_tree import Category, NodeKind, SyntaxNode

_SCALARS = (Category.INTEGER, Category.POINTER, Category.ARRAY, Category.FUNCTION)


class CallWriter:
    """An emitter of the calls in one function.

    `pair` and `plain` emit an argument, as the methods of `ExpressionWriter` with those names do.
    """

    def __init__(
        self, context: FunctionContext, pair: Callable[[SyntaxNode], str], plain: Callable[[SyntaxNode], str]
    ) -> None:
        self.context = context
        self.pair = pair
        self.plain = plain

    def write(self, node: SyntaxNode) -> str:
        """Returns C for a call: a pair of value and tag if its result is an integer, else plain C."""
        return _CallInProgress(self, node).write()


class _CallInProgress:
    """The state of emitting one call."""

    def __init__(self, writer: CallWriter, node: SyntaxNode) -> None:
        self._writer = writer
        self._context = writer.context
        self._node = node
        self._arguments = node.children[1:]
        self._site = self._context.site(node)
        self._steps: list[str] = []  # C expressions that run before the call
        self._variables: list[str] = []  # the variable that holds each argument

    def write(self) -> str:
        result = self._direct_call() if self._node.callee else self._indirect_call()
        if all(argument.type.category in _SCALARS for argument in self._arguments):
            return sequence(*self._steps, result)
        # Only a declaration can hold a structure, and the block around it ends a compound literal's life.
        for argument in self._arguments:
            if argument.type.category is not Category.OTHER and any(
                part.kind is NodeKind.LITERAL for part in argument.walk()
            ):
                cause = "a compound literal cannot be passed beside a structure: put it in a variable"
                raise self._context.function.source.refusal(argument.start, cause)
        return f"({{ {'; '.join(self._steps)}; {result}; }})"

    def _direct_call(self) -> str:
        driver = self._context.driver
        name = self._node.callee
        api = driver.api
        self._evaluate_arguments()
        if function := driver.target(self._context.function, self._node):
            return self._call_with_tags(name, str(driver.numbers[function]))
        if api.accesses_registers(name):
            return self._access(name)

        self._force_arguments(0)
        call = self._invocation(self._node.children[0].name)
        barrier = f"grt_barrier({self._site})"
        if pause := api.delays.get(name):
            length = f"{self._argument(pause.length)}.word * {pause.nanoseconds_per_unit}"
            return self._as_void(f"(grt_exploring ? grt_poll_delay({length}) : ({barrier}, {call}))")
        if name in api.clocks:
            return self._as_result(
                f"grt_exploring ? grt_poll_clock({api.clocks[name]}) : grt_concrete({call})"
            )
        if use := api.memory.get(name.removeprefix("__builtin_")):
            call = self._call_using_memory(use, call)
        elif name in api.touches_no_integers:
            self._steps.append(barrier)
        elif not driver.is_pure(name):
            self._steps.append(f"grt_call({self._site}, 0)")
        return f"grt_concrete({call})" if self._node.type.is_integer else call

    def _access(self, accessor: str) -> str:
        """Returns the request to the run time that replaces a call of a register accessor."""
        api = self._context.driver.api
        place = self._context.place(self._node)
        if api.width(accessor) != 32:
            self._steps.append(f"grt_require_width({place}, {api.width(accessor)})")
        if accessor in api.readers:
            address = self._register_address(api.readers[accessor])
            return self._as_result(f"grt_read({self._site}, {address})")
        if writer := api.writers.get(accessor):
            address = self._register_address(writer.address)
            return self._as_void(f"grt_write({self._site}, {address}, {self._argument(writer.value)})")
        block = api.blocks[accessor]
        self._force_arguments(0)
        size = self._product((block.count,), 4 if block.one_register else 1)
        self._steps.append(f"grt_require_width({place}, {size} % 4 ? 8 : 32)")
        registers = f"{self._register_address(block.address)}, {0 if block.one_register else 4}"
        function = "grt_read_block" if block.reads else "grt_write_block"
        buffer = self._argument(block.buffer, integer=False)
        return self._as_void(f"{function}({self._site}, {registers}, {buffer}, {size})")

    def _register_address(self, position: int) -> str:
        """Returns C for the address of the register that the argument at `position` names."""
        self._require_declared(position < len(self._variables))
        argument, variable = self._arguments[position], self._variables[position]
        by_offset = self._node.callee in self._context.driver.api.by_offset
        if not argument.type.is_integer:
            self._require_declared(
                not by_offset and argument.type.category in (Category.POINTER, Category.ARRAY)
            )
            return variable
        self._require_declared(by_offset or argument.type.size == POINTER.size)
        number = f"grt_force({self._context.site(argument)}, {variable})"
        return f"grt_register_at({number})" if by_offset else f"(void *){number}"

    def _indirect_call(self) -> str:
        context = self._context
        callee = self._node.children[0]
        pointer = context.new_pointer()
        number = context.new_int("callee")
        self._steps.append(f"{pointer} = (void *){self._writer.plain(callee)}")
        self._evaluate_arguments()
        self._steps.append(f"{number} = grt_function_at({pointer})")
        return self._call_with_tags(f"((__typeof__(&*({context.text(callee)}))){pointer})", number)

    def _evaluate_arguments(self) -> None:
        """Adds a step for each argument that evaluates it into a new variable."""
        for argument in self._arguments:
            if argument.type.is_integer:
                name = self._context.new_pair()
                self._steps.append(f"{name} = {self._writer.pair(argument)}")
            elif argument.type.category in _SCALARS:
                name = self._context.new_pointer()
                self._steps.append(f"{name} = (void *){self._writer.plain(argument)}")
            else:
                name = self._context.new_name("argument")
                self._steps.append(f"__auto_type {name} = {self._writer.plain(argument)}")
            self._variables.append(name)

    def _force_arguments(self, first: int) -> None:
        for argument, name in zip(self._arguments[first:], self._variables[first:], strict=True):
            if argument.type.is_integer and argument.kind is not NodeKind.CONSTANT:
                self._steps.append(f"{name}.word = grt_force({self._context.site(argument)}, {name})")

    def _call_with_tags(self, callee: str, number: str) -> str:
        """Returns a call that passes its arguments' tags to the function with this `number`."""
        self._force_arguments(self._node.prototyped)
        for position, name in enumerate(self._variables[: self._node.prototyped]):
            if self._arguments[position].type.is_integer:
                self._steps.append(f"{name} = grt_pass({self._site}, {number}, {position}, {name})")
        self._steps.append(f"grt_call({self._site}, {number})")
        call = self._invocation(callee)
        return f"grt_result({call})" if self._node.type.is_integer else call

    def _invocation(self, callee: str) -> str:
        """Returns the bare C call of `callee` with the evaluated arguments."""
        arguments = []
        for argument, name in zip(self._arguments, self._variables, strict=True):
            if argument.kind is NodeKind.CONSTANT:  # some builtins take nothing else
                arguments.append(self._writer.plain(argument))
            elif argument.type.is_integer:
                arguments.append(f"({argument.type.spelling}){name}.word")
            elif callee.endswith("_overflow") and callee.startswith("__builtin_"):  # these are type-generic
                arguments.append(f"(__typeof__(&*({self._context.text(argument)}))){name}")
            else:
                arguments.append(name)
        return f"{callee}({', '.join(arguments)})"

    def _call_using_memory(self, use: MemoryUse, call: str) -> str:
        """Returns the call of a kernel function, after steps that prepare the memory which it uses."""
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
        self._require_declared(
            position < len(self._variables) and self._arguments[position].type.is_integer == integer
        )
        return self._variables[position]

    def _as_result(self, pair: str) -> str:
        self._require_declared(self._node.type.is_integer)
        return f"grt_cast({self._site}, {self._node.type.bits}, {pair})"

    def _as_void(self, text: str) -> str:
        self._require_declared(self._node.type.category is Category.VOID)
        return text

    def _require_declared(self, matches: bool) -> None:
        """Refuses the call unless its declaration `matches` what the kernel API says of the function."""
        if not matches:
            cause = f"{self._node.callee} is not declared as the kernel API describes it: correct one of them"
            raise self._context.function.source.refusal(self._node.start, cause)
