"""A preprocessed unit, and the way back from a place in it to the driver's own files."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from pathlib import PurePosixPath

_LINE_MARKER = re.compile(r'^#(?:line)? *(\d+) "((?:[^"\\\n]|\\.)*)".*$', re.MULTILINE)


class RewriteError(Exception):
    """C that cannot be rewritten."""

    def __init__(self, file: str, line: int, cause: str) -> None:
        super().__init__(f"{file}:{line}: {cause}")
        self.file = file
        self.line = line


class PreprocessedUnit:
    """`text` has one character for each byte, since libclang counts bytes, and names no folder."""

    def __init__(self, name: str, text: str) -> None:
        self.name = PurePosixPath(name).name
        self.unit_name = f"{PurePosixPath(name).stem}.c"
        text = self.encode(text)
        # __FILE__ has become a string by now.
        paths = {marker[2] for marker in _LINE_MARKER.finditer(text)}
        for path in sorted(paths):
            text = text.replace(f'"{path}"', f'"{PurePosixPath(path).name}"')

        self._line_starts: list[int] = []
        self._places: list[tuple[str, int]] = []
        kept: list[str] = []
        file, number, offset = self.name, 1, 0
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
        return text.encode(errors="replace").decode("latin-1")

    @staticmethod
    def decode(text: str) -> str:
        return text.encode("latin-1").decode()

    def place(self, offset: int) -> tuple[str, int]:
        return self._places[bisect_right(self._line_starts, offset) - 1]

    def refusal(self, offset: int, cause: str) -> RewriteError:
        return RewriteError(*self.place(offset), cause)

    def spliced(self, start: int, end: int, replacements: Iterable[tuple[int, int, str]]) -> str:
        """The text from `start` to `end`, with ranges inside it, given in order, replaced."""
        parts = []
        for inner_start, inner_end, text in replacements:
            parts += [self.text[start:inner_start], text]
            start = inner_end
        return "".join(parts) + self.text[start:end]
