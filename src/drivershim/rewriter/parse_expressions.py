"""Converts libclang's expressions into the rewriter's syntax tree, for `drivershim.rewriter.parse`.

Constant expressions become single nodes, and implicit conversions become casts. An expression that is not
understood is kept as it is written, where no symbol can reach it. If that cannot be done, it raises
`RewriteError`, so that nothing is rewritten wrongly.
"""

import ctypes
from collections.abc import Callable
from dataclasses import replace

from drivershim.rewriter import libclang
from drivershim.rewriter.bit_fields import COMPARISONS, as_assigned, retype
from drivershim.rewriter.kernel_api import KernelApi
from drivershim.rewriter.libclang import Cursor, extent, kind_of, operands
from drivershim.rewriter.source import PreprocessedUnit, RewriteError
from drivershim.rewriter.syntax_tree import (
    MAX_NESTING,
    BitField,
    Category,
    CType,
    NodeKind,
    SyntaxNode,
    Variable,
)
from drivershim.rewriter.unrewritten import can_keep_as_written

POINTER = CType(Category.POINTER, ctypes.sizeof(ctypes.c_void_p))

_FOLDABLE = (NodeKind.CAST, NodeKind.UNARY, NodeKind.BINARY, NodeKind.LOGICAL, NodeKind.CONDITIONAL)
_SEQUENCING_OPERATORS = {"&&": NodeKind.LOGICAL, "||": NodeKind.LOGICAL, ",": NodeKind.COMMA}
_OPTIMISER_BUILTINS = ("__builtin_constant_p", "__builtin_object_size")
_INSPECTING_BUILTINS = (*_OPTIMISER_BUILTINS, "__builtin_classify_type")
# These take an argument as it is written, and rewritten code would hand them a copy of its value.
_UNREWRITABLE_BUILTINS = {
    "__builtin_addressof": "use the & operator",
    "__builtin_assume": "leave it out",
    "__builtin_dump_struct": "print the members one by one",
    "__builtin_dynamic_object_size": "use __builtin_object_size",
    "__builtin_function_start": "use the function's name",
    "__builtin_os_log_format": "use printk",
    "__builtin_os_log_format_buffer_size": "use printk",
    "__builtin_preserve_access_index": "leave it out",
}
_ATOMIC_BUILTINS = ("__atomic_", "__c11_atomic_", "__sync_")
_CPU_REGISTER = "a variable that is a CPU register cannot be rewritten: use it in a function of its own"
_ATOMICS = "atomic operations cannot be rewritten: use a lock"
VARIABLE_ARRAYS = "arrays of variable length cannot be rewritten: give a fixed size, or allocate"


