"""Runs one chat template in this process. It reads a JSON request, and writes the text or the error.

A template is untrusted code, and runs on a machine that holds a party's secret. Jinja's sandbox is the
first barrier. It bounds neither time nor memory, so the process has limits, and is confined like the TEE's.
"""

import json
import resource
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2.debug  # noqa: F401 (Jinja loads it at the first error, when its files may be unreadable)
from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from grt_trust.os.confinement import confine_tee


class _Generation(Extension):
    """The tag `{% generation %}`, which marks the assistant's text for training, and here prints its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_print"), [], [], body, lineno=line)

    def _print(self, caller: Macro) -> str:
        return caller()


class _PublicNamespace(Namespace):
    """A Jinja namespace that refuses private names.

    A name such as `__html__` would make Python or Jinja call whatever the template stored under it.
    """

    def __setitem__(self, name: str, value: object) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not have the private name {name!r}")
        super().__setitem__(name, value)


def _namespace(*pairs: Any, **values: object) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*pairs, **values).items():
        namespace[name] = value
    return namespace


class _Dict:
    """A replacement for `dict`, so that a template never holds a class."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **values: object) -> dict[Any, Any]:
        return dict(*pairs, **values)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys, unlike the models' training text."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _render(template: str, variables: dict[str, object], now: datetime, max_characters: int) -> str:
    """Returns the template's output, with the filters and functions that transformers provides."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        dict=_Dict(),
        namespace=_namespace,
        raise_exception=_raise_exception,
        strftime_now=lambda format: now.strftime(format),
    )
    pieces = []
    size = 0
    for piece in environment.from_string(template).generate(variables):
        pieces.append(piece)
        size += len(piece)
        if size > max_characters:
            raise TemplateError(f"it prints more than {max_characters:,} characters")
    return "".join(pieces)


def _lower_limit(kind: int, limit: int) -> None:
    """Sets a resource's soft and hard limits to `limit`, or to an inherited limit that is lower."""
    inherited = [value for value in resource.getrlimit(kind) if value != resource.RLIM_INFINITY]
    lowest = min([limit, *inherited])
    resource.setrlimit(kind, (lowest, lowest))


def main() -> None:
    """Serves one request from standard input."""
    request = json.load(sys.stdin.buffer)
    now = datetime.now()  # Confinement may hide the time zone's file.
    _lower_limit(resource.RLIMIT_CPU, request["cpu_seconds"])
    _lower_limit(resource.RLIMIT_DATA, request["memory"])
    confine_tee()
    try:
        text = _render(request["template"], request["variables"], now, request["max_characters"])
        text.encode()  # A template can produce a lone surrogate, which no tokeniser accepts.
        reply = {"text": text}
    except MemoryError:
        reply = {"error": f"it needs more than {request['memory'] >> 20} MiB of memory"}
    except Exception as error:  # A template can raise whatever Python's operators and methods do.
        reply = {"error": str(error)[:1000] or type(error).__name__}
    json.dump(reply, sys.stdout)


if __name__ == "__main__":
    main()
