"""Writes an expression either as a pair of value and tag, or as plain C with its integers forced.

What has no symbolic rule forces its operands, so a missing rule costs a round trip and is never wrong.
"""

from collections.abc import Callable
from typing import NamedTuple

from drivershim.rewriter.bit_fields import SHIFTS
from drivershim.rewriter.emit_calls import CallWriter
from drivershim.rewriter.function_context import FunctionContext, pair_name, sequence
from drivershim.rewriter.syntax_tree import INT, Category, CType, NodeKind, SyntaxNode

_ZERO, _ONE = "grt_concrete(0)", "grt_concrete(1)"
_OPERATORS = {"+": "GRT_ADD", "-": "GRT_SUB", "*": "GRT_MUL", "&": "GRT_AND", "|": "GRT_OR", "^": "GRT_XOR"}
_OPERATORS |= {"<<": "GRT_SHL", "==": "GRT_EQ", "!=": "GRT_NE"}


class _Place(NamedTuple):
    """An integer lvalue. `locate` runs once, first; `store` takes a pair and yields the stored one."""

    locate: str
    load: str
    store: Callable[[str], str]


def is_inert(node: SyntaxNode) -> bool:
    """Whether it makes no difference when the expression is evaluated."""
    if node.kind is NodeKind.CAST:
        return is_inert(node.children[0])
    return node.kind is NodeKind.CONSTANT or node.paired is not None


def _by_sign(operands: CType, signed: str, unsigned: str) -> str:
    if operands.sample:
        return f"({operands.code} < 0 ? {signed} : {unsigned})"
    return signed if operands.bits < 0 else unsigned


def _as_inspected(name: SyntaxNode) -> str:
    """A variable as a builtin must see it. Only its pair follows changes, and that is never a constant."""
    if not name.paired or name.paired.keeps_first_value:
        return name.name
    return f"(*(__typeof__(&{name.name}))&{pair_name(name.paired)}.word)"


