"""Emits the new body of a function in a rewritten driver.

Statements keep their form, and `emit_expressions` rewrites the expressions in them. Each integer becomes a
*pair* of a number and a *tag*. The tag is 0 if the number is known. Otherwise it names the expression of
register reads that the integer stands for.

A simple polling loop is wrapped in code that lets the run time *explore* it. The run time runs one iteration
on symbols, once along each path through it, and builds from the paths an action that the device can run by
itself; see symbols/runtime/polls.c.
"""

from collections.abc import Mapping

from drivershim.rewriter.driver_index import Callbacks, DriverIndex
from drivershim.rewriter.emit_expressions import ExpressionWriter
from drivershim.rewriter.function_context import FunctionContext, pair_name
from drivershim.rewriter.polling_loops import SimplePoll
from drivershim.rewriter.source import PreprocessedUnit
from drivershim.rewriter.syntax_tree import (
    LOOPS,
    Function,
    NodeKind,
    SyntaxNode,
    UnrewrittenFunction,
    Variable,
)


def rewrite_body(driver: DriverIndex, function: Function, polls: Mapping[SyntaxNode, SimplePoll]) -> str:
    """Returns the C of the function's new body. `polls` holds those of its loops that can be offloaded."""
    return _BodyWriter(FunctionContext(driver, function), polls).write()


def guard_body(driver: DriverIndex, source: PreprocessedUnit, function: UnrewrittenFunction) -> str:
    """Returns the function's own body, under a guard that keeps symbols from it."""
    site = driver.new_site(source, function.name, function.body[0])
    return f"{{ grt_as_written({site}); {source.text[slice(*function.body)]} }}"


def _has_break(node: SyntaxNode) -> bool:
    """Returns whether a part of a loop's body may hold a `break` out of that loop."""
    takes_breaks = node.kind in (*LOOPS, NodeKind.ONCE, NodeKind.SWITCH)
    return node.kind is NodeKind.BREAK or any(map(_has_break, node.children[: -1 if takes_breaks else None]))


