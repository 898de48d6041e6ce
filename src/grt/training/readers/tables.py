"""Makes an example of each row of a table: from its numbers, or for an encoder from its text."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

from grt.errors import InputError
from grt.tensors.arrays import Array, listing, little_endian
from grt.training.readers.class_names import ClassNames
from grt.training.readers.examples import DataFile, ExampleKind, Examples, ValueType, in_blocks, name_list
from grt.training.readers.labels import LabelColumns
from grt.training.readers.numbers import NumberReader
from grt.training.readers.rows import Row, Table, folded
from grt.training.readers.texts import EncoderColumns
from grt_trust.jobs.manifest import NamedTensor


class _InputColumns(Protocol):
    """The columns that make all the fields of an example but the last."""

    columns: list[str]
    types: list[ValueType]
    tokeniser: str | None  # its digest

    def see(self, number: int, row: Row) -> bool:
        """Takes a row in the first pass, and returns whether it has to be cut short."""

    def read(self, row: Row) -> list[Array]: ...


def table_examples(table: Table, source: DataFile, kind: ExampleKind, names: ClassNames) -> Examples:
    """Goes over the table once, and returns its examples."""
    numbers = NumberReader(table, source.decimal)
    labels = LabelColumns(table, name_list(source.label), kind, names, numbers)
    others = [name for name in table.columns if name not in labels.columns]
    inputs: _InputColumns
    if EncoderColumns.suits(table, source, kind):
        inputs = EncoderColumns(table, others, source, kind)
    else:
        inputs = _FeatureColumns(table, others, name_list(source.features), kind.fields[:-1], numbers)
    if both := set(inputs.columns) & set(labels.columns):
        raise InputError(f"the column {min(both)!r} is both an input and the label; give --label another")
    columns, types = inputs.columns + labels.columns, [*inputs.types, labels.type]
    total = cut = 0
    for number, row in table.rows(columns):
        with table.at(number):
            cut += inputs.see(number, row)
            labels.see(number, row)
        total += 1
    numbers.settle()

    def examples() -> Iterator[list[Array]]:
        for number, row in table.rows(columns):
            with table.at(number):
                example = [*inputs.read(row), labels.read(row)]
            yield example

    def blocks(count: int) -> Iterator[list[Array]]:
        return in_blocks(repr(table.path), examples(), total, kind.fields, types, count)

    notes = [*table.notes, f"the model learns {listing(labels.columns)} from {listing(inputs.columns)}"]
    if cut:
        notes.append(f"texts that are cut to the model's length: {cut:,}")
    return Examples(total, types, blocks, None, notes, {"cut": cut}, columns, inputs.tokeniser)


class _FeatureColumns:
    """Columns of numbers or of lists. Each input takes the column of its name, or a single one takes all."""

    tokeniser: str | None = None

    def __init__(
        self,
        table: Table,
        others: Sequence[str],
        given: Sequence[str],
        fields: Sequence[NamedTensor],
        numbers: NumberReader,
    ) -> None:
        self._fields, self._numbers = fields, numbers
        self.types = [ValueType(little_endian(field.dtype)) for field in fields]
        own = [folded(field.name) for field in fields]
        if len(fields) > 1:
            self.columns = table.find(given, "--features") or own
            if len(self.columns) != len(fields) or not set(self.columns) <= set(table.columns):
                raise InputError(
                    f"the model has the inputs {listing(own)}, and {table.path!r} has the columns "
                    f"{listing(table.columns)}; name a column for each input with --features"
                )
            self._groups = [[name] for name in self.columns]
            return
        self.columns = table.find(given, "--features") or list(others)
        first = next((row for _, row in table.rows(self.columns)), {})
        if not given and own[0] in others and isinstance(first.get(own[0]), list):
            self.columns = own
        size = math.prod(fields[0].shape)
        if len(self.columns) != size and not any(isinstance(first.get(name), list) for name in self.columns):
            raise InputError(
                f"the model takes {size:,} numbers, and {table.path!r} gives {len(self.columns):,}, in "
                f"the columns {listing(self.columns)}; choose the columns with --features and --label"
            )
        self._groups = [self.columns]

    def see(self, number: int, row: Row) -> bool:
        self._numbers.see(number, row, self.columns)
        return False

    def read(self, row: Row) -> list[Array]:
        return [
            self._numbers.read(row, group, field)
            for field, group in zip(self._fields, self._groups, strict=True)
        ]
