"""Holds the preprocessed text of one of a driver's C files, and maps offsets in it back to files and lines.

The rewriter parses and edits this text. Its errors and reports name the driver's own source.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable
from pathlib import PurePosixPath

_LINE_MARKER = re.compile(r'^#(?:line)? *(\d+) "((?:[^"\\\n]|\\.)*)".*$', re.MULTILINE)


class RewriteError(Exception):
    """An error for C that cannot be rewritten, with its file and line."""

    def __init__(self, file: str, line: int, cause: str) -> None:
        super().__init__(f"{file}:{line}: {cause}")
        self.file = file
        self.line = line


class PreprocessedUnit:
    """One preprocessed C file, without its line markers.

    `text` has one character for each byte, since libclang counts bytes. It names no folder, so the result
    does not depend on where the driver lies.
    """

    def __init__(self, name: str, text: str) -> None:
        self.name = PurePosixPath(name).name
        self.unit_name = f"{PurePosixPath(name).stem}.c"
        text = self.encode(text)
        # Drop the folders from paths, also where __FILE__ has put one into a string.
        paths = {marker[2] for marker in _LINE_MARKER.finditer(text)}
        for path in sorted(paths):
            text = text.replace(f'"{path}"', f'"{PurePosixPath(path).name}"')

        self._line_starts: list[int] = []
        self._places: list[tuple[str, int]] = []
        kept: list[str] = []
        file, number = self.name, 1
        offset = 0
        for line in text.split("\n"):
            if marker := _LINE_MARKER.match(line):
                file, number = self.decode(marker[2]), int(marker[1])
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
