"""Writes the Python half of docs/reference.md, for `reference.py`.

Signatures are read from the source and not from the imported objects, because Python expands an alias such
as `StrPath` and spells a class with its internal module. Every class and alias of grt's that a signature or
a field mentions is then explained at the end of the page. A field's explanation is its trailing comment.
"""

import ast
import copy
import enum
import functools
import importlib
import inspect
import io
import sys
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

PACKAGES = {folder.name for folder in (Path(__file__).parents[1] / "src").iterdir()}
MODULES = ("grt", "grt.backend", "grt.cluster", "grt.hosted.releases", "grt.sealed", "grt.training")
BACKEND_NAMES = ("prepare", "run_model", "run_node", "supports_device")  # that module has no __all__
# Users pass these along, and their fields are internal.
OPAQUE_TYPES = {"AttachedTee", "Home", "Split", "Tee"}
# Users call the methods of these, although they never construct them.
TYPES_WITH_METHODS = {"ClusterJob", "IOBinding", "Replacement"}
# The methods of these are listed with those of the exported class that inherits them.
DOCUMENTED_BASES = {"ModelFile", "OnnxruntimeInterface"}
ALIASES = {
    "Array": "A numpy array.",
    "DataSource": "A file of training examples, or their arrays or .npy files by field name.",
    "ExampleReader": "A function that reads the encrypted example with a given number into a buffer.",
    "ModelSource": "An ONNX model: the path of its file, the file's bytes, or the parsed model.",
    "RecordingSources": "One recording or several, each as an object or as the path of its file.",
    "Recordings": "One device's recording, or several devices', perhaps by their ids.",
    "StrPath": "A path, as a string or an object such as `pathlib.Path`.",
}
INTRODUCTION = """\
## Python

Names that grt does not export are explained under [Other types](#other-types) and [Aliases](#aliases).
`ArrayLike` and `NDArray` come from `numpy.typing`, and the rest from onnx and the standard library.
[models.md](models.md#onnxs-test-runner) says more about `grt.backend`.
"""
OTHER_TYPES = """\
### Other types

The calls above return or take these types. Use their fields, but do not import them, since their modules are
internal.
"""
_LINE_LENGTH = 100


class SourceDefinition(NamedTuple):
    """A top-level class, function or assignment in grt's source."""

    module: str
    name: str
    node: ast.stmt


@functools.cache
def _source(module: str) -> str:
    return inspect.getsource(importlib.import_module(module))


@functools.cache
def _tree(module: str) -> ast.Module:
    return ast.parse(_source(module))


@functools.cache
def _comments(module: str) -> dict[int, str]:
    """Returns the text of a module's comments, by line number."""
    tokens = tokenize.generate_tokens(io.StringIO(_source(module)).readline)
    return {token.start[0]: token.string.lstrip("# ") for token in tokens if token.type == tokenize.COMMENT}


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in PACKAGES


def _find(module: str, dotted_name: str) -> SourceDefinition | None:
    """Follows a name in a module through imports to its definition. Returns None if that is not grt's."""
    name, _, rest = dotted_name.partition(".")
    for node in _tree(module).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == dotted_name:
            return SourceDefinition(module, name, node)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == dotted_name:
            return SourceDefinition(module, name, node)
    for node in ast.walk(_tree(module)):  # This includes the imports that only a type checker runs.
        if not isinstance(node, ast.ImportFrom) or node.module is None:
            continue
        for alias in node.names:
            if (alias.asname or alias.name) == name and _is_ours(node.module):
                submodule = f"{node.module}.{alias.name}"
                if rest and submodule in sys.modules:
                    return _find(submodule, rest)
                return _find(node.module, alias.name)
    return None


def _is_constraint(node: ast.expr) -> bool:
    return isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Annotated"


