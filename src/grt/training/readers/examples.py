"""Defines what every reader is given, and what it returns."""

import dataclasses
import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from grt.errors import InputError
from grt.files import StrPath
from grt.tensors.arrays import Array
from grt_trust.jobs.manifest import NamedTensor

if TYPE_CHECKING:
    from grt.language.tokeniser import Tokeniser

MISSING_EXTRA = "Parquet files and images need grt's extra `data`; install grt[data]"


@dataclasses.dataclass(frozen=True)
class DataFile:
    """A table, a file of texts or a folder of images, with the options of `grt seal data` for reading it.

    Names of columns and classes are given as a list, or as one string with commas between them.

    Args:
        path: A .csv, .tsv, .parquet, .jsonl or .txt file, or a folder with a folder of images for each class.
        label: The column of the label, or the columns of the targets.
        features: The columns of the model's input, in its order. By default they are all the others.
        text: The column to tokenise, or for an encoder a pair of columns.
        classes: The names of all the model's classes, in its order.
        tokeniser: A model's folder or its name on the hub, if the step comes with no tokeniser.
        decimal: The decimal mark, "." or ",", for a table whose own numbers leave it open.
    """

    path: StrPath
    _: dataclasses.KW_ONLY
    label: str | Sequence[str] = ()
    features: str | Sequence[str] = ()
    text: str | Sequence[str] = ()
    classes: str | Sequence[str] = ()
    tokeniser: "StrPath | Tokeniser | None" = None
    decimal: str | None = None


def name_list(given: str | Sequence[str]) -> list[str]:
    """Returns the names in one of `DataFile`'s options."""
    names = given.split(",") if isinstance(given, str) and given else given
    return [str(name).strip() for name in names]


class ExampleKind(NamedTuple):
    """What a training step asks of its examples."""

    fields: Sequence[NamedTensor]  # with the labels or the targets last
    classes: int  # 0 if the examples have targets
    loss: str = ""
    tokeniser: bytes = b""  # packed

    @property
    def is_binary(self) -> bool:
        return self.loss == "binary-cross-entropy"


class ValueType(NamedTuple):
    """The type in which a source gives a field. Its values are divided by `divisor` to give the model's."""

    dtype: np.dtype[Any]
    divisor: int = 1


class Examples(NamedTuple):
    """An opened source. A record is a row, an image or a text, and only a text can make several examples."""

    records: int
    types: Sequence[ValueType]  # of each field
    blocks: Callable[[int], Iterator[Sequence[Array]]]  # yields so many examples at a time, by field
    pieces: Array | None = None  # how many examples each record makes, unless each makes one
    notes: Sequence[str] = ()  # what was chosen or left out, for the user to check
    tally: Mapping[str, int] = {}  # how many records were "cut", and how many "left_out"
    columns: Sequence[str] = ()  # those that became numbers by their order alone
    tokeniser: str | None = None  # its digest


def changed_error(title: str) -> InputError:
    """Returns the error for a source that differs between two passes over it."""
    return InputError(f"{title} changed while it was being read; try again")


def require_seekable(file: io.BufferedIOBase, path: str) -> None:
    """Refuses a pipe, since every source is read more than once."""
    if not file.seekable():
        raise InputError(f"{path!r} is a pipe, which cannot be read twice; save it as a file")


def in_blocks(
    title: str,
    examples: Iterable[Sequence[Array]],
    total: int,
    fields: Sequence[NamedTensor],
    types: Sequence[ValueType],
    count: int,
) -> Iterator[list[Array]]:
    """Gathers single examples into blocks of `count`, and checks that there are still `total` of them."""
    stream = iter(examples)
    for start in range(0, total, count):
        size, filled = min(count, total - start), 0
        block = [
            np.empty((size, math.prod(field.shape)), kind.dtype)
            for field, kind in zip(fields, types, strict=True)
        ]
        for example in itertools.islice(stream, size):
            for array, values in zip(block, example, strict=True):
                array[filled] = values.reshape(-1)
            filled += 1
        if filled < size or (start + size == total and next(stream, None) is not None):
            raise changed_error(title)
        yield block


def whole_number_type(low: int, high: int) -> ValueType:
    """Returns the narrowest type that holds the whole numbers from `low` to `high`."""
    return ValueType(np.min_scalar_type(high if low >= 0 else min(low, -high - 1)))