class ExpressionParser:
    """A parser of the expressions in one function. `statement` parses the body of a `({ ... })`."""

    def __init__(
        self, source: PreprocessedUnit, api: KernelApi, statement: Callable[[Cursor], SyntaxNode]
    ) -> None:
        self.variables: dict[int, Variable] = {}  # by the offset of their declaration
        self._source = source
        self._api = api
        self._statement = statement
        self._depth = 0

    def refusal(self, cursor: Cursor, cause: str) -> RewriteError:
        return self._source.refusal(extent(cursor)[0], cause)

    def type_of(self, cursor: Cursor) -> CType:
        if kind_of(cursor.type.get_canonical()) == "ATOMIC":
            raise self.refusal(cursor, _ATOMICS)
        return libclang.classify(cursor.type)

    def nested(self, convert: Callable[[Cursor], SyntaxNode], cursor: Cursor) -> SyntaxNode:
        """Calls `convert` one level deeper, and refuses code that is nested too deeply.

        Python's own recursion limit must not be reached, because libclang's callbacks would swallow the
        error.
        """
        if self._depth == MAX_NESTING:
            raise self.refusal(cursor, f"this is nested more than {MAX_NESTING} deep: split it")
        self._depth += 1
        try:
            return convert(cursor)
        finally:
            self._depth -= 1

    def as_written(self, cursor: Cursor, cause: str) -> SyntaxNode:
        """Returns a node that keeps the cursor's text. If that cannot be done, refuses it for this `cause`.

        The variables that it names stay in the stack frame, where they hold no symbol.
        """
        node = SyntaxNode(NodeKind.AS_WRITTEN, *extent(cursor), name=cause)
        words = set(self._source.tokens(node.start, node.end))
        named = [variable for variable in self.variables.values() if variable.name in words]
        if not can_keep_as_written(self._api, words, named):
            raise self.refusal(cursor, cause)
        if kind_of(cursor) != "ASM_STMT":
            if libclang.mentions_bit_field(cursor):  # compilers may differ on the type
                raise self.refusal(cursor, cause)
            node.type = decayed(self.type_of(cursor))
        for variable in named:
            variable.address_taken = True
        return node

    def parse(self, cursor: Cursor) -> SyntaxNode:
        return self.nested(self._convert, cursor)

    def refuse_disputed_lengths(self, function: Cursor) -> None:
        """Refuses an array type whose length depends on what the optimiser knows about a variable.

        libclang takes such a length for a constant, and types are kept as they are written. But gcc decides
        later, and in rewritten code it would judge a variable that no longer follows its assignments.
        """
        if not any(builtin in self._text(function) for builtin in _OPTIMISER_BUILTINS):
            return
        for parent in libclang.walk(function):
            if kind_of(parent) == "ARRAY_SUBSCRIPT_EXPR":
                continue
            for child in operands(parent):
                is_length = extent(child)[0] > extent(parent)[0] and self._follows_bracket(child)
                if is_length and self._depends_on_the_optimiser(child):
                    cause = "compilers differ on this array's length: use a plain constant"
                    raise self.refusal(child, cause)

    def _convert(self, cursor: Cursor) -> SyntaxNode:
        match kind_of(cursor):
            case "PAREN_EXPR":
                return self.parse(operands(cursor)[0])
            case "INTEGER_LITERAL" | "CHARACTER_LITERAL":
                return self._node(NodeKind.CONSTANT, cursor)
            case "CXX_UNARY_EXPR":
                if libclang.evaluate(cursor) is None:
                    raise self.refusal(cursor, VARIABLE_ARRAYS)
                return self._node(NodeKind.CONSTANT, cursor)
            case "FLOATING_LITERAL" | "STRING_LITERAL":
                return self._node(NodeKind.VERBATIM, cursor)
            case "DECL_REF_EXPR":
                return self._name(cursor)
            case "MEMBER_REF_EXPR":
                return self._member(cursor)
            case "ARRAY_SUBSCRIPT_EXPR":
                return self._node(NodeKind.INDEX, cursor, operands(cursor))
            case "CSTYLE_CAST_EXPR":
                if libclang.is_variably_sized(cursor.type):
                    raise self.refusal(cursor, VARIABLE_ARRAYS)
                return self._node(NodeKind.CAST, cursor, operands(cursor)[-1:], "()")
            case "UNARY_OPERATOR":
                return self._unary(cursor)
            case "BINARY_OPERATOR" | "COMPOUND_ASSIGNMENT_OPERATOR":
                return self._binary(cursor)
            case "CONDITIONAL_OPERATOR":
                return self._node(NodeKind.CONDITIONAL, cursor, operands(cursor))
            case "CALL_EXPR":
                return self._call(cursor)
            case "StmtExpr":
                block = self._statement(operands(cursor)[0])
                node = replace(self._node(NodeKind.STATEMENTS, cursor), children=block.children)
                retype(node)
                return node
            case "INIT_LIST_EXPR":
                return self._initialiser(cursor)
            case "COMPOUND_LITERAL_EXPR":
                return self._node(NodeKind.LITERAL, cursor, operands(cursor)[-1:])
            case "UNEXPOSED_EXPR":
                return self._unexposed(cursor)
            case "GENERIC_SELECTION_EXPR":
                return self.as_written(
                    cursor, "_Generic cannot be rewritten: name the function that it picks"
                )
            case _:
                raise self._unknown(cursor)

    def _text(self, cursor: Cursor) -> str:
        return self._source.text[slice(*extent(cursor))]

    def _unknown(self, cursor: Cursor) -> RewriteError:
        text = " ".join(self._text(cursor).split())[:40]
        return self.refusal(cursor, f"`{text}` cannot be rewritten: write it in standard C")

    def _node(
        self, kind: NodeKind, cursor: Cursor, children: list[Cursor] | None = None, operator: str = ""
    ) -> SyntaxNode:
        """Builds a node and parses its children. An operation on integer constants becomes a constant."""
        parts = [self.parse(child) for child in children or ()]
        node = SyntaxNode(kind, *extent(cursor), self.type_of(cursor), parts, operator)
        if (
            kind in _FOLDABLE
            and node.type.is_integer
            and all(part.kind is NodeKind.CONSTANT for part in parts)
        ):
            return SyntaxNode(NodeKind.CONSTANT, node.start, node.end, node.type)
        if not node.is_lvalue and kind not in (NodeKind.MEMBER, NodeKind.VERBATIM, NodeKind.INITIALISER):
            node.type = decayed(node.type)
        if kind in (NodeKind.ASSIGN, NodeKind.PREFIX, NodeKind.POSTFIX) and parts[0].variable:
            parts[0].variable.keeps_first_value = False
        retype(node)
        return node

    def _name(self, cursor: Cursor) -> SyntaxNode:
        declaration = cursor.referenced
        if kind_of(declaration) == "ENUM_CONSTANT_DECL":
            return self._node(NodeKind.CONSTANT, cursor)
        if libclang.is_global_register(cursor):
            raise self.refusal(cursor, _CPU_REGISTER)
        node = self._node(NodeKind.NAME, cursor)
        node.name = self._text(cursor)
        if kind_of(declaration) != "FUNCTION_DECL":
            node.variable = self.variables.get(declaration.location.offset)
        if node.variable:
            node.type = node.variable.type
        return node

    def _member(self, cursor: Cursor) -> SyntaxNode:
        (base,) = operands(cursor)
        while libclang.is_anonymous_member(base):
            (base,) = operands(base)
        record = base.type.get_canonical()
        arrow = kind_of(record) != "RECORD"
        node = self._node(NodeKind.MEMBER, cursor, [base], "->" if arrow else ".")
        member = cursor.referenced
        node.name = PreprocessedUnit.encode(member.spelling)
        if member.is_bitfield():
            if arrow:
                record = record.get_pointee() if kind_of(record) == "POINTER" else record.element_type
            first = record.get_offset(member.spelling)
            if first < 0 or not node.type.is_integer:
                raise self._unknown(cursor)
            node.bit_field = BitField(first, member.get_bitfield_width())
            retype(node)
        return node

    def _unary(self, cursor: Cursor) -> SyntaxNode:
        operator = libclang.unary_operator(cursor)
        children = operands(cursor)
        match operator:
            case "__extension__":
                return self.parse(children[0])
            case "*":
                return self._node(NodeKind.DEREFERENCE, cursor, children)
            case "&":
                node = self._node(NodeKind.ADDRESS, cursor, children)
                if variable := node.children[0].variable:
                    variable.address_taken = True
                return node
            case "++x" | "--x":
                return self._node(NodeKind.PREFIX, cursor, children, operator[1])
            case "x++" | "x--":
                return self._node(NodeKind.POSTFIX, cursor, children, operator[1])
            case "+" | "-" | "~" | "!":
                return self._node(NodeKind.UNARY, cursor, children, operator)
        raise self._unknown(cursor)

    def _binary(self, cursor: Cursor) -> SyntaxNode:
        operator = libclang.binary_operator(cursor)
        if operator.endswith("=") and operator not in COMPARISONS:
            return self._node(NodeKind.ASSIGN, cursor, operands(cursor), operator[:-1])
        kind = _SEQUENCING_OPERATORS.get(operator, NodeKind.BINARY)
        return self._node(kind, cursor, operands(cursor), operator)

    def _call(self, cursor: Cursor) -> SyntaxNode:
        callee, *arguments = operands(cursor)
        name = self._callee_name(cursor)
        if name.startswith(_ATOMIC_BUILTINS):
            return self.as_written(cursor, _ATOMICS)
        if name in _UNREWRITABLE_BUILTINS:
            return self.as_written(cursor, f"{name} cannot be rewritten: {_UNREWRITABLE_BUILTINS[name]}")
        if self._is_build_error(cursor):
            return self._node(NodeKind.UNREACHABLE, cursor)
        if name in _INSPECTING_BUILTINS:
            return self._inspection(cursor)
        if name in ("__builtin_va_start", "__builtin_va_end", "__builtin_va_copy"):
            return self._va_list_operation(cursor, arguments if name.endswith("copy") else arguments[:1])
        if name == "__builtin_expect" and self.parse(arguments[1]).kind is NodeKind.CONSTANT:
            return self._node(NodeKind.CAST, cursor, arguments[:1], "()")
        node = self._node(NodeKind.CALL, cursor, [callee, *arguments])
        if name.startswith("__builtin_"):
            node.children[0].type = CType(Category.FUNCTION)
        signature = callee.type.get_canonical()
        if kind_of(signature) == "POINTER":
            signature = signature.get_pointee()
        if kind_of(signature) == "FUNCTIONPROTO":
            node.prototyped = len(signature.argument_types())
            declared = slice(1, 1 + node.prototyped)
            node.children[declared] = map(as_assigned, node.children[declared])
        return node

    def _is_build_error(self, call: Cursor) -> bool:
        """Returns whether the compiler fails unless it can remove this call, as in Linux's BUILD_BUG_ON."""
        callee = call.referenced
        return (
            kind_of(call.type) == "VOID"
            and callee is not None
            and any(name == "error" for name, _ in libclang.attributes(self._source, callee))
        )

    def _callee_name(self, call: Cursor) -> str:
        return self._text(operands(call)[0]).strip("() \t\n")

    def _inspection(self, cursor: Cursor) -> SyntaxNode:
        """Parses a builtin that asks what the compiler knows, such as `__builtin_constant_p`.

        Its operand is not evaluated, so it may hold any C. Only the integer variables in it matter.
        """
        references = {extent(part): part for part in libclang.find(cursor, "DECL_REF_EXPR")}
        names = (self._name(references[place]) for place in sorted(references))
        variables = [name for name in names if name.paired]
        return replace(
            self._node(NodeKind.INSPECTION if variables else NodeKind.CONSTANT, cursor), children=variables
        )

    def _choose_expr(self, condition: Cursor, first: Cursor, second: Cursor) -> SyntaxNode:
        """Parses the operand that a `__builtin_choose_expr` selects.

        libclang makes the choice, so the condition must be one on which all compilers agree.
        """
        if libclang.mentions_bit_field(condition) or self._depends_on_the_optimiser(condition):
            cause = "compilers differ on what this __builtin_choose_expr chooses: use the ?: operator"
            raise self.refusal(condition, cause)
        return self.parse(first if libclang.evaluate(condition) else second)

    def _depends_on_the_optimiser(self, cursor: Cursor) -> bool:
        """Returns whether the expression asks a builtin what the optimiser knows about a variable."""
        calls = [
            call
            for call in libclang.find(cursor, "CALL_EXPR")
            if self._callee_name(call) in _OPTIMISER_BUILTINS
        ]
        arguments = (argument for call in calls for argument in operands(call)[1:])
        names = (name for argument in arguments for name in libclang.find(argument, "DECL_REF_EXPR"))
        return any(kind_of(name.referenced) != "ENUM_CONSTANT_DECL" for name in names)

    def _va_list_operation(self, cursor: Cursor, lists: list[Cursor]) -> SyntaxNode:
        """Keeps `va_start` and the like as written, provided that their `lists` involve no integer."""
        parts = (part for operand in lists for part in self.parse(operand).walk())
        if any(part.type.is_integer or not part.is_lvalue for part in parts):
            raise self._unknown(cursor)
        return replace(self._node(NodeKind.VERBATIM, cursor), operator="va_list")

    def _initialiser(self, cursor: Cursor) -> SyntaxNode:
        values = []
        for element in operands(cursor):
            is_designated = kind_of(element) == "UNEXPOSED_EXPR" and kind_of(element.type) == "VOID"
            values.append(operands(element)[-1] if is_designated else element)
        return self._node(NodeKind.INITIALISER, cursor, values)

    def _unexposed(self, cursor: Cursor) -> SyntaxNode:
        """Parses an expression that libclang has no kind for, by the shape of its children or by its text."""
        children = operands(cursor)
        if len(children) == 1 and extent(children[0]) == extent(cursor):
            return self._conversion(cursor, children[0])
        if len(children) == 4 and extent(children[0]) == extent(children[1]):
            return self._node(NodeKind.CONDITIONAL, cursor, [children[0], children[3]])
        text = self._text(cursor)
        if text.startswith(_ATOMIC_BUILTINS):
            return self.as_written(cursor, _ATOMICS)
        if text.startswith("__builtin_choose_expr"):
            return self._choose_expr(*children)
        if text.startswith("__builtin_va_arg"):
            return self._va_list_operation(cursor, children[-1:])
        if text.startswith("__builtin_types_compatible_p"):
            return self._node(NodeKind.CONSTANT, cursor)
        if text.startswith("__builtin_offsetof"):
            # The other operands are inside a `typeof`.
            indices = [child for child in children if self._follows_bracket(child)]
            if all(self.parse(index).kind is NodeKind.CONSTANT for index in indices):
                return self._node(NodeKind.CONSTANT, cursor)
        raise self._unknown(cursor)

    def _follows_bracket(self, cursor: Cursor) -> bool:
        text, end = self._source.text, extent(cursor)[0]
        while end > 0 and text[end - 1].isspace():
            end -= 1
        return text.endswith("[", 0, end)

    def _conversion(self, cursor: Cursor, operand: Cursor) -> SyntaxNode:
        """Parses an implicit conversion of `operand`."""
        if libclang.is_global_register(operand):
            return self.as_written(operand, _CPU_REGISTER)
        node = self.parse(operand)
        target = self.type_of(cursor)
        if target.category is Category.ARRAY and node.is_lvalue:
            node.type = POINTER
        if target.bits == node.type.bits:
            return node
        if node.kind is NodeKind.CONSTANT and target.is_integer:
            return SyntaxNode(NodeKind.CONSTANT, node.start, node.end, target, [node])
        return SyntaxNode(NodeKind.CAST, node.start, node.end, decayed(target), [node])


def decayed(declared: CType) -> CType:
    """Returns a pointer type for an array or a function, and any other type unchanged.

    libclang reports a parameter, and all that is computed from it, with its type as written.
    """
    return POINTER if declared.category in (Category.ARRAY, Category.FUNCTION) else declared
