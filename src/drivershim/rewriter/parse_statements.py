"""Converts one of libclang's functions into the rewriter's syntax tree, for `drivershim.rewriter.parse`.

This module converts declarations and statements, and `parse_expressions` the expressions. It goes on after a
statement that could not be rewritten faithfully, so that all of them are reported together.
"""

import re
from collections.abc import Iterator

from drivershim.rewriter import libclang
from drivershim.rewriter.bit_fields import as_assigned
from drivershim.rewriter.kernel_api import MACRO_PREFIX, KernelApi
from drivershim.rewriter.libclang import Cursor, extent, kind_of, operands
from drivershim.rewriter.parse_expressions import VARIABLE_ARRAYS, ExpressionParser, decayed
from drivershim.rewriter.source import TOKEN, PreprocessedUnit, RewriteError, raise_together
from drivershim.rewriter.syntax_tree import Category, Function, NodeKind, SyntaxNode, Variable

_CLEANUP = re.compile(r"__attribute__\s*\(\([^;{]*\b(__)?cleanup(__)?\s*\(")
_PACKING = re.compile(r"^\s*#\s*pragma\s+pack\b", re.MULTILINE)
_TEMPLATE = re.compile(r'\(\s*((?:"(?:[^"\\]|\\.)*"\s*)+)')
_HINTS = re.compile(r"(?:\s|;|nop|rep|pause|yield|isb|d[ms]b +\w+|[lms]fence)*")
_ACCESSOR_POINTER = "a pointer to a register accessor cannot be followed: call it from a small function"
_JUMPS = {"BREAK_STMT": NodeKind.BREAK, "CONTINUE_STMT": NodeKind.CONTINUE, "NULL_STMT": NodeKind.EMPTY}
_EFFECTS = (NodeKind.ASSIGN, NodeKind.PREFIX, NodeKind.POSTFIX, NodeKind.AS_WRITTEN, NodeKind.STATEMENTS)


def is_static(function: Cursor) -> bool:
    return bool(function.linkage.name == "INTERNAL")


def refuse_accessors_in_data(source: PreprocessedUnit, api: KernelApi, declaration: Cursor) -> None:
    value = libclang.initialiser(declaration)
    for part in value.walk_preorder() if value else ():
        if kind_of(part) == "DECL_REF_EXPR" and api.accesses_registers(part.spelling):
            raise source.refusal(extent(part)[0], _ACCESSOR_POINTER)


def _has_effects(expression: SyntaxNode) -> bool:
    return any(
        node.kind in _EFFECTS or (node.kind is NodeKind.CALL and not node.callee.startswith("__builtin_"))
        for node in expression.walk()
    )


