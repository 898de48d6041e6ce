"""Finds the columns of a table's labels or targets, and reads them."""

import math
from collections.abc import Sequence

from grt.errors import InputError
from grt.tensors.arrays import Array, listing, little_endian
from grt.training.readers.class_names import ClassNames
from grt.training.readers.examples import ExampleKind, ValueType
from grt.training.readers.numbers import NumberReader, number_in
from grt.training.readers.rows import Row, Table, folded, shown
from grt_trust.jobs.training_manifest import IGNORED_LABEL

USUAL_LABELS = ("label", "labels", "target", "targets", "class", "y")


def label_fault(values: Array, kind: ExampleKind) -> str:
    """Returns what is wrong with some examples' last field, or an empty string."""
    if kind.classes and (counted := values[values.astype("i8") != IGNORED_LABEL]).size:
        low, high = int(counted.min()), int(counted.max())
        if low < 0 or high >= kind.classes:
            return (
                f"has labels from {low} to {high}, at least; "
                f"number the model's {kind.classes} classes from 0 to {kind.classes - 1}"
            )
    if kind.is_binary and (values.min() < 0 or values.max() > 1):
        return (
            f"has targets from {float(values.min()):g} to {float(values.max()):g}, at least; "
            "binary cross-entropy needs them from 0 to 1"
        )
    return ""


class LabelColumns:
    """The last field of a table's examples: a class, or else numbers from one or more columns."""

    def __init__(
        self, table: Table, given: Sequence[str], kind: ExampleKind, names: ClassNames, numbers: NumberReader
    ) -> None:
        self._table, self._kind, self._names, self._numbers = table, kind, names, numbers
        self._field = kind.fields[-1]
        self.columns = table.find(given, "--label") or [self._usual_column()]
        self._may_lack_header = bool(table.delimiter) and not given and self.columns[0] not in USUAL_LABELS
        self._is_class = bool(names.count) and len(self.columns) == 1
        if self._is_class and kind.is_binary and not names.names:
            first = next((row.get(self.columns[0]) for _, row in table.rows(self.columns)), None)
            is_name = isinstance(first, str) and all(number_in(first, mark) is None for mark in ".,")
            self._is_class = is_name or (math.prod(self._field.shape) > 1 and not isinstance(first, list))
        self.type = names.type if self._is_class else ValueType(little_endian(self._field.dtype))

    def _usual_column(self) -> str:
        usual = [name for name in USUAL_LABELS if name in self._table.columns]
        if usual[1:] and usual[-1] == "y":  # Beside a column such as "label", it is a coordinate.
            usual.pop()
        # Any column of numbers could pass for targets, but few for classes. After "x", "y" may be either.
        if usual == ["y"] and self._table.columns[-1] != "y" and "x" in self._table.columns:
            usual = []
        if not usual and self._kind.classes and len(self._table.columns) > 1:
            usual = [self._table.columns[-1]]
        if len(usual) != 1:
            raise InputError(
                f"which of the columns {listing(self._table.columns)} in {self._table.path!r} holds the "
                f"{self._field.name}? Name it with --label"
            )
        return usual[0]

    def see(self, number: int, row: Row) -> None:
        """Takes a row in the first pass."""
        if self._is_class:
            label = row.get(self.columns[0])
            if self._may_lack_header and folded(label or "") == self.columns[0]:
                raise InputError(
                    f"its label {shown(label)} also heads the column, so the first row may be an example; "
                    "add a header, or if that is one, give --label"
                )
            try:
                self._names.see(label, self._table.place(number))
            except InputError as error:
                raise InputError(f"in {self.columns[0]!r}, {error}") from None
        else:
            self._numbers.see(number, row, self.columns)

    def read(self, row: Row) -> Array:
        if self._is_class:
            return self._names.values(row.get(self.columns[0]))
        values = self._numbers.read(row, self.columns, self._field)
        if fault := label_fault(values, self._kind):
            raise InputError(f"it {fault}")
        return values
