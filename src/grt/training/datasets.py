"""Opens and checks one party's training data. Sealed and plain training both read it through `Dataset`."""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from client_tee.protocol.example_layout import is_narrower, widened
from grt.errors import InputError, as_user_errors
from grt.files import StrPath
from grt.tensors.arrays import Array, canonical, is_float, listing, little_endian
from grt.training.hold_out import Share, is_held_out, parse_share
from grt.training.readers.array_streams import cifar_columns, npz_columns
from grt.training.readers.arrays import array_examples, named_columns
from grt.training.readers.class_names import ClassNames
from grt.training.readers.examples import DataFile, ExampleKind, Examples, ValueType, name_list
from grt.training.readers.images import image_examples
from grt.training.readers.labels import USUAL_LABELS, label_fault
from grt.training.readers.plain_texts import has_header, plain_text_table
from grt.training.readers.rows import Table, folded, json_lines_table, parquet_table
from grt.training.readers.spreadsheets import spreadsheet_table
from grt.training.readers.tables import table_examples
from grt.training.readers.texts import (
    USUAL_TEXTS,
    is_for_language_model,
    language_examples,
    require_loss_on_last_axis,
    require_shifted_labels,
    takes_plain_text,
)
from grt_trust.jobs.manifest import NamedTensor
from grt_trust.jobs.naming import Naming, require_same_naming
from grt_trust.jobs.training_manifest import Storage

# A file or a folder, alone or with options; or arrays by name, of which each may be an .npy file's path.
DataSource = StrPath | DataFile | Mapping[str, ArrayLike | StrPath]

MAX_EXAMPLES = (1 << 32) - 1

_BLOCK_ELEMENTS = 1 << 20


class _OpenedSource(NamedTuple):
    title: str
    examples: Examples
    first_record: int  # in the whole set

    @property
    def size(self) -> int:
        pieces = self.examples.pieces
        return self.examples.records if pieces is None else int(pieces.sum())

    @property
    def naming(self) -> Naming:
        columns = self.examples.columns
        return Naming(None, _digest(columns), _digest(sorted(columns)), self.examples.tokeniser)


