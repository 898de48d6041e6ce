"""Checks one iteration of a loop against the conditions for a simple poll, for `polling_loops`.

It follows calls into the driver's helpers, and finds the *origin* of each integer: all that changes in the
loop and that its value depends on.
"""

from enum import Enum, auto

from drivershim.rewriter.driver_index import Callbacks, DriverIndex
from drivershim.rewriter.source import PreprocessedUnit
from drivershim.rewriter.syntax_tree import Function, NodeKind, SyntaxNode, Variable

_IDEMPOTENT = "condition 1, idempotent accesses"
_LOCAL = "condition 2, only local effects and simple predicates"
_ADDRESSES = "condition 3, addresses fixed before the loop"
_NO_KERNEL = "condition 4, no kernel calls"
SHAPE = "not a simple poll"
_MAX_HELPER_DEPTH = 8


class _Source(Enum):
    """What an origin can hold, besides the variables that one iteration leaves to the next."""

    REGISTER = auto()
    CLOCK = auto()
    SUM = auto()  # something that changes was added to, so the value may be a count


_Origin = frozenset[_Source | Variable]
_FIXED: _Origin = frozenset()


class NotSimple(Exception):
    """The reason why a loop cannot be offloaded, as it is shown to the user."""


class Iteration:
    """An analysis of one iteration, and of the helpers that it calls, which finds each integer's origin."""

    def __init__(
        self,
        driver: DriverIndex,
        function: Function,
        exits: list[SyntaxNode],
        callbacks: Callbacks,
        callers: tuple[Function, ...] = (),
    ) -> None:
        self.origins: dict[Variable, _Origin] = {}  # for each variable that the iteration sets
        self.declared: dict[Variable, None] = {}
        self.tests_register = False
        self.inner_loop: NotSimple | None = None  # reported only if none of the four conditions fails
        self._driver = driver
        self._function = function
        self._exits = exits
        self._callbacks = callbacks
        self._callers = callers
        self._changing_delays: list[tuple[_Origin, NotSimple]] = []
        self._compared: set[_Origin] = set()
        self._labels: set[str] = set()
        self._returned = _FIXED

    def test(self, condition: SyntaxNode) -> _Origin:
        """Visits the condition of a branch, and remembers whether it depends on a register."""
        origin = self.visit(condition)
        self.tests_register |= _Source.REGISTER in origin
        return origin

    def back_off(self) -> Variable | None:
        """Returns the variable that the lengths of delays change with, or raises `NotSimple`.

        A poll's delays are constants, so the run time describes an iteration once for each value of that
        variable. It has few values if it is only ever scaled, and is compared with a limit.
        """
        found = None
        for origin, obstacle in self._changing_delays:
            variable, *others = origin - {_Source.SUM}
            if others or not isinstance(variable, Variable) or found not in (None, variable):
                raise obstacle
            if self.origins[variable] != {variable} or {variable} not in self._compared:
                raise obstacle
            found = variable
        return found

    def visit(self, node: SyntaxNode) -> _Origin:
        """Returns the origin of the node's value. Raises `NotSimple` if the node breaks a condition."""
        parts = node.children
        if node.is_lvalue:
            return self._load(node)
        match node.kind:
            case NodeKind.BLOCK:
                for statement in parts:
                    if statement in self._exits:
                        break
                    self.visit(statement)
                return _FIXED
            case NodeKind.IF | NodeKind.CONDITIONAL | NodeKind.LOGICAL:
                return self.test(parts[0]) | self._visit_all(parts[1:])
            case NodeKind.SWITCH:
                if self.visit(parts[0]):
                    raise self._obstacle(_LOCAL, node, "switches on a value that changes")
                return self.visit(parts[1])
            case NodeKind.WHILE | NodeKind.DO:
                self.inner_loop = self.inner_loop or self._obstacle(SHAPE, node, "holds another loop")
            case NodeKind.LABEL:
                self._labels.add(node.name)
            case NodeKind.GOTO if node.name in self._labels:
                raise self._obstacle(SHAPE, node, "holds another loop")
            case NodeKind.GOTO | NodeKind.RETURN if not self._callers:
                raise self._obstacle(SHAPE, node, "jumps from inside a switch or an expression")
            case NodeKind.RETURN:
                self._returned |= self._visit_all(parts)
                return _FIXED
            case NodeKind.DEFINITION if node.variable and (parts or node.variable.is_paired):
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
                return _FIXED
            case NodeKind.VERBATIM if node.operator:
                raise self._obstacle(_LOCAL, node, "moves through a list of arguments")
            case NodeKind.AS_WRITTEN:
                raise self._obstacle(_LOCAL, node, "holds assembly or other C that is kept as written")
        return self._visit_all(parts)

    def _obstacle(self, condition: str, node: SyntaxNode, behaviour: str) -> NotSimple:
        file, line = self._function.source.place(node.start)
        return NotSimple(f"{condition}: it {behaviour} at {PreprocessedUnit.encode(file)}:{line}")

    def _visit_all(self, nodes: list[SyntaxNode]) -> _Origin:
        origin = _FIXED
        for node in nodes:
            origin |= self.visit(node)
        return origin

    def _arithmetic(self, node: SyntaxNode, origin: _Origin) -> _Origin:
        if origin and node.operator in ("/", "%"):
            raise self._obstacle(_LOCAL, node, "divides with a value that changes")
        if node.operator in ("<", "<=", ">", ">="):
            self._compared.add(origin)
        return origin | {_Source.SUM} if origin and node.operator in ("+", "-") else origin

    def _address(self, lvalue: SyntaxNode) -> _Origin:
        """Returns the origin of an lvalue's address."""
        if lvalue.kind is NodeKind.MEMBER and lvalue.operator == ".":
            return self._address(lvalue.children[0])
        return self._visit_all(lvalue.children)

    def _load(self, node: SyntaxNode) -> _Origin:
        if node.variable:
            return self.origins.get(node.variable, _FIXED)
        if self._function.tick_rate(node):
            return frozenset({_Source.CLOCK})
        if node.kind is NodeKind.LITERAL:
            return self._visit_all(node.children)
        if self._address(node):
            raise self._obstacle(_ADDRESSES, node, "reads memory at an address that changes")
        if node.type.volatile:
            raise self._obstacle(_LOCAL, node, "watches volatile memory")
        return _FIXED

    def _update(self, node: SyntaxNode) -> _Origin:
        target = node.children[0]
        origin = self._visit_all(node.children[1:])
        if not target.variable:
            if self._address(target):
                raise self._obstacle(_ADDRESSES, node, "stores at an address that changes")
            raise self._obstacle(_LOCAL, node, "stores to memory")
        if not self._callers and target.variable not in self.declared:
            origin |= {target.variable}
        origin = self._set(node, target.variable, origin)
        return self._set(node, target.variable, self._arithmetic(node, origin))

    def _set(self, node: SyntaxNode, variable: Variable, origin: _Origin) -> _Origin:
        """Adds to a variable's origin. A helper's variables end with its call, so they may be of any type."""
        if not variable.is_paired and not self._callers:
            if variable.type.is_integer:
                raise self._obstacle(_LOCAL, node, f"sets {variable.name}, which can be seen from outside,")
            raise self._obstacle(_ADDRESSES, node, f"sets {variable.name}, which is not an integer,")
        self.origins[variable] = self.origins.get(variable, _FIXED) | origin
        return self.origins[variable]

    def _call(self, node: SyntaxNode) -> _Origin:
        api = self._driver.api
        name = node.callee
        arguments = [self.visit(argument) for argument in node.children[1:]]
        helper = self._driver.pointee(self._function, node.children[0], self._callbacks)
        if helper and helper.name not in api.touches_no_integers:
            return self._call_helper(node, helper, arguments)
        if name in api.blocks and api.reads_registers(name):
            raise self._obstacle(_LOCAL, node, "stores to memory")
        if name in api.writers or name in api.blocks:
            raise self._obstacle(_IDEMPOTENT, node, "writes a register")
        if name in api.readers:
            if any(arguments):
                raise self._obstacle(_ADDRESSES, node, "reads a register whose address changes")
            return frozenset({_Source.REGISTER})
        if name in api.clocks:
            return frozenset({_Source.CLOCK})
        if name in api.delays or self._driver.is_pure(name):
            if any(arguments):
                obstacle = self._obstacle(_LOCAL, node, f"passes a value that changes to {name}")
                if name not in api.delays:
                    raise obstacle
                self._changing_delays.append((_FIXED.union(*arguments), obstacle))
            return _FIXED
        raise self._obstacle(_NO_KERNEL, node, f"calls {name or 'through a pointer'}")

    def _call_helper(self, node: SyntaxNode, helper: Function, arguments: list[_Origin]) -> _Origin:
        callers = (*self._callers, self._function)
        if helper in callers:
            raise self._obstacle(SHAPE, node, "recurses")
        if len(callers) > _MAX_HELPER_DEPTH:
            raise self._obstacle(SHAPE, node, f"is more than {_MAX_HELPER_DEPTH} calls deep")
        callbacks = self._driver.callbacks_passed(self._function, node, helper, self._callbacks)
        call = Iteration(self._driver, helper, [], callbacks, callers)
        call.origins.update(zip(helper.parameters, arguments, strict=False))
        call.visit(helper.body)
        self.tests_register |= call.tests_register
        self._changing_delays += call._changing_delays
        self._compared |= call._compared
        self.inner_loop = self.inner_loop or call.inner_loop
        return call._returned
