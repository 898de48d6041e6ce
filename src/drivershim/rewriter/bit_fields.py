"""Leaves it to the driver's compiler to say what type an expression has that is made from a bit-field.

gcc gives a bit-field a type of its own width. It computes in 40 bits with a field of 40, and promotes
`s.b++` or `({ s.b; })` to int as it would `s.b`. clang, and so libclang, uses the declared type in those
cases. Such an expression's type therefore carries a sample: C of the same form, which is never evaluated.
Rewritten code takes the type from the sample, and so matches whichever compiler builds it.
"""

from drivershim.rewriter.syntax_tree import INT, CType, NodeKind, SyntaxNode

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
SHIFTS = ("<<", ">>")


def retype(node: SyntaxNode) -> None:
    """Replaces the type and the conversions that libclang gave a node. Its children have had their turn."""
    if not node.type.is_integer or not node.children:
        return
    parts = [_unconverted(child) for child in node.children]
    first, last = parts[0], parts[-1]
    match node.kind:
        case NodeKind.MEMBER if node.bit_field and abs(INT.bits) < node.bit_field.width < abs(node.type.bits):
            _type_like(node, _sample(node))
        case NodeKind.PREFIX if first.bit_field:
            _type_like(node, f"(++{_sample(first)})")
        case NodeKind.POSTFIX if first.bit_field:
            _type_like(node, f"({_sample(first)}++)")
        case NodeKind.COMMA if last.bit_field or last.type.sample:
            _type_like(node, f"(0, {_sample(last)})")
        case NodeKind.STATEMENTS if last.bit_field or last.type.sample:
            _type_like(node, f"({{ {_sample(last)}; }})")
        case NodeKind.UNARY if node.operator != "!" and _are_disputed([first]):
            _type_like(node, f"(+{_sample(first)})")
            node.children = parts
        case NodeKind.BINARY if node.operator in SHIFTS and _are_disputed([first]):
            _type_like(node, f"(+{_sample(first)})")
            node.children = [_converted(first, node.type), last]
        case NodeKind.BINARY if node.operator not in SHIFTS and _are_disputed(parts):
            common = _common_type(node)
            node.children = [_converted(part, common) for part in parts]
            if node.operator not in COMPARISONS:
                node.type = common
        case NodeKind.CONDITIONAL if _are_disputed(parts[-2:]):
            node.type = _common_type(node)
            node.children[-2:] = parts[-2:]
        case NodeKind.ASSIGN:
            if node.operator and node.operator not in SHIFTS and _are_disputed(parts):
                node.children[1] = _converted(last, _common_type(node))
            if first.bit_field:
                _type_like(node, f"({_sample(first)} = 0)")


def as_assigned(node: SyntaxNode) -> SyntaxNode:
    """An argument or a result. libclang shows no conversion where it believes that none is needed."""
    return _converted(node, node.type._replace(sample="")) if node.type.sample else node


def _are_disputed(operands: list[SyntaxNode]) -> bool:
    return all(each.type.is_integer for each in operands) and any(each.type.sample for each in operands)


def _sample(node: SyntaxNode) -> str:
    if node.type.sample:
        return node.type.sample
    if node.bit_field:
        return f"((struct {{ {node.type.spelling} field : {node.bit_field.width}; }} *)0)->field"
    return f"({node.type.spelling})0"


def _type_like(node: SyntaxNode, sample: str) -> None:
    node.type = node.type._replace(sample=sample)


def _common_type(node: SyntaxNode) -> CType:
    """What the usual arithmetic conversions make of its last two operands."""
    left, right = (_sample(_unconverted(operand)) for operand in node.children[-2:])
    return node.children[-1].type._replace(sample=f"({left} + {right})")


def _unconverted(node: SyntaxNode) -> SyntaxNode:
    """An operand without its implicit conversions."""
    while node.kind in (NodeKind.CAST, NodeKind.CONSTANT) and node.children and not node.operator:
        node = node.children[0]
    return node


def _converted(node: SyntaxNode, target: CType) -> SyntaxNode:
    return SyntaxNode(NodeKind.CAST, node.start, node.end, target, [node])
