"""The light syntax tree that the rewriter works on. It has no parentheses, and no conversion is implicit."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from drivershim.rewriter.source import PreprocessedUnit

MAX_NESTING = 400  # of statements, operators and parentheses together


class Category(Enum):
    INTEGER = auto()  # of 64 bits at most
    POINTER = auto()
    ARRAY = auto()
    FUNCTION = auto()
    VOID = auto()
    OTHER = auto()  # structures, unions, floats and wider integers


class CType(NamedTuple):
    category: Category
    size: int = 0
    bits: int = 0  # of an integer: negated if it is signed, and 1 for _Bool
    volatile: bool = False
    # Where compilers disagree on a type, a C expression that has it. `bits` is then libclang's view.
    sample: str = ""

    @property
    def is_integer(self) -> bool:
        return self.category is Category.INTEGER

    @property
    def promoted(self) -> "CType":
        return INT if abs(self.bits) < 32 else self

    @property
    def code(self) -> str:
        """C for an integer's `grt_type`."""
        return f"grt_type_of({self.sample})" if self.sample else str(self.bits)

    @property
    def spelling(self) -> str:
        if self.sample:
            return f"__typeof__(+{self.sample})"
        if self.bits == 1:
            return "_Bool"
        name = {8: "char", 16: "short", 32: "int", 64: "long long"}[abs(self.bits)]
        return f"signed {name}" if self.bits < 0 else f"unsigned {name}"


VOID = CType(Category.VOID)
INT = CType(Category.INTEGER, 4, -32)


class NodeKind(Enum):
    """The comments list the children."""

    CONSTANT = auto()  # an integer constant expression; if it is converted implicitly, what it was before
    VERBATIM = auto()  # an expression that reads no integer of the driver's
    INSPECTION = auto()  # a builtin that asks what the compiler knows: the variables that it names
    NAME = auto()
    MEMBER = auto()  # base; the operator is "." or "->"
    INDEX = auto()  # both operands
    DEREFERENCE = auto()
    ADDRESS = auto()
    CAST = auto()
    UNARY = auto()
    PREFIX = auto()  # the operator is "+" or "-"
    POSTFIX = auto()
    BINARY = auto()
    LOGICAL = auto()
    COMMA = auto()
    ASSIGN = auto()  # the operator is empty, or that of a compound assignment without its "="
    CONDITIONAL = auto()  # condition, both arms; or GNU's form, with one arm
    CALL = auto()  # callee, arguments
    STATEMENTS = auto()  # a statement expression's statements
    INITIALISER = auto()  # the values in a braced list
    LITERAL = auto()  # a compound literal's initialiser

    EMPTY = auto()
    ASSEMBLY = auto()
    BLOCK = auto()
    DECLARATION = auto()  # definitions
    DEFINITION = auto()  # of an automatic variable: its initialiser, if any
    IF = auto()  # condition, one or two blocks
    SWITCH = auto()  # value, block
    CASE = auto()  # statement
    LABEL = auto()  # statement
    WHILE = auto()  # first clause, condition, last clause, block; `for` loops too
    DO = auto()  # as WHILE, with empty clauses
    ONCE = auto()  # the block of do { } while (0)
    GOTO = auto()
    BREAK = auto()
    CONTINUE = auto()
    RETURN = auto()


LOOPS = (NodeKind.WHILE, NodeKind.DO)


@dataclass(eq=False)
class Variable:
    """A parameter or an automatic variable."""

    name: str
    type: CType
    number: int
    address_taken: bool = False
    keeps_first_value: bool = True  # which is an argument or a constant

    @property
    def is_paired(self) -> bool:
        """Whether it becomes a pair of value and tag. No pointer can then reach it, or dangle."""
        return self.type.is_integer and not self.address_taken and not self.type.volatile


class BitField(NamedTuple):
    first: int  # in bits from the start of its structure
    width: int

    @property
    def span(self) -> range:
        """The bytes of its structure that it touches."""
        return range(self.first // 8, (self.first + self.width + 7) // 8)


@dataclass(eq=False, slots=True)
class SyntaxNode:
    kind: NodeKind
    start: int
    end: int
    type: CType = VOID
    children: list["SyntaxNode"] = field(default_factory=list)
    operator: str = ""
    name: str = ""
    variable: Variable | None = None
    bit_field: BitField | None = None
    prototyped: int = 0  # how many of a call's arguments have parameters

    def walk(self) -> Iterator["SyntaxNode"]:
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += reversed(node.children)

    @property
    def paired(self) -> Variable | None:
        return self.variable if self.variable and self.variable.is_paired else None

    @property
    def is_lvalue(self) -> bool:
        if self.kind is NodeKind.MEMBER and self.operator == ".":
            return self.children[0].is_lvalue
        return self.kind in (
            NodeKind.NAME,
            NodeKind.MEMBER,
            NodeKind.INDEX,
            NodeKind.DEREFERENCE,
            NodeKind.LITERAL,
        )

    @property
    def is_in_frame(self) -> bool:
        """Whether this lvalue is plainly an automatic variable, or a part of one."""
        if self.kind is NodeKind.MEMBER and self.operator == ".":
            return self.children[0].is_in_frame
        if self.kind is NodeKind.INDEX:
            return any(part.type.category is Category.ARRAY and part.is_in_frame for part in self.children)
        return self.variable is not None

    @property
    def callee(self) -> str:
        """The name of the function that a call calls. Empty if it goes through a pointer."""
        target = self.children[0]
        return (
            target.name if target.kind is NodeKind.NAME and target.type.category is Category.FUNCTION else ""
        )


@dataclass(eq=False)
class Function:
    source: PreprocessedUnit
    name: str
    is_static: bool
    parameters: list[Variable]
    variables: list[Variable]  # parameters too
    body: SyntaxNode
