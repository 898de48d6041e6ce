"""Holds the preprocessed text of one of a driver's C files, and maps offsets in it back to files and lines.

The rewriter parses and edits this text. Its errors and reports name the driver's own source.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

_LINE_MARKER = re.compile(r'^#(?:line)? *(\d+) "((?:[^"\\\n]|\\.)*)".*$', re.MULTILINE)
_BETWEEN_QUOTES = re.compile(r'"([^"\n]*)(?=")')
TOKEN = re.compile(r"""\"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[\w$\x80-\xff]+|[(){};]""")
_COMMAND_LINE = re.compile(r"<(built-in|command.line)>")


class RewriteError(Exception):
    """An error for C that cannot be rewritten, with its file and line."""

    def __init__(self, file: str, line: int, cause: str) -> None:
        super().__init__(f"{file}:{line}: {cause}")
        self.file = file
        self.line = line
        self.cause = cause
        self.obstacles = [str(self)]  # this error's message, and then those of others found with it


def raise_together(errors: Sequence[RewriteError]) -> None:
    """Raises the first error, if there is one, with the others among its `obstacles`."""
    if errors:
        errors[0].obstacles = list(dict.fromkeys(each for error in errors for each in error.obstacles))
        raise errors[0]


class UnitBuild(NamedTuple):
    """What the rewriter must know of a unit's build, beyond its preprocessed text."""

    target: tuple[str, ...] = ()  # libclang's options for the machine and C's types; this machine's if none
    forces_includes: bool = False  # the rewritten file will be compiled with the same `-include` flags
    tick_rates: Mapping[str, int] = {}  # how many times a second each tick counter, such as jiffies, advances


def end_of_command_line(text: str) -> int:
    """Returns the offset in a preprocessor's output at which all that its flags have put there ends."""
    markers = (marker for marker in _LINE_MARKER.finditer(text) if _COMMAND_LINE.fullmatch(marker[2]))
    return max((marker.end() + 1 for marker in markers), default=0)


def predefinitions(text: str) -> str:
    """Returns the compiler's own `#define` lines, and those of its flags, from its output under `-dD`."""
    _, *parts = _LINE_MARKER.split(text[: end_of_command_line(text)])
    files, contents = parts[1::3], parts[2::3]
    return "".join(
        lines for file, lines in zip(files, contents, strict=True) if _COMMAND_LINE.fullmatch(file)
    )


class PreprocessedUnit:
    """One preprocessed C file, without its line markers.

    `text` has one character for each byte, since libclang counts bytes. It names no folder, so the result
    does not depend on where the driver lies.
    """

    def __init__(self, name: str, text: str, build: UnitBuild | None = None) -> None:
        self.build = build or UnitBuild()
        self.name = PurePosixPath(name).name
        self.unit_name = f"{PurePosixPath(name).stem}.c"
        text = self.encode(text)
        # Drop the folders from paths, also where __FILE__ has put one into a string.
        paths = {marker[2] for marker in _LINE_MARKER.finditer(text)}
        text = _BETWEEN_QUOTES.sub(
            lambda path: f'"{PurePosixPath(path[1]).name}' if path[1] in paths else path[0], text
        )

        self.own_start = 0  # the text before this offset is what the build will include again by itself
        self._line_starts: list[int] = []
        self._places: list[tuple[str, int]] = []
        kept: list[str] = []
        file, number = self.name, 1
        offset = 0
        for line in text.split("\n"):
            if marker := _LINE_MARKER.match(line):
                file, number = self.decode(marker[2]), int(marker[1])
                if self.build.forces_includes and _COMMAND_LINE.fullmatch(file):
                    self.own_start = offset
                continue
            self._line_starts.append(offset)
            self._places.append((file, number))
            kept.append(line)
            number += 1
            offset += len(line) + 1
        self.text = "\n".join(kept)

    @staticmethod
    def encode(text: str) -> str:
        """Returns ordinary text in the form of `text`, with one character for each byte of its UTF-8."""
        return text.encode(errors="replace").decode("latin-1")

    @staticmethod
    def decode(text: str) -> str:
        """Returns a piece of `text` as ordinary text. This undoes `encode`."""
        return text.encode("latin-1").decode()

    def place(self, offset: int) -> tuple[str, int]:
        """Returns the file and line from which the text at `offset` came."""
        return self._places[bisect_right(self._line_starts, offset) - 1]

    def tokens(self, start: int, end: int) -> list[str]:
        """Returns the words, literals, brackets and semicolons from `start` to `end`."""
        return TOKEN.findall(self.text, start, end)

    def refusal(self, offset: int, cause: str) -> RewriteError:
        """Returns the error to raise for the C at `offset`."""
        return RewriteError(*self.place(offset), cause)

    def spliced(self, start: int, end: int, replacements: Iterable[tuple[int, int, str]]) -> str:
        """Returns the text from `start` to `end`, with ranges inside it replaced. Give those in order."""
        parts = []
        for inner_start, inner_end, text in replacements:
            parts += [self.text[start:inner_start], text]
            start = inner_end
        return "".join(parts) + self.text[start:end]
