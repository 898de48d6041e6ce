"""Parses a preprocessed C file of a driver into the rewriter's syntax tree, one function at a time.

This module converts libclang's declarations and statements, and `parse_expressions` its expressions. C that
could not be rewritten faithfully raises `RewriteError`, with its file and line.
"""

import re
from collections.abc import Iterator

from drivershim.rewriter import libclang
from drivershim.rewriter.bit_fields import as_assigned
from drivershim.rewriter.kernel_api import KernelApi
from drivershim.rewriter.libclang import Cursor, extent, kind_of, operands
from drivershim.rewriter.parse_expressions import VARIABLE_ARRAYS, ExpressionParser, decayed
from drivershim.rewriter.source import PreprocessedUnit
from drivershim.rewriter.syntax_tree import Category, Function, NodeKind, SyntaxNode, Variable
from drivershim.symbols.sources import runtime_sources

_TOKEN = re.compile(r"""\"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[\w$\x80-\xff]+|[(){};]""")
_CLEANUP = re.compile(r"__attribute__\s*\(\([^;{]*\b(__)?cleanup(__)?\s*\(")
_PACKING = re.compile(r"^\s*#\s*pragma\s+pack\b", re.MULTILINE)
_INFERRED_TYPE = re.compile(r"\b(?:(?:__)?typeof(?:__)?|__auto_type)\b\s*")
_NUMBERED_NAME = re.compile(r"grt_\w*\d")
_ACCESSOR_POINTER = "a pointer to a register accessor cannot be followed: call it from a small function"
_JUMPS = {"BREAK_STMT": NodeKind.BREAK, "CONTINUE_STMT": NodeKind.CONTINUE, "NULL_STMT": NodeKind.EMPTY}


def parse(source: PreprocessedUnit, api: KernelApi) -> list[Function]:
    """Returns the unit's functions that must be rewritten, in the order of the source.

    Inline functions that nothing uses are left out, so headers may hold any C.
    """
    _refuse_reserved_names(source)
    definitions: dict[str, Cursor] = {}
    wanted: list[str] = []
    for cursor in libclang.translate(source).get_children():
        kind = kind_of(cursor)
        if kind != "FUNCTION_DECL" or not cursor.is_definition():
            _refuse_disputed_types(source, api, cursor)
        if kind == "VAR_DECL":
            _refuse_accessors_in_data(source, api, cursor)
            wanted += _tokens(source, cursor)
        elif kind == "FUNCTION_DECL" and cursor.is_definition():
            if api.replaces(cursor.spelling):
                _refuse_accesses_in_kernel_call(source, api, cursor)
                continue
            name = cursor.spelling.encode().decode("latin-1")
            definitions[name] = cursor
            if not (libclang.is_inline(cursor) and _is_static(cursor)):
                wanted.append(name)

    functions: dict[str, Function] = {}
    while wanted:
        name = wanted.pop()
        if name in definitions and name not in functions:
            functions[name] = _FunctionParser(source, api).parse(name, definitions[name])
            _refuse_disputed_types(source, api, definitions[name])
            wanted += _tokens(source, definitions[name])
    return [functions[name] for name in definitions if name in functions]


def _refuse_reserved_names(source: PreprocessedUnit) -> None:
    """Refuses a driver that uses one of the `grt_` names of rewritten code."""
    if "grt_" not in source.text.lower():
        return
    reserved = {
        "grt_tagged",
        "grt_functions_here",
        *re.findall(r"\b(?i:grt)_\w+", "".join(runtime_sources().values())),
    }
    for token in _TOKEN.finditer(source.text):
        if token[0] in reserved or _NUMBERED_NAME.fullmatch(token[0]):
            raise source.refusal(token.start(), f"rewritten code needs the name {token[0]}: rename it")


def _is_static(function: Cursor) -> bool:
    return bool(function.linkage.name == "INTERNAL")


def _tokens(source: PreprocessedUnit, cursor: Cursor) -> list[str]:
    return _TOKEN.findall(source.text, *extent(cursor))


def _refuse_accesses_in_kernel_call(source: PreprocessedUnit, api: KernelApi, function: Cursor) -> None:
    """Refuses register accesses in a function that the kernel API describes.

    Its body is not rewritten, so they would bypass the shim.
    """
    name = function.spelling
    if not api.accesses_registers(name) and any(map(api.accesses_registers, _tokens(source, function))):
        cause = f"{name} has the name of a kernel call, but accesses registers: rename it"
        raise source.refusal(extent(function)[0], cause)


def _refuse_accessors_in_data(source: PreprocessedUnit, api: KernelApi, declaration: Cursor) -> None:
    value = libclang.initialiser(declaration)
    for part in value.walk_preorder() if value else ():
        if kind_of(part) == "DECL_REF_EXPR" and api.accesses_registers(part.spelling):
            raise source.refusal(extent(part)[0], _ACCESSOR_POINTER)