class AnnotationSimplifier(ast.NodeTransformer):
    """Rewrites an annotation as users should read it, and collects the definitions that it mentions.

    It removes quotes, the paths of grt's modules, and `Annotated` constraints. It expands private aliases,
    and those that only constrain another type.
    """

    def __init__(self, module: str, mentioned: list[SourceDefinition]) -> None:
        self._module = module
        self._mentioned = mentioned

    def visit_Constant(self, node: ast.Constant) -> Any:
        return self.visit(ast.parse(node.value, mode="eval").body) if isinstance(node.value, str) else node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if _is_constraint(node) and isinstance(node.slice, ast.Tuple):
            return self.visit(node.slice.elts[0])
        return node if ast.unparse(node.value) == "Literal" else self.generic_visit(node)

    def visit_Name(self, node: ast.Name | ast.Attribute) -> Any:
        found = _find(self._module, ast.unparse(node))
        if found is None:
            return node
        if isinstance(found.node, ast.Assign) and (found.name[0] == "_" or _is_constraint(found.node.value)):
            return AnnotationSimplifier(found.module, self._mentioned).visit(copy.deepcopy(found.node.value))
        if found not in self._mentioned:
            self._mentioned.append(found)
        return ast.Name(found.name)

    visit_Attribute = visit_Name


