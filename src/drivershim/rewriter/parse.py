"""Parses a preprocessed C file of a driver into the rewriter's syntax tree, one function at a time.

This module finds the functions that can run, and `parse_statements` converts each. One that cannot be
rewritten is kept as it is written, unless it calls a register accessor. Then it raises `RewriteError`, with
the file and line.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from drivershim.rewriter import libclang
from drivershim.rewriter.kernel_api import MACRO_PREFIX, KernelApi
from drivershim.rewriter.libclang import Cursor, extent, kind_of, operands
from drivershim.rewriter.parse_statements import FunctionParser, is_static, refuse_accessors_in_data
from drivershim.rewriter.source import TOKEN, PreprocessedUnit, RewriteError, raise_together
from drivershim.rewriter.syntax_tree import Function, Unit, UnrewrittenFunction
from drivershim.rewriter.unrewritten import calls_accessor, inlining_obstacles
from drivershim.symbols.sources import runtime_sources

_INFERRED_TYPE = re.compile(r"\b(?:(?:__)?typeof(?:__)?|__auto_type)\b\s*")
_OUR_PREFIX = re.compile(r"\b(?:grt|GRT)_")
_NUMBERED_NAME = re.compile(r"grt_\w*\d")


def parse(source: PreprocessedUnit, api: KernelApi) -> Unit:
    """Returns the unit's functions, or raises `RewriteError` with all its obstacles.

    Inline functions that nothing uses are left out, so headers may hold any C.
    """
    _refuse_reserved_names(source)
    return _UnitParser(source, api).parse()


class _UnitParser:
    def __init__(self, source: PreprocessedUnit, api: KernelApi) -> None:
        self._source = source
        self._api = api
        self._definitions: dict[str, Cursor] = {}
        self._words: dict[str, list[str]] = {}  # the tokens of each function that can run
        self._inline_errors: dict[str, list[RewriteError]] = {}
        self._obstacles: list[RewriteError] = []

    def parse(self) -> Unit:
        root, errors = libclang.translate(self._source)
        cursors = list(root.get_children())
        self._sort_errors(cursors, errors)
        wanted = [name for cursor in cursors for name in self._declare(cursor)]
        functions: dict[str, Function] = {}
        kept: dict[str, RewriteError] = {}
        while wanted:
            name = wanted.pop()
            if name not in self._definitions or name in self._words:
                continue
            self._words[name] = self._source.tokens(*extent(self._definitions[name]))
            wanted += self._words[name]
            try:
                functions[name] = self._function(name)
            except RewriteError as obstacle:
                kept[name] = obstacle
        in_order = [name for name in self._definitions if name in self._words]
        accessing = {name for name in in_order if calls_accessor(self._api, self._words[name])}
        raise_together(
            self._obstacles + [kept[name] for name in in_order if name in kept and name in accessing]
        )
        inline = {name for name in in_order if libclang.is_inline(self._definitions[name])}
        candidates = [
            functions[name] for name in in_order if name in inline - accessing and name in functions
        ]
        kept |= inlining_obstacles(candidates, kept.keys() & inline)
        return Unit(
            [functions[name] for name in in_order if name not in kept],
            [self._unrewritten(name, kept[name], name in inline) for name in in_order if name in kept],
        )

    def _sort_errors(self, cursors: list[Cursor], errors: dict[int, str]) -> None:
        """Raises libclang's errors, except those in inline functions, which may be in a dialect of gcc's."""
        functions = (cursor for cursor in cursors if errors and kind_of(cursor) == "FUNCTION_DECL")
        for function in filter(libclang.is_inline, functions):
            inside = [offset for offset in errors if offset in range(*extent(function))]
            if inside and function.is_definition():
                found = [self._source.refusal(offset, errors.pop(offset)) for offset in inside]
                self._inline_errors[_name_of(function)] = found
        raise_together([self._source.refusal(offset, cause) for offset, cause in errors.items()])

    def _declare(self, cursor: Cursor) -> list[str]:
        """Checks and records a declaration outside any function, and returns the names that it makes live."""
        source, api = self._source, self._api
        kind = kind_of(cursor)
        if kind == "FUNCTION_DECL" and cursor.is_definition():
            name = _name_of(cursor)
            if api.replaces(cursor.spelling.removeprefix(MACRO_PREFIX)):
                with self._collecting():
                    _refuse_accesses_in_kernel_call(source, api, cursor)
                return []
            self._definitions[name] = cursor
            return [] if libclang.is_inline(cursor) and is_static(cursor) else [name]
        with self._collecting():
            _refuse_disputed_types(source, api, cursor)
            if kind == "VAR_DECL":
                refuse_accessors_in_data(source, api, cursor)
        return source.tokens(*extent(cursor)) if kind == "VAR_DECL" else []

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        try:
            yield
        except RewriteError as obstacle:
            self._obstacles.append(obstacle)

    def _function(self, name: str) -> Function:
        source, cursor = self._source, self._definitions[name]
        start = extent(cursor)[0]
        raise_together(self._inline_errors.get(name, []))
        if start < source.own_start:
            cause = "a function from a header that -include forces cannot be rewritten: use #include"
            raise source.refusal(start, cause)
        # The compiler would merge calls whose arguments differ only in the symbols that they stand for.
        if any(attribute in ("const", "pure") for attribute, _ in libclang.attributes(source, cursor)):
            raise source.refusal(start, "a const or pure function cannot be rewritten: remove the attribute")
        function = FunctionParser(source, self._api).parse(name, cursor)
        _refuse_disputed_types(source, self._api, cursor)
        return function

    def _unrewritten(self, name: str, obstacle: RewriteError, is_inline: bool) -> UnrewrittenFunction:
        cursor = self._definitions[name]
        body = extent(operands(cursor)[-1])
        is_described = is_inline and (name in self._api.pure or name in self._api.touches_no_integers)
        needs_guard = not is_described and body[0] >= self._source.own_start
        return UnrewrittenFunction(name, is_static(cursor), body, obstacle, needs_guard)


def _name_of(function: Cursor) -> str:
    return PreprocessedUnit.encode(function.spelling)


def _refuse_reserved_names(source: PreprocessedUnit) -> None:
    """Refuses a driver that uses one of the `grt_` names of rewritten code."""
    if not _OUR_PREFIX.search(source.text):
        return
    reserved = {
        "grt_tagged",
        "grt_functions_here",
        *re.findall(r"\b(?i:grt)_\w+", "".join(runtime_sources().values())),
    }
    first_uses: dict[str, int] = {}
    for token in TOKEN.finditer(source.text):
        if token[0] in reserved or _NUMBERED_NAME.fullmatch(token[0]):
            first_uses.setdefault(token[0], token.start())
    raise_together(
        [
            source.refusal(offset, f"rewritten code needs the name {name}: rename it")
            for name, offset in first_uses.items()
        ]
    )


def _refuse_accesses_in_kernel_call(source: PreprocessedUnit, api: KernelApi, function: Cursor) -> None:
    """Refuses register accesses in a function that the kernel API describes.

    Its body is not rewritten, so they would bypass the shim.
    """
    name = function.spelling.removeprefix(MACRO_PREFIX)
    if not api.accesses_registers(name) and calls_accessor(api, source.tokens(*extent(function))):
        cause = f"{name} has the name of a kernel call, but accesses registers: rename it"
        raise source.refusal(extent(function)[0], cause)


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
            and FunctionParser(source, api).is_disputed(operand)
        ):
            cause = (
                "compilers differ on the type of this expression of a bit-field: cast it, or name the type"
            )
            raise source.refusal(extent(operand)[0], cause)
