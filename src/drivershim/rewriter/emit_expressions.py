"""Emits the C for an expression in a rewritten driver.

An integer can be emitted as a *pair*, a `grt_value` whose tag lets it stand for register values that are not
known yet. Or it can be *plain* C, which *forces* it: the run time obtains its number, perhaps by a round trip
to the device. An operation with no symbolic rule forces its operands, so a missing rule costs time and is
never wrong.
"""

from collections.abc import Callable
from typing import NamedTuple

from drivershim.rewriter.bit_fields import SHIFTS
from drivershim.rewriter.emit_calls import CallWriter
from drivershim.rewriter.function_context import FunctionContext, pair_name, sequence
from drivershim.rewriter.syntax_tree import INT, Category, CType, NodeKind, SyntaxNode

_ZERO = "grt_concrete(0)"
_ONE = "grt_concrete(1)"
_OPERATORS = {
    "+": "GRT_ADD",
    "-": "GRT_SUB",
    "*": "GRT_MUL",
    "&": "GRT_AND",
    "|": "GRT_OR",
    "^": "GRT_XOR",
    "<<": "GRT_SHL",
    "==": "GRT_EQ",
    "!=": "GRT_NE",
}


class _Place(NamedTuple):
    """The C that accesses an integer lvalue.

    `locate` runs once, first. `load` yields its pair. `store` takes a pair, and yields the pair that was
    stored.
    """

    locate: str
    load: str
    store: Callable[[str], str]


def is_inert(node: SyntaxNode) -> bool:
    """Returns whether the expression is a constant or a paired variable, whose evaluation has no effect."""
    if node.kind is NodeKind.CAST:
        return is_inert(node.children[0])
    return node.kind is NodeKind.CONSTANT or node.paired is not None


def _by_sign(operands: CType, signed: str, unsigned: str) -> str:
    """Returns C that picks the signed or the unsigned operator, by the type of the operands."""
    if operands.typeof_operand:
        return f"({operands.code} < 0 ? {signed} : {unsigned})"
    return signed if operands.bits < 0 else unsigned


def _as_inspected(name: SyntaxNode) -> str:
    """Returns a variable as a builtin such as `__builtin_constant_p` must see it.

    Only its pair follows assignments, so a variable that changes is shown as that, which is never a constant.
    """
    if not name.paired or name.paired.keeps_first_value:
        return name.name
    return f"(*(__typeof__(&{name.name}))&{pair_name(name.paired)}.word)"