class Dataset:
    """The examples of some sources, as one set. It counts them at once, and checks values as it reads."""

    def __init__(self, sources: Sequence[DataSource], kind: ExampleKind, hold_out: Share = 0) -> None:
        if not sources:
            raise InputError("there is no data; name at least one file")
        self.kind, self._share = kind, parse_share(hold_out)
        names = ClassNames(kind)
        for source in sources:
            names.declare(name_list(source.classes) if isinstance(source, DataFile) else ())
        self._parts: list[_OpenedSource] = []
        records = 0
        for source in sources:
            title, examples = _open(source, kind, names)
            if not examples.records:
                raise InputError(f"{title} holds no examples; give data with at least one")
            self._parts.append(_OpenedSource(title, examples, records))
            records += examples.records
        names.settle()
        self.class_names = names.names  # in the model's order, unless the labels are numbers
        with as_user_errors():
            require_same_naming((part.title, part.naming) for part in self._parts)
        naming = next((part.naming for part in self._parts if part.naming != Naming()), Naming())
        self.naming = msgspec.structs.replace(naming, classes=_digest(names.names))
        self.count = sum(part.size for part in self._parts)
        if self.count > MAX_EXAMPLES:
            raise InputError(
                f"a data set holds up to {MAX_EXAMPLES:,} examples, not {self.count:,}; use fewer"
            )
        masks = (mask for part in self._parts for mask in self._masks(part, _BLOCK_ELEMENTS >> 6))
        self.held_out = sum(int(mask.sum()) for mask in masks) if self._share else 0
        if self._share and self.held_out in (0, self.count):
            raise InputError(
                f"a share of {float(self._share):g} holds out {'all' if self.held_out else 'none'} of these "
                f"{records:,} rows, images or texts; give more of them, or another share"
            )

    def notes(self) -> list[str]:
        """Returns what was chosen or left out, for the user to check."""
        notes = [f"{part.title}: {note}" for part in self._parts for note in part.examples.notes]
        if self.class_names:
            notes.append(f"the classes, numbered from 0, are {listing(self.class_names)}")
        return notes

    def tally(self, name: str) -> int:
        """Returns how many records were "cut", or "left_out"."""
        return sum(part.examples.tally.get(name, 0) for part in self._parts)

    def narrow_storage(self) -> tuple[Storage, ...]:
        """Returns how to store each field that all the sources give in a narrower type than the model's.

        The choice is public, so it depends on the sources' types and never on their values.
        """
        stored = []
        for index, field in enumerate(self.kind.fields):
            types = [part.examples.types[index] for part in self._parts]
            dtype = np.result_type(*{each.dtype for each in types}).name
            divisor, *others = {each.divisor for each in types}
            if is_narrower(dtype, field.dtype) and not others and (divisor == 1 or field.dtype == "float32"):
                stored.append(Storage(field.name, dtype, divisor))
        return tuple(stored)

    def blocks(self, stored: Sequence[Storage] = ()) -> Iterator[tuple[list[Array], Array]]:
        """Yields a few megabytes of examples: an array for each field, and a mask of those held out.

        A field has the model's type, unless `stored` gives it another.
        """
        fields, by_field = self.kind.fields, {storage.field: storage for storage in stored}
        count = max(1, _BLOCK_ELEMENTS // max(1, sum(math.prod(field.shape) for field in fields)))
        count = min(count, _BLOCK_ELEMENTS >> 6)  # Each example has its own Python objects too.
        for part in self._parts:
            may_be_unshifted = not part.examples.tokeniser
            for arrays, mask in zip(part.examples.blocks(count), self._masks(part, count), strict=True):
                block = [
                    _converted(part.title, array, given, field, by_field.get(field.name))
                    for array, given, field in zip(arrays, part.examples.types, fields, strict=True)
                ]
                if fault := label_fault(block[-1], self.kind):
                    raise InputError(f"{part.title} {fault}")
                if may_be_unshifted:  # A last block may be too small to tell.
                    require_shifted_labels(part.title, block, self.kind)
                    may_be_unshifted = False
                yield block, mask

    def load(self) -> list[Array]:
        """Returns an array for each field, with the examples that are held out last, as in a sealed set."""
        arrays = [np.empty((self.count, *it.shape), little_endian(it.dtype)) for it in self.kind.fields]
        filled = [0, self.count - self.held_out]
        for block, mask in self.blocks():
            for side, chosen in enumerate((~mask, mask)):
                start, filled[side] = filled[side], filled[side] + int(chosen.sum())
                for whole, array in zip(arrays, block, strict=True):
                    whole[start : filled[side]] = array[chosen]
        return arrays

    def _masks(self, part: _OpenedSource, count: int) -> Iterator[Array]:
        """Yields whether each example is held out. All those that one record makes are on the same side."""
        pieces, total = part.examples.pieces, part.size
        ends = None if pieces is None else pieces.cumsum(dtype=np.uint32)
        for start in range(0, total, count):
            positions = np.arange(start, min(start + count, total), dtype=np.uint32)
            records = positions if ends is None else ends.searchsorted(positions, side="right")
            yield is_held_out(part.first_record + records.astype(np.int64), self._share)


def _digest(names: Sequence[str]) -> str | None:
    return hashlib.sha256(msgspec.json.encode(names)).hexdigest() if names else None


def _open(source: DataSource, kind: ExampleKind, names: ClassNames) -> tuple[str, Examples]:
    """Returns what errors call a source, and its examples."""
    if isinstance(source, Mapping):
        return "the data", array_examples("the data", named_columns(source), kind.fields)
    file = source if isinstance(source, DataFile) else DataFile(source)
    path = os.fspath(file.path)
    is_folder = os.path.isdir(path)  # noqa: PTH112 (an empty path is not the current folder)
    if not is_folder and (table := _table(path, file, kind)):
        if is_for_language_model(table, file, kind):
            return repr(path), language_examples(table, file, kind)
        if not set(table.columns).isdisjoint(USUAL_TEXTS) or file.text:
            require_loss_on_last_axis(kind)
        return repr(path), table_examples(table, file, kind, names)
    if is_folder:
        examples = image_examples(path, kind, names)
    else:
        columns = cifar_columns(path) if path.lower().endswith(".bin") else npz_columns(path)
        examples = array_examples(repr(path), columns, kind.fields)
    if file.label or file.features or file.text:
        note = "it is no table, so --label, --features and --text do not apply to it"
        examples = examples._replace(notes=[*examples.notes, note])
    return repr(path), examples


def _table(path: str, file: DataFile, kind: ExampleKind) -> Table | None:
    named = [name for option in (file.label, file.features, file.text) for name in name_list(option)]
    match suffix := Path(path).suffix.lower():
        case ".txt" if takes_plain_text(kind) and not named and not has_header(path):
            return plain_text_table(path)
        case ".csv" | ".tsv" | ".tab" | ".txt":
            return spreadsheet_table(path, {*map(folded, named), *USUAL_LABELS, *USUAL_TEXTS})
        case ".jsonl" | ".ndjson" | ".json":
            return json_lines_table(path)
        case ".parquet" | ".pq":
            return parquet_table(path)
        case ".xlsx" | ".xls" | ".ods" | ".numbers":
            raise InputError(f"{path!r} is a spreadsheet's own file; save its sheet as CSV")
        case ".gz" | ".bz2" | ".xz" | ".zst" | ".tar" | ".tgz":
            raise InputError(f"{path!r} is packed as {suffix}; unpack it")
    return None


def _converted(
    title: str, array: Array, given: ValueType, field: NamedTensor, storage: Storage | None
) -> Array:
    if storage is None and given.divisor != 1:
        array = widened(array, "float32", given.divisor)
    converted = canonical(array, storage.dtype if storage else field.dtype)
    if is_float(converted.dtype) and not np.isfinite(converted).all():
        raise InputError(
            f"{field.name!r} in {title} holds a NaN, or a value that is infinite as {field.dtype}; "
            "correct or remove that example"
        )
    if not is_float(converted.dtype) and not np.array_equal(converted, array):
        raise InputError(
            f"{field.name!r} in {title} holds values that are not {field.dtype}; give whole numbers"
        )
    return converted.reshape(len(array), *field.shape)
