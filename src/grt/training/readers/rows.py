"""Defines a table as its named rows, and reads those of JSON Lines and Parquet files."""

import contextlib
import functools
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from grt.errors import InputError
from grt.files import reading
from grt.tensors.arrays import listing
from grt.training.readers.examples import MISSING_EXTRA, require_seekable
from grt_trust.os.text import encoding_of, printable

MAX_LINE = 16 << 20  # in characters

_SURROGATE = re.compile("[\ud800-\udfff]")
_PARQUET_ROWS = 256
_PARQUET_BUFFER = 1 << 16  # for each column; without one, the library reads a whole row group

Row = dict[str, Any]  # a row's cells, by their columns' folded names


@functools.lru_cache(maxsize=1 << 12)
def folded(name: str) -> str:
    """Returns a name without what people and their programs vary: case, spacing and Unicode's form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class Table(NamedTuple):
    """A file of rows."""

    path: str
    unit: str  # what the numbers of `rows` count: "row" or "line"
    columns: Sequence[str]  # folded
    rows: Callable[[Sequence[str]], Iterator[tuple[int, Row]]]  # yields at least these columns of each row
    delimiter: str = ""
    notes: Sequence[str] = ()
    # If `rows` trims its cells, this yields them with the white space that they were saved with.
    untrimmed: Callable[[Sequence[str]], Iterator[tuple[int, Row]]] | None = None

    def place(self, number: int) -> str:
        return f"{self.unit} {number} of {self.path!r}"

    @contextlib.contextmanager
    def at(self, number: int) -> Iterator[None]:
        """Puts the row's place before any error about it."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.place(number)}: {error}") from None

    def find(self, names: Sequence[str], option: str) -> list[str]:
        """Returns the columns with these names, which the user gave to an option."""
        for name in names:
            if folded(name) not in self.columns:
                raise InputError(
                    f"{self.path!r} has no column {name!r}, only {listing(self.columns)}; correct {option}"
                )
        return [folded(name) for name in names]


def require_distinct(path: str, columns: Sequence[str]) -> None:
    """Refuses two columns of one name."""
    seen = set()
    for name in columns:
        if name in seen:
            raise InputError(f"{path!r} has two columns named {name!r}; rename one")
        seen.add(name)


def shown(cell: object) -> str:
    """Returns a cell for a one-line message."""
    text = repr(cell)
    return text if len(text) <= 60 else f"{text[:56]} ..."


@contextlib.contextmanager
def _seekable(path: str) -> Iterator[io.BufferedIOBase]:
    with reading(path, "data") as file:
        require_seekable(file, path)
        yield file


def text_lines(path: str) -> Iterator[str]:
    """Yields a text file's lines, decoded as `decode_text` does. Check each with `is_text`."""
    with _seekable(path) as file:
        encoding = encoding_of(file.read(2))
        file.seek(0)
        # Errors are let through as surrogates, since the decoder runs ahead and could not name the line.
        errors = "surrogatepass" if encoding == "utf-16" else "surrogateescape"
        text = io.TextIOWrapper(file, encoding, errors)  # type: ignore[type-var]
        for number in itertools.count(1):
            try:
                line = text.readline(MAX_LINE + 1)
            except UnicodeError:
                raise InputError(f"{path!r} ends in the middle of a character; save it again") from None
            if len(line) > MAX_LINE:
                raise InputError(f"line {number} of {path!r} is above {MAX_LINE:,} characters; split it")
            if not line:
                return
            yield line


def is_text(line: str) -> bool:
    """Returns whether a line of `text_lines` was in the encoding in which it was read."""
    return "\0" not in line and (line.isascii() or not _SURROGATE.search(line))


def valid_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yields a text file's lines with their numbers, and refuses one that is not text."""
    for number, line in enumerate(text_lines(path), 1):
        if not is_text(line):
            raise InputError(f"line {number} of {path!r} is not UTF-8 text; save the file as UTF-8")
        yield number, line.removeprefix("\ufeff")  # Joined files have several such marks.


def json_lines_table(path: str) -> Table:
    """Returns a file with a JSON object on each line. Its columns are the keys of the first."""
    decoder = msgspec.json.Decoder(dict[str, Any])

    def rows(_: Sequence[str] = ()) -> Iterator[tuple[int, Row]]:
        for number, line in valid_lines(path):
            if not (line := line.strip()):
                continue
            try:
                record = decoder.decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                raise InputError(
                    f"line {number} of {path!r} is not a JSON object ({printable(str(error))}); "
                    "write each example as one object on a line of its own"
                ) from None
            row = {folded(key): value for key, value in record.items()}
            if len(row) < len(record):
                raise InputError(f"line {number} of {path!r} has keys that differ only in case; rename one")
            yield number, row

    for _, first in rows():
        return Table(path, "line", list(first), rows)
    raise InputError(f"{path!r} is empty; give a file with at least one example")


def parquet_table(path: str) -> Table:
    """Returns a Parquet file, of which only the columns that are asked for are read."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise InputError(MISSING_EXTRA) from None

    @contextlib.contextmanager
    def opened() -> Iterator[Any]:
        with _seekable(path) as file:
            try:
                yield parquet.ParquetFile(
                    file, buffer_size=_PARQUET_BUFFER, pre_buffer=False, page_checksum_verification=True
                )
            except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
                raise InputError(
                    f"{path!r} is not a Parquet file, or is damaged ({printable(str(error))[:200].strip()}); "
                    "save it again"
                ) from None

    with opened() as file:
        # pandas saves its index as a column.
        stored = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    columns = [folded(name) for name in stored]
    require_distinct(path, columns)
    spelling = dict(zip(columns, stored, strict=True))

    def rows(wanted: Sequence[str]) -> Iterator[tuple[int, Row]]:
        names = [name for name in dict.fromkeys(wanted) if name in spelling]
        numbers = itertools.count(1)
        with opened() as file:
            read = [spelling[name] for name in names]
            for batch in file.iter_batches(_PARQUET_ROWS, columns=read, use_threads=False):
                for cells in zip(*(batch.column(name).to_pylist() for name in read), strict=True):
                    yield next(numbers), dict(zip(names, cells, strict=True))

    return Table(path, "row", columns, rows)