class ExpressionWriter:
    """An emitter of the expressions in one function. `statements` emits the body of a `({ ... })`."""

    def __init__(self, context: FunctionContext, statements: Callable[[list[SyntaxNode]], str]) -> None:
        self._context = context
        self._statements = statements
        self._calls = CallWriter(context, self.pair, self.plain)

    def pair(self, node: SyntaxNode) -> str:
        """Returns C that yields an integer expression as a pair, and forces as little as it can."""
        if self._is_native(node):
            return f"grt_concrete({self._native(node)})"
        if node.is_lvalue:
            place = self._place(node)
            rate = self._context.function.tick_rate(node)
            return sequence(
                place.locate, f"grt_ticks({place.load}, {node.type.bits}, {rate})" if rate else place.load
            )
        first = node.children[0]
        match node.kind:
            case NodeKind.CAST:
                return self.converted(first, node.type)
            case NodeKind.UNARY:
                return self._unary(node.operator, node.type, self.pair(first))
            case NodeKind.BINARY:
                return self._binary(node)
            case NodeKind.LOGICAL:
                rest = self._nonzero(node.children[1])
                arms = f"{rest} : {_ZERO}" if node.operator == "&&" else f"{_ONE} : {rest}"
                return f"({self.truth(first)} ? {arms})"
            case NodeKind.ASSIGN:
                return self._assign(node)
            case NodeKind.PREFIX | NodeKind.POSTFIX:
                return self._increment(node)
            case NodeKind.CALL:
                return self._calls.write(node)
        return self._pass_through(node, lambda part: self.converted(part, node.type))

    def plain(self, node: SyntaxNode) -> str:
        """Returns C that yields the expression in its own type. An integer is forced."""
        if node.kind is NodeKind.INITIALISER or not node.type.is_integer or self._is_native(node):
            return self._native(node)
        return self._forced(node, node.type, self.pair(node))

    def truth(self, node: SyntaxNode) -> str:
        """Returns C that tests the expression. Only whether it is zero is forced, and not its value."""
        if node.kind is NodeKind.LOGICAL:
            return f"({self.truth(node.children[0])} {node.operator} {self.truth(node.children[1])})"
        if node.kind is NodeKind.UNARY and node.operator == "!":
            return f"(!{self.truth(node.children[0])})"
        if not node.type.is_integer or self._is_native(node):
            return self._native(node)
        return f"grt_truth({self._context.site(node)}, {self.pair(node)})"

    def effects(self, node: SyntaxNode) -> str:
        """Returns C that evaluates the expression for its side effects, and does not force its result."""
        return f"(void){self.pair(node) if node.type.is_integer else self.plain(node)}"

    def converted(self, node: SyntaxNode, target: CType) -> str:
        """Returns C that yields the expression as a pair of the integer type `target`."""
        if not node.type.is_integer:
            return f"grt_concrete(({target.spelling}){self.plain(node)})"
        return self._cast(self.pair(node), node.type, target)

    def _forced(self, node: SyntaxNode, target: CType, pair: str) -> str:
        return f"(({target.spelling})grt_force({self._context.site(node)}, {pair}))"

    def _cast(self, pair: str, source: CType, target: CType) -> str:
        widens = abs(source.bits) < abs(target.bits) and (source.bits > 0 or target.bits < 0)
        if (widens or source.bits == target.bits) and not (source.typeof_operand or target.typeof_operand):
            return pair
        return f"grt_cast({self._context.arithmetic_site}, {target.code}, {pair})"

    def _nonzero(self, node: SyntaxNode) -> str:
        return self.converted(node, CType(Category.INTEGER, 1, 1))

    def _is_native(self, node: SyntaxNode) -> bool:
        """Returns whether this integer has no symbolic rule, and is left for C to compute."""
        if node.kind in (NodeKind.CAST, NodeKind.UNARY, NodeKind.BINARY):
            return not all(child.type.is_integer for child in node.children)
        if node.kind is NodeKind.MEMBER:
            return not node.is_lvalue
        return node.kind in (NodeKind.CONSTANT, NodeKind.VERBATIM, NodeKind.INSPECTION, NodeKind.AS_WRITTEN)

    def _native(self, node: SyntaxNode) -> str:
        """Returns the expression as ordinary C, with its integer operands forced."""
        context = self._context
        if node.is_lvalue:
            return self._settled(node)
        match node.kind:
            case NodeKind.CONSTANT if node.children:
                return f"(({node.type.spelling}){self._native(node.children[0])})"
            case NodeKind.CONSTANT:
                return f"({context.text(node)})"
            case NodeKind.VERBATIM:
                return context.text(node)
            case NodeKind.AS_WRITTEN:
                return f"({{ grt_as_written({context.site(node)}); {context.text(node)}; }})"
            case NodeKind.UNREACHABLE:
                return f"grt_unreachable({context.place(node)})"
            case NodeKind.INSPECTION:
                return context.spliced(node, [(name, _as_inspected(name)) for name in node.children])
            case NodeKind.INITIALISER:
                return self._spliced(node)
            case NodeKind.MEMBER:
                return f"{self.plain(node.children[0])}.{node.name}"
            case NodeKind.ADDRESS:
                return f"(&{self._lvalue(node.children[0])})"
            case NodeKind.CAST if node.type.is_integer:
                return f"(({node.type.spelling}){self.plain(node.children[0])})"
            case NodeKind.CAST if node.type.category is Category.VOID:
                return f"({self.effects(node.children[0])})"
            case NodeKind.CAST if not node.operator:
                return self.plain(node.children[0])
            case NodeKind.CAST | NodeKind.UNARY | NodeKind.BINARY:
                return f"({self._spliced(node)})"
            case NodeKind.ASSIGN | NodeKind.PREFIX | NodeKind.POSTFIX:
                return self._update_natively(node)
            case NodeKind.CALL:
                return self._calls.write(node)
        return self._pass_through(node, self.effects if node.type.category is Category.VOID else self.plain)

    def _spliced(self, node: SyntaxNode) -> str:
        return self._context.spliced(node, [(child, self.plain(child)) for child in node.children])

    def _pass_through(self, node: SyntaxNode, write: Callable[[SyntaxNode], str]) -> str:
        """Emits a comma, `?:` or statement expression. `write` emits the part that gives its value."""
        *before, last = node.children or [SyntaxNode(NodeKind.EMPTY, node.start, node.start)]
        if node.kind is NodeKind.COMMA:
            return sequence(self.effects(before[0]), write(last))
        if node.kind is NodeKind.STATEMENTS:
            if node.type.category is Category.VOID:
                return f"({{\n{self._statements(node.children)}\n;}})"
            labels = ""
            while last.kind is NodeKind.LABEL:
                labels += f"{last.name}:; "
                (last,) = last.children
            if last.kind is NodeKind.EMPTY:
                cause = "a statement expression must end in its value: remove the extra semicolon"
                raise self._context.function.source.refusal(last.start, cause)
            return f"({{\n{self._statements(before)}\n{labels}{write(last)};}})"
        if len(before) == 2:
            return f"({self.truth(before[0])} ? {write(before[1])} : {write(last)})"
        first = before[0]
        if not (first.type.is_integer and node.type.is_integer):
            either = f"({self.plain(first)} ?: {self.plain(last)})"
            return f"grt_concrete({either})" if node.type.is_integer else either
        kept = self._context.new_pair()
        test = f"grt_truth({self._context.site(first)}, {kept} = {self.pair(first)})"
        return f"({test} ? {self._cast(kept, first.type, node.type)} : {write(last)})"

    def _lvalue(self, node: SyntaxNode) -> str:
        match node.kind:
            case NodeKind.NAME:
                return node.name
            case NodeKind.MEMBER if node.operator == "." and node.is_lvalue:
                return f"{self._lvalue(node.children[0])}.{node.name}"
            case NodeKind.MEMBER:
                return f"{self.plain(node.children[0])}{node.operator}{node.name}"
            case NodeKind.INDEX:
                return f"{self.plain(node.children[0])}[{self.plain(node.children[1])}]"
            case NodeKind.DEREFERENCE:
                return f"(*{self.plain(node.children[0])})"
            case NodeKind.LITERAL:
                return f"({self._spliced(node)})"
        return self._native(node)

    def _settled(self, node: SyntaxNode) -> str:
        """Returns an lvalue that is not an integer, after any symbols in its memory are forced and stored."""
        if node.type.size <= 0 or node.is_in_frame or node.kind is NodeKind.LITERAL:
            return self._lvalue(node)
        settle = f"grt_settle({self._context.site(node)}, &{self._lvalue(node)}, {node.type.size})"
        return f"(*({self._context.pointer_type(node)}){settle})"

    def _update_natively(self, node: SyntaxNode) -> str:
        """Emits an assignment, `++` or `--` whose target is not an integer."""
        context = self._context
        target = node.children[0]
        if node.kind is not NodeKind.ASSIGN:
            step = node.operator * 2  # ++ or --
            lvalue = self._settled(target)
            return f"({step}{lvalue})" if node.kind is NodeKind.PREFIX else f"({lvalue}{step})"
        if node.operator or target.is_in_frame:
            return f"({self._settled(target)} {node.operator}= {self.plain(node.children[1])})"
        address = context.new_pointer()
        pointer_type = context.pointer_type(target)
        return sequence(
            f"{address} = (void *)&{self._lvalue(target)}",
            f"*({pointer_type}){address} = {self.plain(node.children[1])}",
            f"*({pointer_type})grt_forget({context.site(node)}, {address}, {target.type.size})",
        )

    def _place(self, node: SyntaxNode) -> _Place:
        if variable := node.paired:
            name = pair_name(variable)
            return _Place("", name, lambda pair: f"({name} = {pair})")
        if node.bit_field:
            return self._bit_field(node, node.bit_field.span)
        address = self._context.new_pointer()
        where = f"{self._context.site(node)}, {node.type.bits}, {address}"
        locate = f"{address} = (void *)&{self._lvalue(node)}"
        return _Place(locate, f"grt_load({where})", lambda pair: f"grt_store({where}, {pair})")

    def _bit_field(self, node: SyntaxNode, span: range) -> _Place:
        """Returns the place of a bit-field.

        It has no address to keep a symbol under, so stores are forced.
        """
        context = self._context
        base = node.children[0]
        address = context.new_pointer()
        if node.operator == "->":
            pointer, pointer_type = self.plain(base), f"__typeof__(&*({context.text(base)}))"
        else:
            pointer, pointer_type = f"&{self._lvalue(base)}", context.pointer_type(base)
        lvalue = f"(({pointer_type}){address})->{node.name}"
        settle = f"grt_settle({context.site(node)}, (char *){address} + {span.start}, {len(span)})"

        def store(pair: str) -> str:
            kept = context.new_pair()
            force = f"{kept}.word = grt_force({context.site(node)}, {pair})"
            return sequence(force, settle, f"grt_concrete({lvalue} = {kept}.word)")

        return _Place(f"{address} = (void *){pointer}", sequence(settle, f"grt_concrete({lvalue})"), store)

    def _assign(self, node: SyntaxNode) -> str:
        target, source = node.children
        place = self._place(target)
        if not node.operator:
            return sequence(place.locate, place.store(self.converted(source, target.type)))
        if not source.type.is_integer:
            name = self._context.new_name("operand")
            result = f"{self._forced(target, target.type, place.load)} {node.operator} {name}"
            store = place.store(f"grt_concrete(({target.type.spelling})({result}))")
            return f"({{ __auto_type {name} = {self.plain(source)}; {sequence(place.locate, store)}; }})"
        # Outside shifts, the right operand has already been converted to the common type.
        common = target.type.promoted if node.operator in SHIFTS else source.type
        right = self._context.new_pair()
        result = self._operate(
            node, node.operator, common, self._cast(place.load, target.type, common), right
        )
        store = place.store(self._cast(result, common, target.type))
        return sequence(place.locate, f"{right} = {self.pair(source)}", store)

    def _increment(self, node: SyntaxNode) -> str:
        """Emits `++` or `--` of an integer."""
        target = node.children[0]
        place = self._place(target)
        common = target.type.promoted
        old = self._context.new_pair()
        result = self._apply(_OPERATORS[node.operator], common, old, _ONE)
        store = place.store(self._cast(result, common, target.type))
        return sequence(
            place.locate, f"{old} = {place.load}", store, old if node.kind is NodeKind.POSTFIX else ""
        )

    def _unary(self, operator: str, result: CType, operand: str) -> str:
        match operator:
            case "-":
                return self._apply("GRT_SUB", result, _ZERO, operand)
            case "~":
                return self._apply("GRT_XOR", result, operand, f"grt_concrete(({result.spelling})-1)")
            case "!":
                return self._apply("GRT_EQ", result, operand, _ZERO)
        return operand

    def _binary(self, node: SyntaxNode) -> str:
        left, right = node.children
        if is_inert(left) or is_inert(right):
            return self._operate(node, node.operator, left.type, self.pair(left), self.pair(right))
        kept = self._context.new_pair()
        first = f"{kept} = {self.pair(left)}"
        return sequence(first, self._operate(node, node.operator, left.type, kept, self.pair(right)))

    def _operate(self, node: SyntaxNode, operator: str, operands: CType, left: str, right: str) -> str:
        less = _by_sign(operands, "GRT_LTS", "GRT_LTU")
        match operator:
            case "/" | "%":
                remainder = int(operator == "%")
                return (
                    f"grt_divide({self._context.site(node)}, {operands.code}, {remainder}, {left}, {right})"
                )
            case ">>":
                return self._apply(_by_sign(operands, "GRT_SAR", "GRT_SHR"), operands, left, right)
            case "<":
                return self._apply(less, INT, left, right)
            case ">":
                return self._apply(less, INT, right, left)
            case ">=":
                return self._unary("!", INT, self._apply(less, INT, left, right))
            case "<=":
                return self._unary("!", INT, self._apply(less, INT, right, left))
        return self._apply(_OPERATORS[operator], operands, left, right)

    def _apply(self, operator: str, result: CType, left: str, right: str) -> str:
        return f"grt_apply({self._context.arithmetic_site}, {result.code}, {operator}, {left}, {right})"