class FunctionParser:
    """A parser of one function."""

    def __init__(self, source: PreprocessedUnit, api: KernelApi) -> None:
        self._source = source
        self._api = api
        self._expressions = ExpressionParser(source, api, self._statement)
        self._obstacles: list[RewriteError] = []
        self._refusal = self._expressions.refusal

    def parse(self, name: str, cursor: Cursor) -> Function:
        """Returns the function at `cursor`, or raises `RewriteError` with all its obstacles."""
        if _PACKING.search(self._source.text, *extent(cursor)):
            raise self._refusal(cursor, "#pragma pack cannot be kept inside a function: move it outside")
        self._expressions.refuse_disputed_lengths(cursor)
        parameters = [self._declare(parameter) for parameter in cursor.get_arguments()]
        for parameter in parameters:
            parameter.type = decayed(parameter.type)
        body = self._statement(operands(cursor)[-1])
        raise_together([*self._obstacles, *self._lost_accesses(body)])
        variables = list(self._expressions.variables.values())
        inlining = [
            span for each, span in libclang.attributes(self._source, cursor) if each == "always_inline"
        ]
        return Function(self._source, name, is_static(cursor), parameters, variables, body, inlining)

    def is_disputed(self, expression: Cursor) -> bool:
        """Returns whether compilers may differ on the expression's type; see `bit_fields`."""
        node = self._expressions.parse(expression)
        return bool(node.type.typeof_operand or node.bit_field)

    def _lost_accesses(self, body: SyntaxNode) -> Iterator[RewriteError]:
        """Yields an error for each access that a recording would miss, such as one through a pointer."""
        callees = {node.children[0] for node in body.walk() if node.kind is NodeKind.CALL}
        for node in body.walk():
            if node.type.category is not Category.FUNCTION:
                continue
            name = node.name.removeprefix(MACRO_PREFIX)
            if name in self._api.unsupported:
                cause = f"{name} is not a plain access to a register, and only those are recorded: use one"
                yield self._source.refusal(node.start, cause)
            elif self._api.accesses_registers(name) and node not in callees:
                yield self._source.refusal(node.start, _ACCESSOR_POINTER)

    def _declare(self, cursor: Cursor) -> Variable:
        variables = self._expressions.variables
        name = PreprocessedUnit.encode(cursor.spelling)
        variable = Variable(name, self._expressions.type_of(cursor), len(variables))
        variable.is_function_pointer = libclang.is_function_pointer(cursor.type)
        variable.is_register = cursor.storage_class.name == "REGISTER"
        variables[cursor.location.offset] = variable
        return variable

    def _statement(self, cursor: Cursor) -> SyntaxNode:
        try:
            return self._expressions.nested(self._convert, cursor)
        except RewriteError as obstacle:
            self._obstacles.append(obstacle)
            return SyntaxNode(NodeKind.EMPTY, *extent(cursor))

    def _convert(self, cursor: Cursor) -> SyntaxNode:
        kind = kind_of(cursor)
        span = extent(cursor)
        if kind in _JUMPS:
            return SyntaxNode(_JUMPS[kind], *span)
        if kind == "DECL_STMT":
            return SyntaxNode(NodeKind.DECLARATION, *span, children=list(self._definitions(cursor)))
        if kind != "UNKNOWN" and cursor.kind.is_expression():
            return self._expressions.parse(cursor)
        parts = operands(cursor)
        match kind:
            case "COMPOUND_STMT":
                return SyntaxNode(NodeKind.BLOCK, *span, children=[self._statement(part) for part in parts])
            case "IF_STMT" | "SWITCH_STMT":
                children = [self._expressions.parse(parts[0]), *map(self._block, parts[1:])]
                if kind == "IF_STMT" and self._is_build_assertion(parts[0], children):
                    return SyntaxNode(NodeKind.EMPTY, *span)
                return SyntaxNode(
                    NodeKind.IF if kind == "IF_STMT" else NodeKind.SWITCH, *span, children=children
                )
            case "CASE_STMT" | "DEFAULT_STMT":
                case_label = self._source.text[span[0] : extent(parts[-1])[0]]
                return SyntaxNode(
                    NodeKind.CASE, *span, children=[self._statement(parts[-1])], name=case_label
                )
            case "LABEL_STMT":
                label = self._source.tokens(*span)[0]
                return SyntaxNode(NodeKind.LABEL, *span, children=[self._statement(parts[-1])], name=label)
            case "GOTO_STMT":
                return SyntaxNode(NodeKind.GOTO, *span, name=self._source.tokens(*span)[1])
            case "RETURN_STMT":
                results = [as_assigned(self._expressions.parse(part)) for part in parts]
                return SyntaxNode(NodeKind.RETURN, *span, children=results)
            case "WHILE_STMT":
                return self._loop(NodeKind.WHILE, cursor, [None, parts[0], None], parts[1])
            case "FOR_STMT":
                return self._loop(NodeKind.WHILE, cursor, self._clauses(cursor, parts[:-1]), parts[-1])
            case "DO_STMT":
                if self._source.text[slice(*extent(parts[1]))] == "0":
                    return SyntaxNode(NodeKind.ONCE, *span, children=[self._block(parts[0])])
                return self._loop(NodeKind.DO, cursor, [None, parts[1], None], parts[0])
            case "ASM_STMT":
                if not parts and self._is_hint(cursor):
                    return SyntaxNode(NodeKind.ASSEMBLY, *span)
                what = "assembly with operands" if parts else "assembly"
                return self._expressions.as_written(cursor, f"{what} cannot be rewritten: write it in C")
            case "UNEXPOSED_STMT" if len(parts) == 1:  # with an attribute, such as fallthrough
                return self._statement(parts[0])
            case "INDIRECT_GOTO_STMT":
                raise self._refusal(cursor, "a computed goto cannot be rewritten: use a switch")
        raise self._refusal(cursor, "this statement cannot be rewritten: write it in standard C")

    def _is_hint(self, assembly: Cursor) -> bool:
        """Returns whether the assembly is empty, or only a barrier or a hint that the CPU is spinning."""
        if "goto" in self._source.tokens(*extent(assembly)):
            return False
        template = _TEMPLATE.search(self._source.text, *extent(assembly))
        return bool(template and _HINTS.fullmatch(re.sub(r'\\[nt]|"', " ", template[1])))

    def _is_build_assertion(self, test: Cursor, children: list[SyntaxNode]) -> bool:
        """Returns whether an `if` only fails the build, as in BUILD_BUG_ON, and so can be left out.

        The compiler proves the test false in the original. It could not in rewritten code.
        """
        condition, *blocks = children
        statements = [statement.kind for block in blocks for statement in block.children]
        if len(blocks) > 1 or statements != [NodeKind.UNREACHABLE] or _has_effects(condition):
            return False
        asks_optimiser = "__builtin_constant_p" in self._source.text[slice(*extent(test))]
        return asks_optimiser or not libclang.evaluate(test)

    def _block(self, cursor: Cursor) -> SyntaxNode:
        node = self._statement(cursor)
        if node.kind is NodeKind.BLOCK:
            return node
        return SyntaxNode(NodeKind.BLOCK, node.start, node.end, children=[node])

    def _loop(self, kind: NodeKind, cursor: Cursor, clauses: list[Cursor | None], body: Cursor) -> SyntaxNode:
        start, end = extent(cursor)
        children = [
            SyntaxNode(NodeKind.EMPTY, start, start) if clause is None else self._statement(clause)
            for clause in clauses
        ]
        return SyntaxNode(kind, start, end, children=[*children, self._block(body)])

    def _clauses(self, loop: Cursor, present: list[Cursor]) -> list[Cursor | None]:
        """Returns the three clauses of a `for` loop, with None for an absent one.

        libclang leaves absent clauses out, so only the semicolons show which are there.
        """
        semicolons = []
        depth = 0
        for token in TOKEN.finditer(self._source.text, *extent(loop)):
            if token[0] in ("(", "{"):
                depth += 1
            elif token[0] in (")", "}"):
                depth -= 1
            elif token[0] == ";" and depth == 1:
                semicolons.append(token.start())
            if len(semicolons) == 2:
                break
        clauses: list[Cursor | None] = [None] * 3
        for clause in present:
            semicolons_before = sum(semicolon < extent(clause)[0] for semicolon in semicolons)
            clauses[semicolons_before] = clause
        return clauses

    def _definitions(self, statement: Cursor) -> Iterator[SyntaxNode]:
        """Yields a node for each automatic variable that a declaration defines."""
        if _CLEANUP.search(self._source.text, *extent(statement)):
            raise self._refusal(statement, "the cleanup attribute cannot be rewritten: call the function")
        for cursor in statement.get_children():
            if kind_of(cursor) in ("VAR_DECL", "TYPEDEF_DECL") and libclang.is_variably_sized(cursor.type):
                raise self._refusal(cursor, VARIABLE_ARRAYS)
            if kind_of(cursor) != "VAR_DECL":
                continue
            if cursor.storage_class.name in ("STATIC", "EXTERN"):
                refuse_accessors_in_data(self._source, self._api, cursor)
                continue
            variable = self._declare(cursor)
            node = SyntaxNode(NodeKind.DEFINITION, *extent(cursor), variable=variable)
            if (value := libclang.initialiser(cursor)) is not None:
                node.children.append(self._expressions.parse(value))
            if not node.children or node.children[0].kind is not NodeKind.CONSTANT:
                variable.keeps_first_value = False
            yield node
