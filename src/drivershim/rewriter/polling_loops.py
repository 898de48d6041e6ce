"""Finds the simple polling loops of a driver: those that the device can run alone, with no round trips.

The four conditions are those of section 4.3 of "Safe and Practical GPU Computation in TrustZone". A simple
loop writes no register, changes only its own integer variables, uses fixed addresses, and calls no kernel
function other than delays, clocks and pure ones. Code that is sure to leave the loop is not part of it, and
may do anything.

An iteration of such a loop can safely be run many times, so the run time can *explore* the loop. It runs one
iteration on symbols, once along each path through it, and builds from the paths an action for the device.
"""

from collections.abc import Iterator
from typing import NamedTuple

from drivershim.rewriter.driver_index import Callbacks, DriverIndex
from drivershim.rewriter.loop_iteration import SHAPE, Iteration, NotSimple
from drivershim.rewriter.source import PreprocessedUnit
from drivershim.rewriter.syntax_tree import LOOPS, Function, NodeKind, SyntaxNode, Variable
from drivershim.symbols.rewritten import PollingLoop
from drivershim.symbols.sources import MAX_LOOP_VARIABLES


class SimplePoll(NamedTuple):
    """A simple polling loop, with what `emit_statements` must know to rewrite it."""

    variables: list[Variable]  # those whose values outlast an iteration
    declared_inside: list[Variable]
    exits: list[SyntaxNode]  # once one of these statements is reached, the loop is sure to end
    back_off: Variable | None  # the variable that the length of a delay changes with
    callbacks: list[Callbacks]  # it is simple if its parameters point to the functions of any one of these


def find_loops(
    driver: DriverIndex, function: Function
) -> tuple[list[PollingLoop], dict[SyntaxNode, SimplePoll]]:
    """Returns the verdicts on each loop that reads a register, and the simple polls among them by node."""
    verdicts = []
    polls: dict[SyntaxNode, SimplePoll] = {}
    for node in function.body.walk():
        if node.kind in LOOPS and any(driver.reads_registers(function, part) for part in node.children[1:]):
            file, line = function.source.place(node.start)
            for callbacks in _callbacks_in(driver, function, node):
                reason = ""
                try:
                    poll = _examine(driver, function, node, callbacks)
                    polls.setdefault(node, poll).callbacks.append(callbacks)
                except NotSimple as obstacle:
                    reason = PreprocessedUnit.decode(str(obstacle))
                name = PreprocessedUnit.decode(function.name)
                callback = PreprocessedUnit.decode(", ".join(each.name for each in callbacks.values()))
                verdicts.append(PollingLoop(file, name, line, not reason, reason, callback))
    return verdicts, polls


def _callbacks_in(driver: DriverIndex, function: Function, loop: SyntaxNode) -> list[Callbacks]:
    """Returns each set of functions that the driver passes for the parameters which a loop uses."""
    used = {node.variable for node in loop.walk() if node.variable and node.variable.is_function_pointer}
    found: list[Callbacks] = []
    for passed in driver.callbacks_of(function) if used else ():
        callbacks = {parameter: pointee for parameter, pointee in passed.items() if parameter in used}
        if callbacks not in found:
            found.append(callbacks)
    return found or [{}]