class _BodyWriter:
    def __init__(self, context: FunctionContext, polls: Mapping[SyntaxNode, SimplePoll]) -> None:
        self._context = context
        self._polls = polls
        self._expressions = ExpressionWriter(context, self._statements)
        self._before: dict[SyntaxNode, str] = {}  # C to insert before each exit of a polling loop

    def write(self) -> str:
        context = self._context
        function = context.function
        entry = [f"_Bool grt_tagged = grt_enter({context.driver.numbers[function]});"]
        for position, parameter in enumerate(function.parameters):
            if parameter.type.is_integer and parameter.name:
                pair = f"grt_parameter(grt_tagged, {position}, {parameter.name})"
                if parameter.is_paired:
                    entry.append(f"{pair_name(parameter)} = {pair};")
                else:
                    where = f"{context.site(function.body)}, {parameter.type.bits}, &{parameter.name}"
                    entry.append(f"grt_store({where}, {pair});")
        body = self._statement(function.body)
        return "\n".join(["{", *context.declarations(), *entry, body, "}"])

    def _statements(self, nodes: list[SyntaxNode]) -> str:
        return "\n".join(
            self._line_directive(node) + self._before.get(node, "") + self._statement(node) for node in nodes
        )

    def _line_directive(self, node: SyntaxNode) -> str:
        """Returns a `#line`, so that a compiler or a debugger names the driver's own file and line."""
        file, line = self._context.function.source.place(node.start)
        return f'#line {max(line, 1)} "{PreprocessedUnit.encode(file)}"\n'

    def _statement(self, node: SyntaxNode) -> str:
        parts = node.children
        write = self._expressions
        match node.kind:
            case NodeKind.EMPTY:
                return ";"
            case NodeKind.ASSEMBLY | NodeKind.GOTO | NodeKind.BREAK | NodeKind.CONTINUE:
                return f"{self._context.text(node)};"
            case NodeKind.BLOCK:
                return f"{{\n{self._statements(parts)}\n}}"
            case NodeKind.DECLARATION:
                values = [(part.variable, part.children[0]) for part in parts if part.children]
                return self._context.spliced(
                    node, [(value, self._initialiser(variable, value)) for variable, value in values]
                )
            case NodeKind.IF:
                return f"if ({write.truth(parts[0])}) {' else '.join(map(self._statement, parts[1:]))}"
            case NodeKind.SWITCH:
                return f"switch ({write.plain(parts[0])}) {self._statement(parts[1])}"
            case NodeKind.CASE:
                return f"{node.name} {self._statement(parts[0])}"
            case NodeKind.LABEL:
                return f"{node.name}: {self._statement(parts[0])}"
            case NodeKind.ONCE:
                return f"do {self._statement(parts[0])} while (0);"
            case NodeKind.WHILE | NodeKind.DO:
                return self._poll(node, self._polls[node]) if node in self._polls else self._loop(node)
            case NodeKind.RETURN if parts and parts[0].type.is_integer:
                return f"return grt_return({self._context.site(node)}, grt_tagged, {write.pair(parts[0])});"
            case NodeKind.RETURN:
                return f"return {write.plain(parts[0]) if parts else ''};"
        return f"{write.effects(node)};"

    def _initialiser(self, variable: Variable | None, value: SyntaxNode) -> str:
        """Returns a variable's new initialiser, which also sets its pair of value and tag if it has one."""
        if not (variable and variable.is_paired):
            return self._expressions.plain(value)
        while value.kind is NodeKind.INITIALISER and value.children:
            value = value.children[0]
        is_empty = value.kind is NodeKind.INITIALISER
        pair = "grt_concrete(0)" if is_empty else self._expressions.converted(value, variable.type)
        # The driver's own variable is never read, but a builtin may ask whether it is a constant.
        own = self._expressions.plain(value) if variable.keeps_first_value else "0"
        return f"({pair_name(variable)} = {pair}, ({variable.type.spelling}){own})"

    def _condition(self, node: SyntaxNode) -> str:
        return "1" if node.kind is NodeKind.EMPTY else self._expressions.truth(node)

    def _loop(self, node: SyntaxNode) -> str:
        first, condition, last, body = node.children
        if node.kind is NodeKind.DO:
            return f"do {self._statement(body)} while ({self._condition(condition)});"
        start = self._statement(first)
        test = self._condition(condition)
        step = "" if last.kind is NodeKind.EMPTY else self._expressions.effects(last)
        return f"for ({start} {test}; {step}) {self._statement(body)}"

    def _points_to(self, callbacks: Callbacks) -> str:
        """Returns C that tests whether the parameters point to these functions."""
        tests = [
            f"grt_function_at((void *){parameter.name}) == {self._context.driver.numbers[function]}"
            for parameter, function in callbacks.items()
        ]
        return f"({' && '.join(tests) or 1})"

    def _past_endless_loop(self, loop: SyntaxNode) -> str:
        """Returns C that tells the compiler if a loop has no end to reach, and so needs no `return` there."""
        _, condition, _, body = loop.children
        if condition.kind not in (NodeKind.EMPTY, NodeKind.CONSTANT) or _has_break(body):
            return ""
        return f"if ({self._condition(condition)}) __builtin_unreachable();"

    def _poll(self, node: SyntaxNode, poll: SimplePoll) -> str:
        """Emits a simple polling loop. One copy of it serves to explore it and, should that fail, to run it.

        While it is explored, each path through an iteration ends at `ended`, and the run time jumps back to
        the top for the next. After the last, the driver goes on from the exit that the poll takes.
        """
        context = self._context
        first, condition, last, body = node.children
        again = context.new_int("again")
        exit_taken = context.new_int("exit")
        ended = context.new_name("ended")

        def end_path(number: int | str) -> str:
            return f"if (grt_exploring) {{ {exit_taken} = {number}; goto {ended}; }}"

        resumptions = []
        for number, statement in enumerate(poll.exits, 1):
            label = context.new_name("resume")
            self._before[statement] = f"{end_path(number)} {label}:;\n"
            resumptions.append(f"case {number}: goto {label};")
        variables = "".join(
            f"{{ &{pair_name(variable)}, {variable.type.bits} }}, " for variable in poll.variables
        )
        back_off = poll.variables.index(poll.back_off) if poll.back_off else "GRT_NO_BACK_OFF"
        start = self._statement(first)
        test = f"if (!{self._condition(condition)}) break;"
        between = test if node.kind is NodeKind.DO else self._statement(last)
        resume = f"switch (grt_end_path({exit_taken})) {{ {' '.join(resumptions)} }}"
        lines = [
            f"{{ {start}",
            *(f"{pair_name(variable)} = grt_concrete(0);" for variable in poll.declared_inside),
            f"if ({' || '.join(map(self._points_to, poll.callbacks))})",
            f"grt_begin_poll({context.site(node)}, (struct grt_variable[]){{ {variables}{{ 0 }} }}, "
            f"{len(poll.variables)}, {back_off});",
            "grt_setjmp(grt_iteration_start);",
            f"for ({again} = 0;; {again} = 1) {{",
            f"if ({again}) {{ {between} {end_path('GRT_REPEAT')} }}",
            test if node.kind is NodeKind.WHILE else "",
            self._statement(body),
            "}",
            f"{exit_taken} = 0;",
            f"if (grt_exploring) {{ {ended}: {resume} }}",
            self._past_endless_loop(node),
            "}",
        ]
        return "\n".join(lines)
