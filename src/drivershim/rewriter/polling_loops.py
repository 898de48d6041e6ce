"""Finds the simple polling loops of a driver: those that the device can run alone, with no round trips.

The four conditions are those of section 4.3 of "Safe and Practical GPU Computation in TrustZone". A simple
loop writes no register, changes only its own integer variables, uses fixed addresses, and calls no kernel
function other than delays, clocks and pure ones. Code that is sure to leave the loop is not part of it, and
may do anything.

An iteration of such a loop can safely be run many times, so the run time can *explore* the loop. It runs one
iteration on symbols, once along each path through it, and builds from the paths an action for the device.
"""

from collections.abc import Iterator
from enum import Flag, auto
from typing import NamedTuple

from drivershim.rewriter.driver_index import DriverIndex
from drivershim.rewriter.source import PreprocessedUnit
from drivershim.rewriter.syntax_tree import LOOPS, Function, NodeKind, SyntaxNode, Variable
from drivershim.symbols.rewritten import PollingLoop
from drivershim.symbols.sources import MAX_LOOP_VARIABLES

_IDEMPOTENT = "condition 1, idempotent accesses"
_LOCAL = "condition 2, only local effects and simple predicates"
_ADDRESSES = "condition 3, addresses fixed before the loop"
_NO_KERNEL = "condition 4, no kernel calls"
_SHAPE = "not a simple poll"
_MAX_HELPER_DEPTH = 8


class SimplePoll(NamedTuple):
    """A simple polling loop, with what `emit_statements` must know to rewrite it."""

    variables: list[Variable]  # those whose values outlast an iteration
    declared_inside: list[Variable]
    exits: list[SyntaxNode]  # once one of these statements is reached, the loop is sure to end


class _Origin(Flag):
    """What a value depends on: nothing that changes in the loop, a counter or clock, or a register read."""

    FIXED = 0
    VARIES = auto()
    REGISTER = auto()


class _NotSimple(Exception):
    """The reason why a loop cannot be offloaded, as it is shown to the user."""


def find_loops(
    driver: DriverIndex, function: Function
) -> tuple[list[PollingLoop], dict[SyntaxNode, SimplePoll]]:
    """Returns a verdict on each loop that reads a register, and the simple polls among them by node."""
    verdicts = []
    polls = {}
    for node in function.body.walk():
        if node.kind in LOOPS and any(driver.reads_registers(function, part) for part in node.children[1:]):
            reason = ""
            try:
                polls[node] = _examine(driver, function, node)
            except _NotSimple as obstacle:
                reason = PreprocessedUnit.decode(str(obstacle))
            file, line = function.source.place(node.start)
            verdicts.append(
                PollingLoop(file, PreprocessedUnit.decode(function.name), line, not reason, reason)
            )
    return verdicts, polls


def _examine(driver: DriverIndex, function: Function, loop: SyntaxNode) -> SimplePoll:
    """Returns the loop as a simple poll, or raises `_NotSimple`."""
    _, condition, last, body = loop.children
    exits = list(_exits(driver, function, body, breaks_loop=True))
    iteration = _Iteration(driver, function, exits)
    # Each pass sees the variables as the last one left them. Repeat until no origin changes.
    while True:
        before = dict(iteration.origins)
        iteration.test(condition)
        iteration.visit(body)
        iteration.visit(last)
        if iteration.origins == before:
            break
    if iteration.inner_loop:
        raise iteration.inner_loop
    if _is_entered_midway(function, loop):
        raise _NotSimple(f"{_SHAPE}: a jump from outside lands in it")
    if any(_jumps_out(part) for part in (condition, last)):
        raise _NotSimple(f"{_SHAPE}: it jumps from inside its own clauses")
    if not iteration.tests_register:
        raise _NotSimple(f"{_SHAPE}: no branch depends on what it reads")
    # Variables declared inside matter afterwards only to the code at an exit.
    inside = list(iteration.declared) if exits else []
    variables = [variable for variable in iteration.origins if variable not in iteration.declared] + inside
    if len(variables) > MAX_LOOP_VARIABLES:
        raise _NotSimple(f"{_SHAPE}: it has more than {MAX_LOOP_VARIABLES} variables")
    return SimplePoll(variables, inside, exits)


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
    iteration = _Iteration(driver, function, [])
    try:
        for statement in statements:
            iteration.visit(statement)
    except _NotSimple:
        return False
    return not iteration.inner_loop


