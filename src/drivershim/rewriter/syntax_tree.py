"""Defines the small syntax tree that the rewriter parses C into, analyses, and emits new C from.

Unlike libclang's tree, it has no nodes for parentheses, and no conversion is implicit. Each node keeps its
offsets in the preprocessed text, so that parts which need no rewriting can be copied.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from drivershim.rewriter.kernel_api import MACRO_PREFIX
from drivershim.rewriter.source import PreprocessedUnit, RewriteError

MAX_NESTING = 400  # counts statements, operators and parentheses together


class Category(Enum):
    """The kinds of C type that the rewriter tells apart. Only integers can be symbolic."""

    INTEGER = auto()  # at most 64 bits wide
    POINTER = auto()
    ARRAY = auto()
    FUNCTION = auto()
    VOID = auto()
    OTHER = auto()  # structures, unions, floats and wider integers


class CType(NamedTuple):
    """What the rewriter must know of a C type."""

    category: Category
    size: int = 0
    bits: int = 0  # an integer's width: negated if it is signed, and 1 for _Bool
    volatile: bool = False
    # Where compilers disagree on a type, a C expression that has it. `bits` is then libclang's view.
    typeof_operand: str = ""

    @property
    def is_integer(self) -> bool:
        return self.category is Category.INTEGER

    @property
    def promoted(self) -> "CType":
        """The type after C's integer promotions."""
        return INT if abs(self.bits) < 32 else self

    @property
    def code(self) -> str:
        """The C expression for this integer type's `grt_type`, by which the run time knows it."""
        return f"grt_type_of({self.typeof_operand})" if self.typeof_operand else str(self.bits)

    @property
    def spelling(self) -> str:
        """The name of this integer type in C."""
        if self.typeof_operand:
            return f"__typeof__(+{self.typeof_operand})"
        if self.bits == 1:
            return "_Bool"
        name = {8: "char", 16: "short", 32: "int", 64: "long long"}[abs(self.bits)]
        return f"signed {name}" if self.bits < 0 else f"unsigned {name}"


VOID = CType(Category.VOID)
INT = CType(Category.INTEGER, 4, -32)


class NodeKind(Enum):
    """The kinds of expression, and then of statement. The comments list each kind's children."""

    CONSTANT = auto()  # an integer constant expression; if it is converted implicitly, what it was before
    VERBATIM = auto()  # an expression that reads no integer of the driver's
    INSPECTION = auto()  # a builtin that asks what the compiler knows: the variables that it names
    AS_WRITTEN = auto()  # C that has no rule, such as assembly; `name` says what it is
    UNREACHABLE = auto()  # a call that the compiler must remove from the original, or fail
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
    ASSEMBLY = auto()  # only barriers and hints to the CPU
    BLOCK = auto()
    DECLARATION = auto()  # definitions
    DEFINITION = auto()  # an automatic variable's initialiser, if it has one
    IF = auto()  # condition, one or two blocks
    SWITCH = auto()  # value, block
    CASE = auto()  # statement
    LABEL = auto()  # statement
    WHILE = auto()  # first clause, condition, last clause, block; `for` loops too
    DO = auto()  # the same as WHILE, with empty first and last clauses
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
    is_function_pointer: bool = False
    is_register: bool = False  # it is declared `register`, and so has no address
    address_taken: bool = False  # or code that is kept as written names it
    keeps_first_value: bool = True  # it starts as an argument or a constant, and is never assigned

    @property
    def is_paired(self) -> bool:
        """True if it becomes a pair of value and tag, which requires that no pointer can reach it."""
        return self.type.is_integer and not self.address_taken and not self.type.volatile


class BitField(NamedTuple):
    """The position and width of a bit-field."""

    first: int  # in bits from the start of its structure
    width: int

    @property
    def span(self) -> range:
        """The bytes of its structure that it touches."""
        return range(self.first // 8, (self.first + self.width + 7) // 8)


@dataclass(eq=False, slots=True)
class SyntaxNode:
    """An expression or a statement, which spans the preprocessed text from `start` to `end`."""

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
        """Yields this node and all beneath it, in the order of the source."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += reversed(node.children)

    @property
    def paired(self) -> Variable | None:
        """The variable that this node names, if that becomes a pair of value and tag."""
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
        """True if this lvalue is plainly an automatic variable, or a part of one."""
        if self.kind is NodeKind.MEMBER and self.operator == ".":
            return self.children[0].is_in_frame
        if self.kind is NodeKind.INDEX:
            return any(part.type.category is Category.ARRAY and part.is_in_frame for part in self.children)
        return self.variable is not None

    @property
    def callee(self) -> str:
        """The name of the function that this call calls, or "" if it goes through a pointer."""
        target = self.children[0]
        is_direct = target.kind is NodeKind.NAME and target.type.category is Category.FUNCTION
        return target.name.removeprefix(MACRO_PREFIX) if is_direct else ""


@dataclass(eq=False)
class Function:
    """A parsed function of the driver."""

    source: PreprocessedUnit
    name: str
    is_static: bool
    parameters: list[Variable]
    variables: list[Variable]  # these include the parameters
    body: SyntaxNode
    always_inline: list[tuple[int, int]]  # the offsets of each attribute that says so

    def tick_rate(self, node: SyntaxNode) -> int:
        """Returns how many times a second the tick counter at `node` advances, or 0 if it is not one."""
        is_global = node.kind is NodeKind.NAME and not node.variable and node.type.is_integer
        return self.source.build.tick_rates.get(node.name, 0) if is_global else 0


class UnrewrittenFunction(NamedTuple):
    """A function whose body is kept as it is written. No symbol may reach it."""

    name: str
    is_static: bool
    body: tuple[int, int]  # its offsets
    obstacle: RewriteError  # why it is not rewritten
    needs_guard: bool  # it might use an integer in the driver's memory


class Unit(NamedTuple):
    """The functions of a C file that can run, in the order of the source."""

    functions: list[Function]
    unrewritten: list[UnrewrittenFunction]
