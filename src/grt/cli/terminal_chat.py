"""Holds a conversation between the terminal and a local proxy, for `grt chat`."""

import contextlib
import sys
from collections.abc import Iterator, Mapping

from grt.cli.output import emit
from grt.errors import InputError
from grt.hosted.local.completions import ContextFull, stream_chat

_NEW, _EXIT, _HELP = "/new", "/exit", "/help"
_COMMANDS = f"{_NEW} starts again, Ctrl-C stops an answer, and {_EXIT} or Ctrl-D ends."
_FULL = 0.75  # of the context; the rest is left for the next turn


class TerminalChat:
    """From a pipe, each line is a turn, and an error or Ctrl-C ends the chat."""

    def __init__(
        self, url: str, key: str, settings: Mapping[str, object], system: str | None, context: int
    ) -> None:
        self._url, self._key, self._settings, self._context = url, key, settings, context
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[tuple[str, str]] = []  # each question, with its answer
        self._tokens = 0  # in the last turn's prompt and answer
        self._is_terminal = sys.stdin.isatty()

    def run(self) -> None:
        for line in self._typed_lines():
            try:
                if line == _NEW:
                    self._turns = []
                elif line == _HELP:
                    _say(_COMMANDS)
                else:
                    self._take_turn(line)
            except InputError as error:
                if not self._is_terminal:
                    raise
                _say(f"grt: {error}")

    def _typed_lines(self) -> Iterator[str]:
        if self._is_terminal:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (It gives `input` its editing keys.)
            _say(f"The host sees only ciphertext. {_COMMANDS}")
        sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
        while True:
            try:
                line = input("\n> " if self._is_terminal else "").strip().removeprefix("\ufeff")
            except EOFError:
                return
            except KeyboardInterrupt:
                if not self._is_terminal:
                    raise
                continue
            if line == _EXIT:
                return
            if line:
                yield line

    def _take_turn(self, question: str) -> None:
        try:
            question.encode()
        except UnicodeError:
            raise InputError(f"the line {question!a:.60} is not UTF-8; type or save it in that") from None
        # Dropping several turns at once lets the next ones use the cache again.
        kept = _newer_half(self._turns) if self._tokens > _FULL * self._context else self._turns
        while True:
            try:
                answer = self._print_answer(kept, question)
                break
            except ContextFull:
                if not kept:
                    raise
                kept = _newer_half(kept)
        if dropped := len(self._turns) - len(kept):
            _say(f"(the context was filling up, so the oldest turns were dropped: {dropped})")
        self._turns = [*kept, (question, answer)]

    def _print_answer(self, turns: list[tuple[str, str]], question: str) -> str:
        """Prints the answer as it comes, and returns it."""
        texts = [*(text for turn in turns for text in turn), question]
        said = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        request = {**self._settings, "messages": [*self._opening, *said]}
        text, reason, self._tokens = "", None, 0
        try:
            with contextlib.closing(stream_chat(self._url, request, self._key)) as pieces:
                for piece in pieces:
                    text, reason = text + piece.text, piece.finish_reason or reason
                    self._tokens = piece.usage["total_tokens"] if piece.usage else 0
                    emit(piece.text, end="")
        except KeyboardInterrupt:
            if not self._is_terminal:
                raise
        emit("")
        if reason == "length":
            _say("(the answer was cut short, at --max-new-tokens or the end of the context)")
        return text


def _newer_half(turns: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return turns[(len(turns) + 1) // 2 :]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
