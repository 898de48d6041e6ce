"""Compiles and runs chat templates for the process that started it, each time in a fork of its own.

A template is untrusted code, and runs on a machine that holds a party's secret. Jinja's sandbox is the
first barrier. It bounds neither time nor memory, so each fork has limits, and is confined like the TEE.
The process that forks reads no request, so nothing of one call is left in memory for the next. Forks are made
ahead of their requests.
"""

import gc
import json
import marshal
import os
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2.debug  # noqa: F401 (Jinja loads it at the first error, when its files may be unreadable)
import msgspec
from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from grt.language.render_messages import OUT_OF_TIME, READY, SIZE, Compile, Render, RendererReply, framed
from grt_trust.os.confinement import confine_fork, confine_worker

_REQUESTS = msgspec.msgpack.Decoder(Compile | Render)


class _Refusal(Exception):
    """A template's own verdict on the messages."""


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
    raise _Refusal(message)


def _environment() -> ImmutableSandboxedEnvironment:
    """Returns a sandbox with the filters and functions that transformers provides."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(dict=_Dict(), namespace=_namespace, raise_exception=_raise_exception)
    return environment


class _Renderer:
    def __init__(self, cpu_seconds: int, memory: int, max_characters: int) -> None:
        self._cpu_seconds, self._memory, self._max_characters = cpu_seconds, memory, max_characters
        self._environment = _environment()

    def serve_one(self) -> NoReturn:
        """Answers one request, in a fork."""
        status = 1
        try:
            os.close(sys.stderr.fileno())  # Only the parent may say that this process has ended.
            _lower_limit(resource.RLIMIT_CPU, self._cpu_seconds)
            _lower_limit(resource.RLIMIT_DATA, self._memory)
            confine_fork()
            (size,) = SIZE.unpack(sys.stdin.buffer.read(SIZE.size))
            sys.stdout.buffer.write(framed(self.answer(sys.stdin.buffer.read(size))))
            sys.stdout.buffer.flush()
            status = 0
        finally:
            os._exit(status)

    def answer(self, message: bytes) -> RendererReply:
        try:
            request = _REQUESTS.decode(message)
            if isinstance(request, Compile):
                return RendererReply("done", marshal.dumps(self._environment.compile(request.template)))
            # This refuses a lone surrogate, which a template can produce and no tokeniser accepts.
            return RendererReply("done", self._render(request).encode())
        except MemoryError:
            return RendererReply("failed", f"it needs more than {self._memory >> 20} MiB of memory".encode())
        except Exception as error:  # A template can raise whatever Python's operators and methods do.
            reason = (str(error)[:1000] or type(error).__name__).encode(errors="replace")
            return RendererReply("refused" if isinstance(error, _Refusal) else "failed", reason)

    def _render(self, request: Render) -> str:
        environment, now = self._environment, datetime.fromisoformat(request.now)
        functions = environment.make_globals({"strftime_now": lambda format: now.strftime(format)})
        template = environment.template_class.from_code(environment, marshal.loads(request.code), functions)
        chat = {"messages": request.messages, "tools": None, "documents": None, "add_generation_prompt": True}
        pieces = []
        size = 0
        for piece in template.generate({**request.special_tokens, **chat}):
            pieces.append(piece)
            size += len(piece)
            if size > self._max_characters:
                raise TemplateError(f"it prints more than {self._max_characters:,} characters")
        return "".join(pieces)


def _lower_limit(kind: int, limit: int) -> None:
    """Sets a resource's soft and hard limits to `limit`, or to an inherited limit that is lower."""
    inherited = [value for value in resource.getrlimit(kind) if value != resource.RLIM_INFINITY]
    lowest = min([limit, *inherited])
    resource.setrlimit(kind, (lowest, lowest))


def main() -> None:
    """Serves requests from standard input until it closes, or until a fork fails."""
    renderer = _Renderer(*map(int, sys.argv[1:]))
    # What Jinja prepares at its first use, it would otherwise prepare again in each fork.
    code = renderer.answer(msgspec.msgpack.encode(Compile("{{ messages[0].role }}"))).data
    renderer.answer(msgspec.msgpack.encode(Render(code, {}, [{"role": ""}], "2000-01-01")))
    confine_worker()
    gc.freeze()  # A collection in a fork would copy every page.
    status = 0
    while not status:
        os.write(sys.stderr.fileno(), READY)
        if not (fork := os.fork()):
            renderer.serve_one()
        status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
    os._exit(OUT_OF_TIME if status in (-signal.SIGKILL, -signal.SIGXCPU) else 1)


if __name__ == "__main__":
    main()
