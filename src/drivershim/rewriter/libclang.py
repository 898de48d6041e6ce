"""Wraps libclang for the rewriter's parser, and adds the calls that its Python binding leaves out.

A *cursor* is libclang's name for a node of its syntax tree.
"""

import ctypes
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from clang import cindex

from drivershim.rewriter.source import PreprocessedUnit, RewriteError
from drivershim.rewriter.syntax_tree import Category, CType

Cursor = Any
ClangType = Any

_OPTIONS = ["-x", "c", "-std=gnu11", "-nostdinc", "-ffreestanding", "-undef", "-w", "-ferror-limit=0"]
# The C library's headers, as gcc expands them, use these. The rewriter leaves every float alone.
_GCC_FLOATS = {"_Float32": "float", "_Float64": "double", "_Float32x": "double"}
_GCC_FLOATS |= dict.fromkeys(("_Float64x", "_Float128"), "long double")
_GCC_ATTRIBUTE = "-D__malloc__(...)=__malloc__"
# The operators, in the order of libclang's numbers for them.
_BINARY = "? .* ->* * / % + - << >> <=> < > <= >= == != & ^ | && || = *= /= %= += -= <<= >>= &= ^= |= ,"
_UNARY = "? x++ x-- ++x --x & * + - ~ ! __real__ __imag__ __extension__"
_INTEGER_RESULT = 1
_WORD = re.compile(r"\w+")
_UNSIGNED = ("CHAR_U", "UCHAR", "USHORT", "UINT", "ULONG", "ULONGLONG")
_SIGNED = ("CHAR_S", "SCHAR", "SHORT", "INT", "LONG", "LONGLONG")
_CATEGORIES = {
    "POINTER": Category.POINTER,
    "CONSTANTARRAY": Category.ARRAY,
    "INCOMPLETEARRAY": Category.ARRAY,
    "VARIABLEARRAY": Category.ARRAY,
    "FUNCTIONPROTO": Category.FUNCTION,
    "FUNCTIONNOPROTO": Category.FUNCTION,
    "VOID": Category.VOID,
}
_SIGNATURES: dict[str, tuple[Any, Any]] = {
    "clang_getCursorBinaryOperatorKind": (cindex.Cursor, ctypes.c_int),
    "clang_getCursorUnaryOperatorKind": (cindex.Cursor, ctypes.c_int),
    "clang_Cursor_getVarDeclInitializer": (cindex.Cursor, cindex.Cursor),
    "clang_Cursor_isFunctionInlined": (cindex.Cursor, ctypes.c_uint),
    "clang_Cursor_Evaluate": (cindex.Cursor, ctypes.c_void_p),
    "clang_EvalResult_getKind": (ctypes.c_void_p, ctypes.c_int),
    "clang_EvalResult_getAsLongLong": (ctypes.c_void_p, ctypes.c_longlong),
    "clang_EvalResult_dispose": (ctypes.c_void_p, None),
}


@cache
def _function(name: str) -> Any:
    function = cindex.conf.lib[name]
    argument, result = _SIGNATURES[name]
    function.argtypes = [argument]
    function.restype = result
    return function


def translate(source: PreprocessedUnit) -> tuple[Cursor, dict[int, str]]:
    """Parses a unit, and returns its root cursor and the errors in its C, by their offsets.

    libclang gives a tree even for broken C.
    """
    contents = [("unit.c", PreprocessedUnit.decode(source.text))]
    declared = re.findall(r"\btypedef [\w ]+ (_Float\w+);", source.text)
    floats = [f"-D{name}={meaning}" for name, meaning in _GCC_FLOATS.items() if name not in declared]
    options = [*_OPTIONS, _GCC_ATTRIBUTE, *floats, *source.build.target]
    try:
        unit = cindex.Index.create().parse("unit.c", options, contents)
    except cindex.TranslationUnitLoadError:
        cause = f"libclang cannot parse C for `{' '.join(source.build.target)}`: build for another target"
        raise RewriteError(source.name, 1, cause) from None
    # Further errors on a line mostly follow from its first.
    errors: dict[tuple[str, int], tuple[int, str]] = {}
    for diagnostic in unit.diagnostics:
        if diagnostic.severity >= cindex.Diagnostic.Error:
            offset = diagnostic.location.offset
            errors.setdefault(source.place(offset), (offset, diagnostic.spelling))
    return unit.cursor, dict(errors.values())


def kind_of(item: Cursor | ClangType) -> str:
    """Returns the name of a cursor's or a type's kind, such as "CALL_EXPR"."""
    try:
        return str(item.kind.name)
    except ValueError:  # newer than the binding
        return "UNKNOWN"


def extent(cursor: Cursor) -> tuple[int, int]:
    """Returns the offsets at which the cursor's text starts and ends."""
    if not hasattr(cursor, "offsets"):  # the parser asks often, and each answer takes several calls into C
        span = cursor.extent
        cursor.offsets = span.start.offset, span.end.offset
    offsets: tuple[int, int] = cursor.offsets
    return offsets