class _Iteration:
    """An analysis of one iteration, and of the helpers that it calls, which finds each integer's origin."""

    def __init__(
        self,
        driver: DriverIndex,
        function: Function,
        exits: list[SyntaxNode],
        callers: tuple[Function, ...] = (),
    ) -> None:
        self.origins: dict[Variable, _Origin] = {}  # for each variable that the iteration sets
        self.declared: dict[Variable, None] = {}
        self.tests_register = False
        self.inner_loop: _NotSimple | None = None  # reported only if none of the four conditions fails
        self._driver = driver
        self._function = function
        self._exits = exits
        self._callers = callers
        self._labels: set[str] = set()
        self._returned = _Origin.FIXED

    def test(self, condition: SyntaxNode) -> _Origin:
        """Visits the condition of a branch, and remembers whether it depends on a register."""
        origin = self.visit(condition)
        self.tests_register |= _Origin.REGISTER in origin
        return origin

    def visit(self, node: SyntaxNode) -> _Origin:
        """Returns the origin of the node's value. Raises `_NotSimple` if the node breaks a condition."""
        parts = node.children
        if node.is_lvalue:
            return self._load(node)
        match node.kind:
            case NodeKind.BLOCK:
                for statement in parts:
                    if statement in self._exits:
                        break
                    self.visit(statement)
                return _Origin.FIXED
            case NodeKind.IF | NodeKind.CONDITIONAL | NodeKind.LOGICAL:
                return self.test(parts[0]) | self._visit_all(parts[1:])
            case NodeKind.SWITCH:
                if self.visit(parts[0]):
                    raise self._obstacle(_LOCAL, node, "switches on a value that changes")
                return self.visit(parts[1])
            case NodeKind.WHILE | NodeKind.DO:
                self.inner_loop = self.inner_loop or self._obstacle(_SHAPE, node, "holds another loop")
            case NodeKind.LABEL:
                self._labels.add(node.name)
            case NodeKind.GOTO if node.name in self._labels:
                raise self._obstacle(_SHAPE, node, "holds another loop")
            case NodeKind.GOTO | NodeKind.RETURN if not self._callers:
                raise self._obstacle(_SHAPE, node, "jumps from inside a switch or an expression")
            case NodeKind.RETURN:
                self._returned |= self._visit_all(parts)
                return _Origin.FIXED
            case NodeKind.DEFINITION if node.variable:
                self.declared[node.variable] = None
                return self._set(node, node.variable, self._visit_all(parts))
            case NodeKind.ASSIGN | NodeKind.PREFIX | NodeKind.POSTFIX:
                return self._update(node)
            case NodeKind.BINARY:
                return self._arithmetic(node, self._visit_all(parts))
            case NodeKind.ADDRESS:
                return self._address(parts[0])
            case NodeKind.CALL:
                return self._call(node)
            case NodeKind.INSPECTION:
                return _Origin.FIXED
            case NodeKind.VERBATIM if node.operator:
                raise self._obstacle(_LOCAL, node, "moves through a list of arguments")
        return self._visit_all(parts)

    def _obstacle(self, condition: str, node: SyntaxNode, behaviour: str) -> _NotSimple:
        file, line = self._function.source.place(node.start)
        return _NotSimple(f"{condition}: it {behaviour} at {PreprocessedUnit.encode(file)}:{line}")

    def _visit_all(self, nodes: list[SyntaxNode]) -> _Origin:
        origin = _Origin.FIXED
        for node in nodes:
            origin |= self.visit(node)
        return origin

    def _arithmetic(self, node: SyntaxNode, origin: _Origin) -> _Origin:
        if origin and node.operator in ("/", "%"):
            raise self._obstacle(_LOCAL, node, "divides with a value that changes")
        return origin

    def _address(self, lvalue: SyntaxNode) -> _Origin:
        """Returns the origin of an lvalue's address."""
        if lvalue.kind is NodeKind.MEMBER and lvalue.operator == ".":
            return self._address(lvalue.children[0])
        return self._visit_all(lvalue.children)

    def _load(self, node: SyntaxNode) -> _Origin:
        if node.variable:
            return self.origins.get(node.variable, _Origin.FIXED)
        if node.kind is NodeKind.LITERAL:
            return self._visit_all(node.children)
        if self._address(node):
            raise self._obstacle(_ADDRESSES, node, "reads memory at an address that changes")
        if node.type.volatile:
            raise self._obstacle(_LOCAL, node, "watches volatile memory")
        return _Origin.FIXED

    def _update(self, node: SyntaxNode) -> _Origin:
        target = node.children[0]
        origin = self._visit_all(node.children[1:])
        if not target.variable:
            if self._address(target):
                raise self._obstacle(_ADDRESSES, node, "stores at an address that changes")
            raise self._obstacle(_LOCAL, node, "stores to memory")
        if not self._callers and target.variable not in self.declared:
            origin |= _Origin.VARIES
        origin = self._set(node, target.variable, origin)
        return self._arithmetic(node, origin)

    def _set(self, node: SyntaxNode, variable: Variable, origin: _Origin) -> _Origin:
        """Adds to a variable's origin. A helper's variables end with its call, so they may be of any type."""
        if not variable.is_paired and not self._callers:
            if variable.type.is_integer:
                raise self._obstacle(_LOCAL, node, f"sets {variable.name}, which can be seen from outside,")
            raise self._obstacle(_ADDRESSES, node, f"sets {variable.name}, which is not an integer,")
        self.origins[variable] = self.origins.get(variable, _Origin.FIXED) | origin
        return self.origins[variable]

    def _call(self, node: SyntaxNode) -> _Origin:
        api = self._driver.api
        name = node.callee
        arguments = [self.visit(argument) for argument in node.children[1:]]
        if name not in api.touches_no_integers and (helper := self._driver.target(self._function, node)):
            return self._call_helper(node, helper, arguments)
        if name in api.writers:
            raise self._obstacle(_IDEMPOTENT, node, "writes a register")
        if name in api.readers:
            if any(arguments):
                raise self._obstacle(_ADDRESSES, node, "reads a register whose address changes")
            return _Origin.REGISTER
        if name in api.clocks:
            return _Origin.VARIES
        if name in api.delays or self._driver.is_pure(name):
            if any(arguments):
                raise self._obstacle(_LOCAL, node, f"passes a value that changes to {name}")
            return _Origin.FIXED
        raise self._obstacle(_NO_KERNEL, node, f"calls {name or 'through a pointer'}")

    def _call_helper(self, node: SyntaxNode, helper: Function, arguments: list[_Origin]) -> _Origin:
        callers = (*self._callers, self._function)
        if helper in callers:
            raise self._obstacle(_SHAPE, node, "recurses")
        if len(callers) > _MAX_HELPER_DEPTH:
            raise self._obstacle(_SHAPE, node, f"is more than {_MAX_HELPER_DEPTH} calls deep")
        call = _Iteration(self._driver, helper, [], callers)
        call.origins.update(zip(helper.parameters, arguments, strict=False))
        call.visit(helper.body)
        self.tests_register |= call.tests_register
        self.inner_loop = self.inner_loop or call.inner_loop
        return call._returned