def _examine(driver: DriverIndex, function: Function, loop: SyntaxNode, callbacks: Callbacks) -> SimplePoll:
    """Returns the loop as a simple poll, or raises `NotSimple`."""
    _, condition, last, body = loop.children
    exits = list(_exits(driver, function, body, breaks_loop=True))
    iteration = Iteration(driver, function, exits, callbacks)
    # Each pass sees the variables as the last one left them. Repeat until no origin changes.
    while True:
        before = dict(iteration.origins)
        iteration.test(condition)
        iteration.visit(body)
        iteration.visit(last)
        if iteration.origins == before:
            break
    back_off = iteration.back_off()
    if iteration.inner_loop:
        raise iteration.inner_loop
    if _is_entered_midway(function, loop):
        raise NotSimple(f"{SHAPE}: a jump from outside lands in it")
    if any(_jumps_out(part) for part in (condition, last)):
        raise NotSimple(f"{SHAPE}: it jumps from inside its own clauses")
    if not iteration.tests_register:
        raise NotSimple(f"{SHAPE}: no branch depends on what it reads")
    # Variables declared inside matter afterwards only to the code at an exit.
    inside = list(iteration.declared) if exits else []
    variables = [variable for variable in iteration.origins if variable not in iteration.declared] + inside
    if len(variables) > MAX_LOOP_VARIABLES:
        raise NotSimple(f"{SHAPE}: it has more than {MAX_LOOP_VARIABLES} variables")
    return SimplePoll(variables, inside, exits, back_off, [])


def _is_entered_midway(function: Function, loop: SyntaxNode) -> bool:
    inside = set(loop.walk())
    labels = {node.name for node in inside if node.kind is NodeKind.LABEL}
    switched = {part for node in inside if node.kind is NodeKind.SWITCH for part in node.walk()}
    return any(node.kind is NodeKind.CASE for node in inside - switched) or any(
        node.kind is NodeKind.GOTO and node.name in labels and node not in inside
        for node in function.body.walk()
    )


def _jumps_out(clause: SyntaxNode) -> bool:
    return any(node.kind in (NodeKind.BREAK, NodeKind.CONTINUE) for node in clause.walk())


def _last_jumps(node: SyntaxNode) -> set[NodeKind | None]:
    """Returns the kinds of jump with which a statement can end.

    None stands for reaching the next statement.
    """
    if node.kind in (NodeKind.RETURN, NodeKind.GOTO, NodeKind.BREAK):
        return {node.kind}
    if node.kind is NodeKind.BLOCK and node.children:
        return _last_jumps(node.children[-1])
    if node.kind is NodeKind.IF and len(node.children) == 3:
        return _last_jumps(node.children[1]) | _last_jumps(node.children[2])
    return {None}


def _exits(
    driver: DriverIndex, function: Function, block: SyntaxNode, *, breaks_loop: bool
) -> Iterator[SyntaxNode]:
    """Yields the statements in `block` from which the loop is sure to be left.

    `breaks_loop` says whether a `break` here leaves the polling loop. The driver resumes at an exit as
    ordinary code, so a poor choice here can only cost time.
    """
    statements = block.children
    found = None
    jumps = _last_jumps(block)
    if None not in jumps and (breaks_loop or NodeKind.BREAK not in jumps):
        continuing = [
            any(part.kind is NodeKind.CONTINUE for part in statement.walk()) for statement in statements
        ]
        first = max((index + 1 for index, continues in enumerate(continuing) if continues), default=0)
        ending = statements[first:]
        # Simple code before a `break` stays in the loop, so that it adds no exit. If a loop has only one,
        # the driver need not ask the device which exit was taken.
        if ending and not (jumps == {NodeKind.BREAK} and _is_simple(driver, function, ending)):
            statements = statements[:first]
            found = ending[0]
    for statement in statements:
        if statement.kind in (NodeKind.BLOCK, NodeKind.IF, NodeKind.ONCE):
            inner = [statement] if statement.kind is NodeKind.BLOCK else statement.children
            for part in inner:
                if part.kind is NodeKind.BLOCK:
                    nested_breaks = breaks_loop and statement.kind is not NodeKind.ONCE
                    yield from _exits(driver, function, part, breaks_loop=nested_breaks)
    if found:
        yield found


def _is_simple(driver: DriverIndex, function: Function, statements: list[SyntaxNode]) -> bool:
    iteration = Iteration(driver, function, [], {})
    try:
        for statement in statements:
            iteration.visit(statement)
    except NotSimple:
        return False
    return not iteration.inner_loop