def operands(cursor: Cursor) -> list[Cursor]:
    """Returns the children that are expressions or statements."""
    return [
        child
        for child in cursor.get_children()
        if kind_of(child) != "UNKNOWN" and (child.kind.is_expression() or child.kind.is_statement())
    ]


def walk(cursor: Cursor) -> Iterator[Cursor]:
    """Yields the cursor and all beneath it. It does not recurse, so no nesting is too deep."""
    pending = [cursor]
    while pending:
        part = pending.pop()
        yield part
        pending += part.get_children()


def find(cursor: Cursor, kind: str) -> Iterator[Cursor]:
    return (part for part in walk(cursor) if kind_of(part) == kind)


def mentions_bit_field(cursor: Cursor) -> bool:
    return any(member.referenced.is_bitfield() for member in find(cursor, "MEMBER_REF_EXPR"))


def is_anonymous_member(cursor: Cursor) -> bool:
    """Returns whether the cursor is an implicit step into a structure or union that has no name."""
    return kind_of(cursor) == "MEMBER_REF_EXPR" and (not cursor.spelling or "(" in cursor.spelling)


def is_global_register(cursor: Cursor) -> bool:
    """Returns whether the cursor names a global register variable, such as arm64's stack pointer."""
    if kind_of(cursor) != "DECL_REF_EXPR":
        return False
    declaration = cursor.referenced
    return (
        kind_of(declaration) == "VAR_DECL"
        and declaration.storage_class.name == "REGISTER"
        and kind_of(declaration.semantic_parent) == "TRANSLATION_UNIT"
    )


def binary_operator(cursor: Cursor) -> str:
    return _BINARY.split()[int(_function("clang_getCursorBinaryOperatorKind")(cursor))]


def unary_operator(cursor: Cursor) -> str:
    return _UNARY.split()[int(_function("clang_getCursorUnaryOperatorKind")(cursor))]


def initialiser(declaration: Cursor) -> Cursor | None:
    found = _function("clang_Cursor_getVarDeclInitializer")(declaration)
    return cindex.Cursor.from_cursor_result(found, None, [declaration])


def is_inline(function: Cursor) -> bool:
    return bool(_function("clang_Cursor_isFunctionInlined")(function))


def attributes(source: PreprocessedUnit, declaration: Cursor) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yields the name of each attribute of a declaration, without its underscores, and its offsets."""
    for child in declaration.get_children():
        is_attribute = kind_of(child) == "UNKNOWN" or child.kind.is_attribute()
        if is_attribute and (word := _WORD.match(source.text, *extent(child))):
            yield word[0].strip("_"), word.span()


def evaluate(cursor: Cursor) -> int | None:
    """Returns the value of an integer constant expression, or None if the cursor is not one."""
    result = _function("clang_Cursor_Evaluate")(cursor)
    if not result:
        return None
    is_integer = _function("clang_EvalResult_getKind")(result) == _INTEGER_RESULT
    value = int(_function("clang_EvalResult_getAsLongLong")(result)) if is_integer else None
    _function("clang_EvalResult_dispose")(result)
    return value


def is_variably_sized(declared: ClangType) -> bool:
    """Returns whether the type is, holds or points to an array of variable length."""
    canonical = declared.get_canonical()
    kind = kind_of(canonical)
    if kind == "POINTER":
        return is_variably_sized(canonical.get_pointee())
    if kind in ("CONSTANTARRAY", "INCOMPLETEARRAY"):
        return is_variably_sized(canonical.element_type)
    return kind == "VARIABLEARRAY"


def is_function_pointer(declared: ClangType) -> bool:
    """Returns whether a variable of this type points to a function. A parameter may be written as one."""
    canonical = declared.get_canonical()
    pointee = canonical.get_pointee() if kind_of(canonical) == "POINTER" else canonical
    return _CATEGORIES.get(kind_of(pointee.get_canonical())) is Category.FUNCTION


def classify(declared: ClangType) -> CType:
    """Returns the rewriter's own description of a libclang type."""
    canonical = declared.get_canonical()
    volatile = canonical.is_volatile_qualified()
    if kind_of(canonical) == "ENUM":
        canonical = canonical.get_declaration().enum_type.get_canonical()
    kind = kind_of(canonical)
    if kind == "BOOL":
        return CType(Category.INTEGER, 1, 1, volatile)
    if kind in _UNSIGNED or kind in _SIGNED:
        size = canonical.get_size()
        return CType(Category.INTEGER, size, size * (8 if kind in _UNSIGNED else -8), volatile)
    category = _CATEGORIES.get(kind, Category.OTHER)
    is_loadable = category in (Category.POINTER, Category.OTHER) and kind not in ("UNEXPOSED", "INVALID")
    return CType(category, canonical.get_size() if is_loadable else 0, 0, volatile)
