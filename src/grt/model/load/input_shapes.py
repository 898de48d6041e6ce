"""Settles the shapes that a model leaves open, from the shapes, dimensions and pins that a user gives.

A size may be given as a `range`. Each range becomes a cell of the size table, and the axes that a named
dimension sets share one.
"""

import shlex
from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gpuspec.size_table import FIRST_SIZE
from gpuspec.sizes import Cell, size_in
from gpustack.skeleton import MAX_CELL_VALUE, FixedInput
from grt.errors import InputError
from grt.model.load.io import ValueInfo
from grt.tensors.arrays import (
    Array,
    as_array,
    canonical,
    is_float,
    listing,
    little_endian,
    require_known,
    shape_text,
)


class SizeRange(NamedTuple):
    """The sizes from `low` to `high`. Axes with equal ranges and keys have the same size in every run."""

    low: int
    high: int
    key: Hashable

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


Shapes = Mapping[str, Sequence[int | range | SizeRange]]
Dims = Mapping[str, int | range]
_Size = int | SizeRange
_Axis = TypeVar("_Axis")

_EXPORT_AGAIN = "export the model with dynamic axes"


class ResolvedInputs(NamedTuple):
    """All that the user has said about a model's inputs, checked against the model."""

    shapes: Mapping[str, tuple[_Size, ...]]
    sizes: Mapping[str, _Size]  # of named dimensions
    values: Mapping[str, Array]  # of pinned inputs
    disputed: Mapping[str, str]  # the sizes of each named dimension on which the inputs differ

    def fix_all(self, inputs: Sequence[ValueInfo]) -> tuple[FixedInput, ...]:
        cells: dict[SizeRange, int] = {}
        return tuple(self.fix(info, cells) for info in inputs)

    def fix(self, info: ValueInfo, cells: dict[SizeRange, int]) -> FixedInput:
        """Returns an input's item of the input spec, or refuses it if its shape is still open.

        `cells` has the size for each range of the inputs before it, and gains this one's.
        """
        given = self.shapes[info.name] if info.name in self.shapes else _from_dimensions(info, self.sizes)
        for size in given:
            if isinstance(size, SizeRange) and size not in cells:
                cells[size] = size_in(Cell(FIRST_SIZE + len(cells), size.low, size.high))
        shape = tuple(cells[size] if isinstance(size, SizeRange) else size for size in given)
        pinned = self.values[info.name].tobytes() if info.name in self.values else None
        return FixedInput(info.dtype, shape, pinned)


def resolve_inputs(
    inputs: Sequence[ValueInfo], shapes: Shapes, dims: Dims, pins: Mapping[str, ArrayLike]
) -> ResolvedInputs:
    """Checks what the user gives. A named dimension that one input's shape settles holds for all."""
    by_name = {info.name: info for info in inputs}
    if not isinstance(shapes, Mapping):
        raise InputError(f"give the shapes in a dictionary, by the names of the inputs: {listing(by_name)}")
    require_known("input", (*shapes, *pins), by_name)
    named = dict.fromkeys(size for info in inputs for size in info.shape or () if isinstance(size, str))
    if unknown := [name for name in dims if name not in named]:
        advice = f"the named ones are {listing(named)}" if named else _advice_without_names(inputs)
        raise InputError(f"the model's inputs have no dimension {listing(unknown)}; {advice}")
    sizes = {name: checked_size(f"dimension {name!r}", size, name) for name, size in dims.items()}
    given = {
        name: tuple(
            checked_size(f"the shape of {name!r}", size, (name, axis)) for axis, size in enumerate(shape)
        )
        for name, shape in shapes.items()
    }
    values = {
        name: pinned_value(by_name[name], value) for name, value in pins.items() if by_name[name].supported
    }
    for name, value in values.items():
        if given.setdefault(name, value.shape) != value.shape:
            raise InputError(
                f"input {name!r} is pinned to a value of shape {shape_text(value.shape)}, "
                f"but given shape {shape_text(given[name])}"
            )

    seen = {name: {str(size): size} for name, size in sizes.items()}
    for name, shape in given.items():
        _check_shape(by_name[name], shape, sizes)
        for declared, size in zip(by_name[name].shape or (), shape, strict=False):
            if isinstance(declared, str):
                seen.setdefault(declared, {}).setdefault(str(size), size)
    # Some exporters give unrelated dimensions one name, so disagreement only leaves the name unsettled.
    disputed = {
        name: f"[{', '.join(sorted(found, key=lambda text: (len(text), text)))}]"
        for name, found in seen.items()
        if len(found) > 1
    }
    agreed = {name: next(iter(found.values())) for name, found in seen.items() if name not in disputed}
    return ResolvedInputs(given, agreed, values, disputed)


