"""Leaves the type of an expression with a bit-field to the compiler that builds the rewritten driver.

gcc gives a bit-field a type of its own width. It computes in 40 bits with a field of 40, and promotes `s.b++`
or `({ s.b; })` to int as it would `s.b`. clang, and so libclang, uses the declared type in those cases. The
parser therefore gives such a *disputed* type a `typeof_operand`: a C expression of the same form, which is
never evaluated. Rewritten code takes the type from it with `typeof`, and so matches either compiler.
"""

from drivershim.rewriter.syntax_tree import INT, CType, NodeKind, SyntaxNode

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
SHIFTS = ("<<", ">>")


def retype(node: SyntaxNode) -> None:
    """Replaces the type and conversions that libclang gave a node, if they are disputed.

    Call it on the node's children first.
    """
    if not node.type.is_integer or not node.children:
        return
    parts = [_unconverted(child) for child in node.children]
    first, last = parts[0], parts[-1]
    while last.kind is NodeKind.LABEL:  # a statement expression's value may have one
        last = _unconverted(last.children[0])
    match node.kind:
        case NodeKind.MEMBER if node.bit_field and abs(INT.bits) < node.bit_field.width < abs(node.type.bits):
            _set_typeof_operand(node, _typeof_operand(node))
        case NodeKind.PREFIX if first.bit_field:
            _set_typeof_operand(node, f"(++{_typeof_operand(first)})")
        case NodeKind.POSTFIX if first.bit_field:
            _set_typeof_operand(node, f"({_typeof_operand(first)}++)")
        case NodeKind.COMMA if last.bit_field or last.type.typeof_operand:
            _set_typeof_operand(node, f"(0, {_typeof_operand(last)})")
        case NodeKind.STATEMENTS if last.bit_field or last.type.typeof_operand:
            _set_typeof_operand(node, f"({{ {_typeof_operand(last)}; }})")
        case NodeKind.UNARY if node.operator != "!" and _are_disputed([first]):
            _set_typeof_operand(node, f"(+{_typeof_operand(first)})")
            node.children = parts
        case NodeKind.BINARY if node.operator in SHIFTS and _are_disputed([first]):
            _set_typeof_operand(node, f"(+{_typeof_operand(first)})")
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
                _set_typeof_operand(node, f"({_typeof_operand(first)} = 0)")


def as_assigned(node: SyntaxNode) -> SyntaxNode:
    """Returns an argument or a returned value, with a cast to the declared type if its own type is disputed.

    libclang shows no conversion where it believes that none is needed.
    """
    return _converted(node, node.type._replace(typeof_operand="")) if node.type.typeof_operand else node


def _are_disputed(operands: list[SyntaxNode]) -> bool:
    return all(operand.type.is_integer for operand in operands) and any(
        operand.type.typeof_operand for operand in operands
    )


def _typeof_operand(node: SyntaxNode) -> str:
    """Returns a C expression of the node's type."""
    if node.type.typeof_operand:
        return node.type.typeof_operand
    if node.bit_field:
        return f"((struct {{ {node.type.spelling} field : {node.bit_field.width}; }} *)0)->field"
    return f"({node.type.spelling})0"


def _set_typeof_operand(node: SyntaxNode, typeof_operand: str) -> None:
    node.type = node.type._replace(typeof_operand=typeof_operand)


def _common_type(node: SyntaxNode) -> CType:
    """Returns the type that C's usual arithmetic conversions give the node's last two operands."""
    left, right = (_typeof_operand(_unconverted(operand)) for operand in node.children[-2:])
    return node.children[-1].type._replace(typeof_operand=f"({left} + {right})")


def _unconverted(node: SyntaxNode) -> SyntaxNode:
    """Returns an operand without its implicit conversions."""
    while node.kind in (NodeKind.CAST, NodeKind.CONSTANT) and node.children and not node.operator:
        node = node.children[0]
    return node


def _converted(node: SyntaxNode, target: CType) -> SyntaxNode:
    return SyntaxNode(NodeKind.CAST, node.start, node.end, target, [node])
