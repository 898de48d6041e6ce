"""Makes examples of named arrays: in memory, in .npy and .npz files, or in CIFAR-10's binary files."""

import os
from collections.abc import Iterator, Mapping, Sequence

from numpy.typing import ArrayLike

from grt.errors import InputError
from grt.files import StrPath
from grt.tensors.arrays import Array, as_array, listing, shape_text
from grt.training.readers.array_streams import Column, array_column, npy_column
from grt.training.readers.examples import Examples, ValueType
from grt_trust.jobs.manifest import NamedTensor


def named_columns(arrays: Mapping[str, ArrayLike | StrPath]) -> dict[str, Column]:
    """Returns a column for each array, which may be given as the path of an .npy file."""
    return {
        name: npy_column(os.fspath(value))
        if isinstance(value, str | os.PathLike)
        else array_column(as_array(name, value))
        for name, value in arrays.items()
    }


def array_examples(title: str, columns: Mapping[str, Column], fields: Sequence[NamedTensor]) -> Examples:
    """Checks the columns' names, types and shapes, and returns their examples."""
    names = [field.name for field in fields]
    if len(names) == 2 and columns.keys() == {"x", "y"} and names[0] != "y":
        columns = dict(zip(names, (columns["x"], columns["y"]), strict=True))
    if columns.keys() != set(names):
        alias = ", or 'x' and 'y'" if len(names) == 2 else ""
        raise InputError(f"{title} holds {listing(columns)}; it must hold {listing(names)}{alias}")
    ordered = [columns[name] for name in names]
    for column, field in zip(ordered, fields, strict=True):
        _check_type_and_shape(f"{field.name!r} in {title}", column, field)
    counts = {column.shape[0] for column in ordered}
    if len(counts) > 1 or 0 in counts:
        raise InputError(
            f"the arrays in {title} have {sorted(counts)} examples; "
            "they must all have the same number, and at least one"
        )

    def blocks(count: int) -> Iterator[Sequence[Array]]:
        return zip(*(column.blocks(count) for column in ordered), strict=True)

    return Examples(counts.pop(), [ValueType(column.dtype, column.divisor) for column in ordered], blocks)


def _check_type_and_shape(title: str, column: Column, field: NamedTensor) -> None:
    """Checks that a column holds numbers in the field's shape. Axes of size 1 may be missing or extra."""
    if column.dtype.kind not in "biuf":
        raise InputError(f"{title} holds {column.dtype.name}; save it as numbers")
    if not column.shape or [n for n in column.shape[1:] if n != 1] != [n for n in field.shape if n != 1]:
        wanted = "x".join(["N", *map(str, field.shape)])
        raise InputError(f"{title} is {shape_text(column.shape)}; the model needs {wanted}")