def with_dims(info: ValueInfo, shape: Sequence[_Axis], dims: Mapping[str, _Axis]) -> list[_Axis]:
    """Returns an input's shape, with the sizes in `dims` on the axes that the model gives those names."""
    if info.shape is None or len(info.shape) != len(shape):
        return list(shape)
    axes = zip(info.shape, shape, strict=True)
    return [dims.get(name, size) if isinstance(name, str) else size for name, size in axes]


def checked_size(what: str, size: object, key: Hashable) -> _Size:
    """Returns a size or a range that a user has given for `what`. A range of one size becomes that size."""
    if isinstance(size, range):
        if size.step != 1 or not 0 <= size.start < size.stop <= MAX_CELL_VALUE:
            raise InputError(
                f"{what} has {size}, but a range must have a step of 1 and hold sizes of 0 or more"
            )
        size = SizeRange(size.start, size.stop - 1, key)
    if isinstance(size, SizeRange):
        return size.low if size.low == size.high else size
    if not isinstance(size, Integral) or int(size) < 0:
        raise InputError(
            f"{what} takes only whole numbers, 0 or more, and ranges such as range(1, 513), not {size!r:.60}"
        )
    return int(size)


def layout_advice(shape: Sequence[_Size], fits: Callable[[Sequence[Any]], bool]) -> str:
    """Returns the end of an error that says how to make a shape fit, if its mistake is a common one."""
    if fits((1, *shape)):
        return "; add the batch axis, as in x[None]"
    if len(shape) == 4 and fits((shape[0], shape[3], *shape[1:3])):
        return "; put the channels first, as in x.transpose(0, 3, 1, 2)"
    if len(shape) == 3 and fits((1, shape[2], *shape[:2])):
        return "; put the channels first and add the batch axis, as in x.transpose(2, 0, 1)[None]"
    return ""


def _advice_without_names(inputs: Sequence[ValueInfo]) -> str:
    if all(info.is_fixed for info in inputs):
        return f"their shapes are fixed, so leave it out, or {_EXPORT_AGAIN}"
    return "they name none, so give --shape (in Python, shapes=)"


def _check_shape(info: ValueInfo, shape: Sequence[_Size], dims: Mapping[str, _Size]) -> None:
    if not info.admits(shape):
        advice = layout_advice(shape, info.admits)
        if not advice and info.is_fixed and len(shape) == len(info.shape or ()):
            advice = f"; for other sizes, {_EXPORT_AGAIN}"
        raise InputError(
            f"input {info.name!r} cannot have shape {shape_text(shape)}; "
            f"the model expects {shape_text(info.shape or ())}{advice}"
        )
    for declared, size in zip(info.shape or (), shape, strict=False):
        if isinstance(declared, str) and str(dims.get(declared, size)) != str(size):
            raise InputError(
                f"shape {shape_text(shape)} of input {info.name!r} contradicts "
                f"--dim {declared}={dims[declared]}"
            )


def _from_dimensions(info: ValueInfo, settled: Mapping[str, _Size]) -> tuple[_Size, ...]:
    """Returns an input's declared shape with the named dimensions filled in. Every size must be settled."""
    if info.shape is None:
        raise InputError(f"the model gives input {info.name!r} no shape; fix it with --shape NAME=AxBxC")
    sizes: list[_Size | str | None] = with_dims(info, info.shape, settled)
    shape = tuple(size for size in sizes if isinstance(size, _Size))
    if len(shape) < len(sizes):
        example = shape_text([size if isinstance(size, _Size) else None for size in sizes]).replace("?", "N")
        by_dim = " ".join(
            f"--dim {shlex.quote(size)}=N" for size in dict.fromkeys(sizes) if isinstance(size, str)
        )
        by_shape = f"--shape {shlex.quote(info.name)}={example}"
        options, keywords = (
            (by_shape, "shapes=") if None in sizes else (f"{by_dim} or {by_shape}", "dims= or shapes=")
        )
        raise InputError(
            f"input {info.name!r} has a dynamic shape, {shape_text(sizes)}; "
            f"give {' '.join(options.splitlines())}, where each N is a size or a range such as 1..512 "
            f"(in Python, {keywords})"
        )
    return shape


def read_pin(fixed: FixedInput) -> Array | None:
    """Returns the value to which an input spec pins an input, if it does."""
    if fixed.pinned is None:
        return None
    return np.frombuffer(fixed.pinned, little_endian(fixed.dtype)).reshape(fixed.shape)


def pinned_value(info: ValueInfo, value: ArrayLike) -> Array:
    """Converts a pin to the input's type. Pins are typed by hand, so a number also fills a list of one."""
    array = as_array(info.name, value)
    converted = canonical(array, info.dtype)
    if not is_float(converted.dtype) and not np.array_equal(converted, array):
        raise InputError(f"input {info.name!r} is {info.dtype}, which cannot hold the value pinned to it")
    return converted.reshape((1,) * len(info.shape)) if info.shape and not array.ndim else converted