def _refuse_disputed_types(source: PreprocessedUnit, api: KernelApi, declaration: Cursor) -> None:
    """Refuses a `typeof` or `__auto_type` of an expression to which gcc and clang give different types.

    Variables and casts get their types from libclang, which may not be the compiler that builds the result.
    """
    operand_starts = {keyword.end() for keyword in _INFERRED_TYPE.finditer(source.text, *extent(declaration))}
    if not operand_starts:
        return
    for part in libclang.walk(declaration):
        operand = None
        if kind_of(part) == "PAREN_EXPR" and extent(part)[0] in operand_starts:
            operand = part
        elif kind_of(part) == "VAR_DECL" and kind_of(part.type) == "AUTO":
            operand = libclang.initialiser(part)
        if (
            operand
            and libclang.mentions_bit_field(operand)
            and _FunctionParser(source, api).is_disputed(operand)
        ):
            cause = (
                "compilers differ on the type of this expression of a bit-field: cast it, or name the type"
            )
            raise source.refusal(extent(operand)[0], cause)


class _FunctionParser:
    def __init__(self, source: PreprocessedUnit, api: KernelApi) -> None:
        self._source = source
        self._api = api
        self._expressions = ExpressionParser(source, self._statement)
        self._refusal = self._expressions.refusal

    def parse(self, name: str, cursor: Cursor) -> Function:
        if _PACKING.search(self._source.text, *extent(cursor)):
            raise self._refusal(cursor, "#pragma pack cannot be kept inside a function: move it outside")
        self._expressions.refuse_disputed_lengths(cursor)
        parameters = [self._declare(parameter) for parameter in cursor.get_arguments()]
        for parameter in parameters:
            parameter.type = decayed(parameter.type)
        body = self._statement(operands(cursor)[-1])
        self._refuse_lost_accesses(body)
        variables = list(self._expressions.variables.values())
        return Function(self._source, name, _is_static(cursor), parameters, variables, body)

    def is_disputed(self, expression: Cursor) -> bool:
        """Returns whether compilers may differ on the expression's type; see `bit_fields`."""
        node = self._expressions.parse(expression)
        return bool(node.type.typeof_operand or node.bit_field)

    def _refuse_lost_accesses(self, body: SyntaxNode) -> None:
        """Refuses accesses that a recording would miss: those of other widths or through a pointer."""
        callees = {node.children[0] for node in body.walk() if node.kind is NodeKind.CALL}
        for node in body.walk():
            if node.type.category is not Category.FUNCTION:
                continue
            if node.name in self._api.other_widths:
                cause = f"{node.name} is not a plain 32-bit access, and only those are recorded: use one"
                raise self._source.refusal(node.start, cause)
            if self._api.accesses_registers(node.name) and node not in callees:
                raise self._source.refusal(node.start, _ACCESSOR_POINTER)

    def _declare(self, cursor: Cursor) -> Variable:
        variables = self._expressions.variables
        name = cursor.spelling.encode().decode("latin-1")
        variable = Variable(name, self._expressions.type_of(cursor), len(variables))
        variables[cursor.location.offset] = variable
        return variable

    def _statement(self, cursor: Cursor) -> SyntaxNode:
        return self._expressions.nested(self._convert, cursor)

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
                return SyntaxNode(
                    NodeKind.IF if kind == "IF_STMT" else NodeKind.SWITCH, *span, children=children
                )
            case "CASE_STMT" | "DEFAULT_STMT":
                case_label = self._source.text[span[0] : extent(parts[-1])[0]]
                return SyntaxNode(
                    NodeKind.CASE, *span, children=[self._statement(parts[-1])], name=case_label
                )
            case "LABEL_STMT":
                label = _tokens(self._source, cursor)[0]
                return SyntaxNode(NodeKind.LABEL, *span, children=[self._statement(parts[-1])], name=label)
            case "GOTO_STMT":
                return SyntaxNode(NodeKind.GOTO, *span, name=_tokens(self._source, cursor)[1])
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
                if parts:
                    raise self._refusal(cursor, "assembly with operands cannot be rewritten: write it in C")
                return SyntaxNode(NodeKind.ASSEMBLY, *span)
            case "UNEXPOSED_STMT" if len(parts) == 1:  # with an attribute, such as fallthrough
                return self._statement(parts[0])
            case "INDIRECT_GOTO_STMT":
                raise self._refusal(cursor, "a computed goto cannot be rewritten: use a switch")
        raise self._refusal(cursor, "this statement cannot be rewritten: write it in standard C")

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
        for token in _TOKEN.finditer(self._source.text, *extent(loop)):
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
                _refuse_accessors_in_data(self._source, self._api, cursor)
                continue
            variable = self._declare(cursor)
            node = SyntaxNode(NodeKind.DEFINITION, *extent(cursor), variable=variable)
            if (value := libclang.initialiser(cursor)) is not None:
                node.children.append(self._expressions.parse(value))
            if not node.children or node.children[0].kind is not NodeKind.CONSTANT:
                variable.keeps_first_value = False
            yield node
