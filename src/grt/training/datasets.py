"""Reads and checks training data: arrays, .npy and .npz files, and CIFAR-10's binary files."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from client_tee.protocol.example_layout import is_narrower, widened
from grt.errors import InputError
from grt.files import StrPath
from grt.tensors.arrays import Array, as_array, canonical, is_float, listing, shape_text
from grt.training.array_streams import Column, array_column, cifar_columns, npy_column, npz_columns
from grt_trust.jobs.manifest import NamedTensor
from grt_trust.jobs.training_manifest import Storage

# An .npz or .bin file, or arrays by name, of which each may be the path of an .npy file.
DataSource = StrPath | Mapping[str, ArrayLike | StrPath]

_BLOCK_ELEMENTS = 1 << 20


class Dataset:
    """One source's examples. Names and shapes are checked at once, and values as they are read."""

    def __init__(self, source: DataSource, fields: Sequence[NamedTensor], classes: int) -> None:
        """Opens a source whose examples have these fields. Unless `classes` is 0, labels must be below it."""
        self._fields, self._classes = fields, classes
        if isinstance(source, Mapping):
            self._title = "the data"
            columns = {name: _column(name, value) for name, value in source.items()}
        else:
            path = os.fspath(source)
            self._title = repr(path)
            columns = cifar_columns(path) if path.lower().endswith(".bin") else npz_columns(path)
        names = [field.name for field in fields]
        if len(names) == 2 and columns.keys() == {"x", "y"} and names[0] != "y":
            columns = dict(zip(names, (columns["x"], columns["y"]), strict=True))
        if columns.keys() != set(names):
            alias = ", or 'x' and 'y'" if len(names) == 2 else ""
            raise InputError(f"{self._title} holds {listing(columns)}; it must hold {listing(names)}{alias}")
        self.columns = {name: columns[name] for name in names}
        for field in fields:
            _check_type_and_shape(self._title_of(field), columns[field.name], field)
        counts = {column.shape[0] for column in columns.values()}
        if len(counts) > 1 or 0 in counts:
            raise InputError(
                f"the arrays in {self._title} have {sorted(counts)} examples; "
                "they must all have the same number, and at least one"
            )
        (self.count,) = counts

    def blocks(self, stored: Sequence[Storage], count: int | None = None) -> Iterator[list[Array]]:
        """Yields an array for each field, of `count` examples or by default of a few megabytes.

        A field has the model's type, unless `stored` gives it another.
        """
        by_field = {storage.field: storage for storage in stored}
        elements = sum(math.prod(field.shape) for field in self._fields)
        count = count or max(1, _BLOCK_ELEMENTS // max(1, elements))
        for arrays in zip(*(column.blocks(count) for column in self.columns.values()), strict=True):
            block = [
                self._converted(array, field, by_field.get(field.name))
                for array, field in zip(arrays, self._fields, strict=True)
            ]
            self._check_labels(block[-1])
            yield block

    def _converted(self, array: Array, field: NamedTensor, storage: Storage | None) -> Array:
        if storage is None and (divisor := self.columns[field.name].divisor) != 1:
            array = widened(array, "float32", divisor)
        converted = canonical(array, storage.dtype if storage else field.dtype)
        if is_float(converted.dtype) and not np.isfinite(converted).all():
            raise InputError(
                f"{self._title_of(field)} holds a NaN, or a value that is infinite as {field.dtype}; "
                "correct or remove that example"
            )
        if not is_float(converted.dtype) and not np.array_equal(converted, array):
            raise InputError(
                f"{self._title_of(field)} holds values that are not {field.dtype}; give whole numbers"
            )
        return converted.reshape(len(array), *field.shape)

    def _check_labels(self, labels: Array) -> None:
        if not self._classes:
            return
        low, high = int(labels.min()), int(labels.max())
        if low < 0 or high >= self._classes:
            raise InputError(
                f"{self._title} has labels from {low} to {high}, at least; "
                f"number the model's {self._classes} classes from 0 to {self._classes - 1}"
            )

    def _title_of(self, field: NamedTensor) -> str:
        return f"{field.name!r} in {self._title}"


def load_examples(source: DataSource, fields: Sequence[NamedTensor], classes: int) -> list[Array]:
    """Returns an array for each field, in the model's type, with all the examples along its first axis."""
    opened = Dataset(source, fields, classes)
    (arrays,) = opened.blocks((), opened.count)
    return arrays


def narrow_storage(sources: Sequence[Dataset], fields: Sequence[NamedTensor]) -> tuple[Storage, ...]:
    """Returns how to store each field that all the sources give in a narrower type than the model's.

    The choice is public, so it depends on the sources' types and never on their values.
    """
    stored = []
    for field in fields:
        columns = [source.columns[field.name] for source in sources]
        dtype = np.result_type(*{column.dtype for column in columns}).name
        divisor, *others = {column.divisor for column in columns}
        if is_narrower(dtype, field.dtype) and not others and (divisor == 1 or field.dtype == "float32"):
            stored.append(Storage(field.name, dtype, divisor))
    return tuple(stored)


def _column(name: str, value: ArrayLike | StrPath) -> Column:
    if isinstance(value, str | os.PathLike):
        return npy_column(os.fspath(value))
    return array_column(as_array(name, value))


def _check_type_and_shape(title: str, column: Column, field: NamedTensor) -> None:
    """Checks that a column holds numbers in the field's shape. Axes of size 1 may be missing or extra."""
    if column.dtype.kind not in "biuf":
        raise InputError(f"{title} holds {column.dtype.name}; save it as numbers")
    if not column.shape or [n for n in column.shape[1:] if n != 1] != [n for n in field.shape if n != 1]:
        wanted = "x".join(["N", *map(str, field.shape)])
        raise InputError(f"{title} is {shape_text(column.shape)}; the model needs {wanted}")