class ExpressionWriter:
    def __init__(self, frame: FunctionContext, statements: Callable[[list[SyntaxNode]], str]) -> None:
        self._frame = frame
        self._statements = statements
        self._calls = CallWriter(frame, self.pair, self.plain)

    def pair(self, node: SyntaxNode) -> str:
        """The node's type must be an integer."""
        if self._is_native(node):
            return f"grt_concrete({self._native(node)})"
        if node.is_lvalue:
            place = self._place(node)
            return sequence(place.locate, place.load)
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
                return self._step(node)
            case NodeKind.CALL:
                return self._calls.write(node)
        return self._choice(node, lambda part: self.converted(part, node.type))

    def plain(self, node: SyntaxNode) -> str:
        if node.kind is NodeKind.INITIALISER or not node.type.is_integer or self._is_native(node):
            return self._native(node)
        return self._forced(node, node.type, self.pair(node))

    def truth(self, node: SyntaxNode) -> str:
        if node.kind is NodeKind.LOGICAL:
            return f"({self.truth(node.children[0])} {node.operator} {self.truth(node.children[1])})"
        if node.kind is NodeKind.UNARY and node.operator == "!":
            return f"(!{self.truth(node.children[0])})"
        if not node.type.is_integer or self._is_native(node):
            return self._native(node)
        return f"grt_truth({self._frame.site(node)}, {self.pair(node)})"

    def effects(self, node: SyntaxNode) -> str:
        return f"(void){self.pair(node) if node.type.is_integer else self.plain(node)}"

    def converted(self, node: SyntaxNode, target: CType) -> str:
        if not node.type.is_integer:
            return f"grt_concrete(({target.spelling}){self.plain(node)})"
        return self._cast(self.pair(node), node.type, target)

    def _forced(self, node: SyntaxNode, target: CType, pair: str) -> str:
        return f"(({target.spelling})grt_force({self._frame.site(node)}, {pair}))"

    def _cast(self, pair: str, source: CType, target: CType) -> str:
        widens = abs(source.bits) < abs(target.bits) and (source.bits > 0 or target.bits < 0)
        if (widens or source.bits == target.bits) and not (source.sample or target.sample):
            return pair
        return f"grt_cast({self._frame.arithmetic_site}, {target.code}, {pair})"

    def _nonzero(self, node: SyntaxNode) -> str:
        return self.converted(node, CType(Category.INTEGER, 1, 1))

    def _is_native(self, node: SyntaxNode) -> bool:
        """Whether an integer is left for C to compute."""
        if node.kind in (NodeKind.CAST, NodeKind.UNARY, NodeKind.BINARY):
            return not all(child.type.is_integer for child in node.children)
        if node.kind is NodeKind.MEMBER:
            return not node.is_lvalue
        return node.kind in (NodeKind.CONSTANT, NodeKind.VERBATIM, NodeKind.INSPECTION)

    def _native(self, node: SyntaxNode) -> str:
        frame = self._frame
        if node.is_lvalue:
            return self._settled(node)
        match node.kind:
            case NodeKind.CONSTANT if node.children:
                return f"(({node.type.spelling}){self._native(node.children[0])})"
            case NodeKind.CONSTANT:
                return f"({frame.text(node)})"
            case NodeKind.VERBATIM:
                return frame.text(node)
            case NodeKind.INSPECTION:
                return frame.spliced(node, [(name, _as_inspected(name)) for name in node.children])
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
        return self._choice(node, self.effects if node.type.category is Category.VOID else self.plain)

    def _spliced(self, node: SyntaxNode) -> str:
        return self._frame.spliced(node, [(child, self.plain(child)) for child in node.children])

    def _choice(self, node: SyntaxNode, write: Callable[[SyntaxNode], str]) -> str:
        """The expressions whose value is that of one of their parts."""
        *before, last = node.children or [SyntaxNode(NodeKind.EMPTY, node.start, node.start)]
        if node.kind is NodeKind.COMMA:
            return sequence(self.effects(before[0]), write(last))
        if node.kind is NodeKind.STATEMENTS:
            if node.type.category is Category.VOID:
                return f"({{\n{self._statements(node.children)}\n;}})"
            if last.kind in (NodeKind.LABEL, NodeKind.EMPTY):
                cause = "a statement expression must end in its value: remove what surrounds that"
                raise self._frame.function.source.refusal(last.start, cause)
            return f"({{\n{self._statements(before)}\n{write(last)};}})"
        if len(before) == 2:
            return f"({self.truth(before[0])} ? {write(before[1])} : {write(last)})"
        first = before[0]
        if not (first.type.is_integer and node.type.is_integer):
            either = f"({self.plain(first)} ?: {self.plain(last)})"
            return f"grt_concrete({either})" if node.type.is_integer else either
        kept = self._frame.new_pair()
        test = f"grt_truth({self._frame.site(first)}, {kept} = {self.pair(first)})"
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
        """An lvalue that is no integer, with any symbols that lie beneath it written back."""
        if node.type.size <= 0 or node.is_in_frame or node.kind is NodeKind.LITERAL:
            return self._lvalue(node)
        settle = f"grt_settle({self._frame.site(node)}, &{self._lvalue(node)}, {node.type.size})"
        return f"(*({self._frame.pointer_type(node)}){settle})"

    def _update_natively(self, node: SyntaxNode) -> str:
        frame, target = self._frame, node.children[0]
        if node.kind is not NodeKind.ASSIGN:
            step, lvalue = node.operator * 2, self._settled(target)
            return f"({step}{lvalue})" if node.kind is NodeKind.PREFIX else f"({lvalue}{step})"
        if node.operator or target.is_in_frame:
            return f"({self._settled(target)} {node.operator}= {self.plain(node.children[1])})"
        address, pointer_type = frame.new_pointer(), frame.pointer_type(target)
        return sequence(
            f"{address} = (void *)&{self._lvalue(target)}",
            f"*({pointer_type}){address} = {self.plain(node.children[1])}",
            f"*({pointer_type})grt_forget({frame.site(node)}, {address}, {target.type.size})",
        )

    def _place(self, node: SyntaxNode) -> _Place:
        if variable := node.paired:
            name = pair_name(variable)
            return _Place("", name, lambda pair: f"({name} = {pair})")
        if node.bit_field:
            return self._bit_field(node, node.bit_field.span)
        address = self._frame.new_pointer()
        where = f"{self._frame.site(node)}, {node.type.bits}, {address}"
        locate = f"{address} = (void *)&{self._lvalue(node)}"
        return _Place(locate, f"grt_load({where})", lambda pair: f"grt_store({where}, {pair})")

    def _bit_field(self, node: SyntaxNode, span: range) -> _Place:
        """It has no address to keep a symbol under, so it is always concrete."""
        frame, base = self._frame, node.children[0]
        address = frame.new_pointer()
        if node.operator == "->":
            pointer, pointer_type = self.plain(base), f"__typeof__(&*({frame.text(base)}))"
        else:
            pointer, pointer_type = f"&{self._lvalue(base)}", frame.pointer_type(base)
        lvalue = f"(({pointer_type}){address})->{node.name}"
        settle = f"grt_settle({frame.site(node)}, (char *){address} + {span.start}, {len(span)})"

        def store(pair: str) -> str:
            kept = frame.new_pair()
            force = f"{kept}.word = grt_force({frame.site(node)}, {pair})"
            return sequence(force, settle, f"grt_concrete({lvalue} = {kept}.word)")

        return _Place(f"{address} = (void *){pointer}", sequence(settle, f"grt_concrete({lvalue})"), store)

    def _assign(self, node: SyntaxNode) -> str:
        target, source = node.children
        place = self._place(target)
        if not node.operator:
            return sequence(place.locate, place.store(self.converted(source, target.type)))
        if not source.type.is_integer:
            name = self._frame.new_name("operand")
            result = f"{self._forced(target, target.type, place.load)} {node.operator} {name}"
            store = place.store(f"grt_concrete(({target.type.spelling})({result}))")
            return f"({{ __auto_type {name} = {self.plain(source)}; {sequence(place.locate, store)}; }})"
        # Outside shifts, the right operand has already been converted to the common type.
        common = target.type.promoted if node.operator in SHIFTS else source.type
        right = self._frame.new_pair()
        result = self._operate(
            node, node.operator, common, self._cast(place.load, target.type, common), right
        )
        store = place.store(self._cast(result, common, target.type))
        return sequence(place.locate, f"{right} = {self.pair(source)}", store)

    def _step(self, node: SyntaxNode) -> str:
        target = node.children[0]
        place, common, old = self._place(target), target.type.promoted, self._frame.new_pair()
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
        kept = self._frame.new_pair()
        first = f"{kept} = {self.pair(left)}"
        return sequence(first, self._operate(node, node.operator, left.type, kept, self.pair(right)))

    def _operate(self, node: SyntaxNode, operator: str, operands: CType, left: str, right: str) -> str:
        less = _by_sign(operands, "GRT_LTS", "GRT_LTU")
        match operator:
            case "/" | "%":
                remainder = int(operator == "%")
                return f"grt_divide({self._frame.site(node)}, {operands.code}, {remainder}, {left}, {right})"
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
        return f"grt_apply({self._frame.arithmetic_site}, {result.code}, {operator}, {left}, {right})"