class ApiWriter:
    """Describes functions and classes in Markdown, and remembers which other types those mention."""

    def __init__(self) -> None:
        self.mentioned: list[SourceDefinition] = []

    def type_text(self, module: str, annotation: ast.expr) -> str:
        return ast.unparse(AnnotationSimplifier(module, self.mentioned).visit(copy.deepcopy(annotation)))

    def describe_function(self, title: str, function: Any) -> Iterator[str]:
        yield self._signature(title, function)
        yield from _docstring(function)

    def describe_class(self, cls: type, exported: bool) -> Iterator[str]:
        """Describes a class and its fields, and if it is exported, its constructor and methods."""
        if issubclass(cls, Exception):
            yield f"{inspect.getdoc(cls)} It derives from `{cls.__base__.__name__}`.\n"
            return
        has_constructor = _function_node(vars(cls).get("__init__")) is not None
        if exported and has_constructor:
            yield self._signature(cls.__name__, cls.__init__)
        yield from _docstring(cls)
        if cls.__name__ in OPAQUE_TYPES:
            yield "Its attributes are internal.\n"
            return
        if issubclass(cls, enum.Enum):
            yield f"It is an enumeration of {', '.join(f'`{member.name}`' for member in cls)}.\n"
            return
        fields = dict(self._fields(cls, with_defaults=exported))
        if fields:
            if has_constructor:
                yield "Attributes:\n"
            else:
                yield "Fields, which are also the constructor's parameters:\n" if exported else "Fields:\n"
            yield "\n".join(fields.values()) + "\n"
        if exported or cls.__module__ in MODULES or cls.__name__ in TYPES_WITH_METHODS:
            owners = (cls, *(base for base in cls.__mro__[1:] if base.__name__ in DOCUMENTED_BASES))
            for name in dict.fromkeys(name for owner in owners for name in vars(owner)):
                method = getattr(cls, name, None)
                if not name.startswith("_") and inspect.isroutine(method):
                    yield from self.describe_function(f"{cls.__name__}.{name}", method)

    def _signature(self, title: str, function: Any) -> str:
        """Returns a code block with a function's parameters, their types and defaults, and its result."""
        module, node = inspect.unwrap(function).__module__, _function_node(function)
        annotations = {arg.arg: arg.annotation for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
        parts = []
        for param in inspect.signature(function).parameters.values():
            if param.name == "self":
                continue
            if param.kind is param.KEYWORD_ONLY and "*" not in parts:
                parts.append("*")
            stars = {param.VAR_POSITIONAL: "*", param.VAR_KEYWORD: "**"}.get(param.kind, "")
            part = f"{stars}{param.name}: {self.type_text(module, annotations[param.name])}"
            parts.append(part + _default_text(param))
        result = "" if node.name == "__init__" else f" -> {self.type_text(module, node.returns)}"
        if "contextmanager" in " ".join(map(ast.unparse, node.decorator_list)):
            result = result.replace("Iterator", "ContextManager", 1)
        text = f"{title}({', '.join(parts)}){result}"
        if len(text) > _LINE_LENGTH:
            text = "\n".join([f"{title}(", *(f"    {part}," for part in parts), f"){result}"])
        return f"```text\n{text}\n```\n"

    def _fields(self, cls: type, with_defaults: bool) -> Iterator[tuple[str, str]]:
        """Yields the name and the list item of each public field, attribute and property, inherited too."""
        defaults = inspect.signature(cls).parameters if with_defaults else {}
        for base in reversed(cls.__mro__):
            if not _is_ours(base.__module__):
                continue
            module = base.__module__
            for name, annotation, node in _attribute_nodes(_find(module, base.__name__).node):
                if name.startswith("_"):
                    continue
                text = name if annotation is None else f"{name}: {self.type_text(module, annotation)}"
                if name in defaults and isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                    text += _default_text(defaults[name])
                if isinstance(node, ast.FunctionDef):
                    remark = " ".join((ast.get_docstring(node) or "").split())
                else:
                    remark = _comments(module).get(node.end_lineno, "")
                yield name, f"- `{text}`: {remark}" if remark else f"- `{text}`"


def _attribute_nodes(cls: ast.ClassDef) -> Iterator[tuple[str, ast.expr | None, ast.stmt]]:
    """Yields the name, annotation and statement of each field, property, and attribute set in `__init__`."""
    for node in cls.body:
        if isinstance(node, ast.AnnAssign):
            yield ast.unparse(node.target), node.annotation, node
        elif isinstance(node, ast.FunctionDef) and node.name == "__init__":
            yield from _attributes_set_by(node)
        elif isinstance(node, ast.FunctionDef) and any(
            ast.unparse(decorator).endswith("property") for decorator in node.decorator_list
        ):
            yield node.name, node.returns, node


def _attributes_set_by(init: ast.FunctionDef) -> Iterator[tuple[str, ast.expr | None, ast.stmt]]:
    """Yields the attributes that a constructor sets. One that is set to a parameter has that one's type."""
    parameters = {arg.arg: arg.annotation for arg in ast.walk(init.args) if isinstance(arg, ast.arg)}
    for node in ast.walk(init):
        if not isinstance(node, ast.Assign | ast.AnnAssign):
            continue
        if isinstance(node, ast.AnnAssign):
            annotation = node.annotation
        else:
            annotation = parameters.get(ast.unparse(node.value))
        for target in ast.walk(node):
            is_stored = isinstance(target, ast.Attribute) and isinstance(target.ctx, ast.Store)
            if is_stored and ast.unparse(target.value) == "self":
                yield target.attr, annotation, node


def _function_node(function: Any) -> ast.FunctionDef | None:
    """Returns a function's or method's definition, or None if it was generated, as a dataclass's are."""
    if not inspect.isroutine(function):
        return None
    node: Any = _tree(function.__module__)
    for name in function.__qualname__.split("."):
        node = next((child for child in node.body if getattr(child, "name", None) == name), None)
        if node is None:
            return None
    return node


def _default_text(param: inspect.Parameter) -> str:
    if param.default is param.empty:
        return ""
    if inspect.isroutine(param.default):
        return f" = {param.default.__module__.lstrip('_')}.{param.default.__name__}"
    return f" = {param.default!r}".replace("<factory>", "...")


def _docstring(member: Any) -> Iterator[str]:
    """Yields a function's or class's own docstring, if its source has one."""
    if inspect.isclass(member):
        node = _find(member.__module__, member.__name__).node
    else:
        node = _function_node(member)
    if text := ast.get_docstring(node):
        yield f"{text}\n"


def python_sections() -> Iterator[str]:
    """Yields the Markdown blocks for the public modules, and then for the types and aliases they mention."""
    writer = ApiWriter()
    exported = set()
    yield INTRODUCTION
    for module in map(importlib.import_module, MODULES):
        yield f"### `{module.__name__}`\n"
        for name in getattr(module, "__all__", BACKEND_NAMES):
            member = getattr(module, name)
            exported.add(member)
            yield f"#### `{module.__name__}.{name}`\n"
            if inspect.isclass(member):
                yield from writer.describe_class(member, exported=True)
            else:
                yield from writer.describe_function(name, member)

    types, aliases = {}, {}
    for module_name, name, node in writer.mentioned:  # The list grows as these mention further types.
        member = getattr(importlib.import_module(module_name), name)
        if isinstance(node, ast.Assign):
            meaning = f" {ALIASES[name]}" if name in ALIASES else ""
            aliases[name] = f"- `{name}` is `{writer.type_text(module_name, node.value)}`.{meaning}"
        elif member not in exported:
            types[name] = list(writer.describe_class(member, exported=False))
    yield OTHER_TYPES
    for name in sorted(types):
        yield f"#### `{name}`\n"
        yield from types[name]
    yield "### Aliases\n"
    yield from (aliases[name] for name in sorted(aliases))
    yield ""
