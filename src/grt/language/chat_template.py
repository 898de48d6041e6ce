"""Turns messages into a prompt as transformers' `apply_chat_template` does, in a process of its own."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from datetime import datetime
from importlib.util import find_spec

import msgspec

from grt.errors import InputError
from grt.language.hub import MISSING_EXTRA
from grt.language.packed_tokeniser import one_line
from grt.language.render_messages import OUT_OF_TIME, READY, SIZE, Compile, Render, RendererReply, framed

MAX_CPU_SECONDS = 5
MAX_MEMORY = 512 << 20
MAX_CHARACTERS = 4 << 20

_MAX_WAIT_SECONDS = 60  # This stops a process that gets no CPU time, or uses none.
_MAX_REPLY_SIZE = 4 * MAX_CHARACTERS + 1024
_PIPE_SIZE = 1 << 16
# Python and the confinement read these variables. Others may hold tokens and passwords.
_INHERITED_PREFIXES = ("PYTHON", "LD_LIBRARY_PATH", "HOME", "GRT_HOME", "XDG_DATA_HOME")


class UnusableTemplate(InputError):
    """The model's chat template is at fault, and not the messages. `cause` may come from the template."""

    def __init__(self, cause: str, advice: str = "send a plain prompt in place of messages") -> None:
        self.cause = one_line(cause)
        super().__init__(f"the model's chat template is unusable ({self.cause}); {advice}")


def default_template(template: object) -> str | None:
    """Returns the template to use, given one, none, or several with names."""
    if isinstance(template, list):
        entries = [entry for entry in template if isinstance(entry, dict)]
        template = {str(entry.get("name")): entry.get("template") for entry in entries}
    if isinstance(template, dict):
        template = template.get("default")
        if template is None:
            raise UnusableTemplate('none of its named templates is called "default"')
    if not isinstance(template, str | None):
        raise UnusableTemplate("it is not text")
    return template or None


class ChatTemplate:
    """A template, and the renderer that it keeps for as long as it lives. Threads take turns with it."""

    def __init__(self, template: str, special_tokens: dict[str, str]) -> None:
        self._template, self._special_tokens = template, special_tokens
        self._code = b""
        self._renderer: _RendererProcess | None = None
        self._turn = threading.Lock()

    def render(self, messages: list[dict[str, str]]) -> str:
        """Returns the prompt for these messages, which ends where the assistant's answer begins."""
        with self._turn:
            self._code = self._code or self._ask(Compile(self._template))
            request = Render(self._code, self._special_tokens, messages, datetime.now().isoformat())
            return self._ask(request).decode(errors="replace")

    def _ask(self, request: Compile | Render) -> bytes:
        try:
            if not (self._renderer and self._renderer.becomes_ready()):
                self._end_renderer()
                self._renderer = _RendererProcess()
                if not self._renderer.becomes_ready():
                    raise self._renderer.failure()
            reply = self._renderer.ask(request)
        except BaseException:  # After an interruption too, a late reply must not go to the next call.
            self._end_renderer()
            raise
        if reply.outcome == "done":
            return reply.data
        reason = one_line(reply.data.decode(errors="replace"))
        if reply.outcome == "refused":
            raise InputError(f"the model's chat template refuses these messages ({reason}); change them")
        raise UnusableTemplate(reason)

    def _end_renderer(self) -> None:
        renderer, self._renderer = self._renderer, None
        if renderer:
            renderer.end()


class _RendererProcess:
    """A process of `grt.language.renderer`. It ends by itself when this one does, as its input closes."""

    def __init__(self) -> None:
        if not find_spec("jinja2"):
            raise InputError(MISSING_EXTRA)
        limits = MAX_CPU_SECONDS, MAX_MEMORY, MAX_CHARACTERS
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "grt.language.renderer", *map(str, limits)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={name: value for name, value in os.environ.items() if name.startswith(_INHERITED_PREFIXES)},
            start_new_session=True,  # so that it and its fork end together, and not at a terminal's Ctrl-C
        )
        self.end = weakref.finalize(self, _end_group, process, os.getpid())
        assert process.stdin and process.stdout and process.stderr
        self._requests, self._replies = process.stdin.fileno(), process.stdout.fileno()
        self._notices = process.stderr.fileno()
        os.set_blocking(self._requests, False)
        self._deadline = 0.0
        self._last_words = b""

    def becomes_ready(self) -> bool:
        """Waits until the fork that had the last request is gone. Returns whether a new one is to be had."""
        self._deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while not (notice := self._read(self._notices, _PIPE_SIZE)).endswith(READY):
            if not notice:
                return False
            self._last_words = notice
        return not _is_ready(self._replies, select.POLLIN, 0)  # That would be its end, or a reply too many.

    def ask(self, request: Compile | Render) -> RendererReply:
        try:
            unsent = memoryview(framed(request))
            while unsent:
                self._wait_for(self._requests, select.POLLOUT)
                unsent = unsent[os.write(self._requests, unsent) :]
            (size,) = SIZE.unpack(self._receive(SIZE.size))
            if size > _MAX_REPLY_SIZE:
                raise UnusableTemplate(f"its result is above {_MAX_REPLY_SIZE >> 20} MiB")
            return msgspec.msgpack.decode(self._receive(size), type=RendererReply)
        except (BrokenPipeError, EOFError, ValueError):
            raise self.failure() from None

    def failure(self) -> UnusableTemplate:
        """Ends a renderer that has failed, and returns the error that says how."""
        self.end()
        if (status := self._process.returncode) == OUT_OF_TIME:
            return UnusableTemplate(f"it was stopped at its limit of {MAX_CPU_SECONDS} seconds of CPU time")
        last_line = self._last_words.decode(errors="replace").strip().rpartition("\n")[2]
        return UnusableTemplate(f"its process ended with status {status}. {last_line}")

    def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (piece := self._read(self._replies, min(size - len(data), _PIPE_SIZE))):
                raise EOFError
            data += piece
        return data

    def _read(self, pipe: int, most: int) -> bytes:
        self._wait_for(pipe, select.POLLIN)
        return os.read(pipe, most)

    def _wait_for(self, pipe: int, event: int) -> None:
        if not _is_ready(pipe, event, max(self._deadline - time.monotonic(), 0)):
            raise UnusableTemplate(f"it did not finish in {_MAX_WAIT_SECONDS} seconds")


def _is_ready(pipe: int, event: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(pipe, event)
    return bool(poll.poll(1000 * seconds))


def _end_group(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of the owner that is exiting
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
