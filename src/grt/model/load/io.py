"""A model's inputs and outputs, and fixing the shapes that it leaves open."""

import shlex
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike

from gpuspec.shaders import ITEM_SIZES, Shape
from gpustack.skeleton import FixedInput
from grt.errors import InputError
from grt.model.load.initializers import dtype_name
from grt.tensors.arrays import Array, as_array, canonical, listing, shape_text

_NO_NAMES = ("", "?", "*", "-1", "None")  # how exporters spell an open dimension that they did not name


class ValueInfo(NamedTuple):
    """A size is a number, a name, or None if it is open and has no name. A shape of None has any rank."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None

    @property
    def supported(self) -> bool:
        return self.dtype in ITEM_SIZES

    def admits(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            size == declared or not isinstance(declared, int)
            for size, declared in zip(shape, self.shape, strict=True)
        )


class ResolvedInputs(NamedTuple):
    """What the user has fixed."""

    shapes: Mapping[str, Shape]
    sizes: Mapping[str, int]  # of named dimensions
    values: Mapping[str, Array]
    disputed: Mapping[str, list[int]]  # the sizes of named dimensions on which the inputs differ

    def binding(self, port: ValueInfo) -> FixedInput:
        """Refuses an input whose shape is still open."""
        shape = self.shapes[port.name] if port.name in self.shapes else _resolve(port, self.sizes)
        return FixedInput(
            port.dtype, shape, self.values[port.name].tobytes() if port.name in self.values else None
        )


def text(field: str | bytes) -> str:
    """Protobuf hands over bytes where a string is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def read_port(value: onnx.ValueInfoProto) -> ValueInfo:
    """What is no plain tensor has its kind, such as "sequence", for a type."""
    name, tensor, kind = text(value.name), value.type.tensor_type, value.type.WhichOneof("value")
    if kind not in ("tensor_type", None):
        return ValueInfo(name, kind.removesuffix("_type").replace("_", " "), None)
    shape = tuple(map(_declared_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return ValueInfo(name, dtype_name(tensor.elem_type), shape)


def _declared_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return None if dim.dim_param in _NO_NAMES else text(dim.dim_param)


def resolve_inputs(
    ports: Sequence[ValueInfo],
    shapes: Mapping[str, Sequence[int]],
    dims: Mapping[str, int],
    pins: Mapping[str, ArrayLike],
) -> ResolvedInputs:
    """A named dimension that one input's shape settles is settled for the other inputs too."""
    by_name = {port.name: port for port in ports}
    if unknown := [name for name in (*shapes, *pins) if name not in by_name]:
        raise InputError(f"the model has no input {listing(unknown)}; its inputs are {listing(by_name)}")
    named = dict.fromkeys(size for port in ports for size in port.shape or () if isinstance(size, str))
    if unknown := [name for name in dims if name not in named]:
        raise InputError(
            f"the model's inputs have no dimension {listing(unknown)}; the named ones are {listing(named)}"
        )

    given = {name: _sizes(f"the shape of {name!r}", shape) for name, shape in shapes.items()}
    values = {
        name: pinned_value(by_name[name], value) for name, value in pins.items() if by_name[name].supported
    }
    for name, value in values.items():
        if given.setdefault(name, value.shape) != value.shape:
            raise InputError(
                f"input {name!r} is pinned to a value of shape {shape_text(value.shape)}, "
                f"but given shape {shape_text(given[name])}"
            )

    seen = {name: set(_sizes(f"dimension {name!r}", [size])) for name, size in dims.items()}
    for name, shape in given.items():
        _check_shape(by_name[name], shape, dims)
        for declared, size in zip(by_name[name].shape or (), shape, strict=False):
            if isinstance(declared, str):
                seen.setdefault(declared, set()).add(size)
    # Some exporters give unrelated dimensions one name, so disagreement only leaves the name unsettled.
    disputed = {name: sorted(sizes) for name, sizes in seen.items() if len(sizes) > 1}
    agreed = {name: min(sizes) for name, sizes in seen.items() if name not in disputed}
    return ResolvedInputs(given, agreed, values, disputed)


def _sizes(what: str, sizes: Sequence[object]) -> Shape:
    whole = tuple(int(size) for size in sizes if isinstance(size, Integral) and int(size) >= 0)
    if len(whole) < len(sizes):
        raise InputError(f"{what} takes only whole numbers, 0 or more")
    return whole


def _check_shape(port: ValueInfo, shape: Shape, dims: Mapping[str, int]) -> None:
    if not port.admits(shape):
        raise InputError(
            f"input {port.name!r} cannot have shape {shape_text(shape)}; "
            f"the model expects {shape_text(port.shape or ())}"
        )
    for declared, size in zip(port.shape or (), shape, strict=False):
        if isinstance(declared, str) and dims.get(declared, size) != size:
            raise InputError(
                f"shape {shape_text(shape)} of input {port.name!r} contradicts "
                f"--dim {declared}={dims[declared]}"
            )


def _resolve(port: ValueInfo, settled: Mapping[str, int]) -> Shape:
    if port.shape is None:
        raise InputError(f"the model gives input {port.name!r} no shape; fix it with --shape NAME=AxBxC")
    sizes = [settled.get(size, size) if isinstance(size, str) else size for size in port.shape]
    shape = tuple(size for size in sizes if isinstance(size, int))
    if len(shape) < len(sizes):
        example = shape_text([size if isinstance(size, int) else None for size in sizes]).replace("?", "N")
        by_dim = " ".join(
            f"--dim {shlex.quote(size)}=N" for size in dict.fromkeys(sizes) if isinstance(size, str)
        )
        ways = f"--shape {shlex.quote(port.name)}={example}" + ("" if None in sizes else f" or {by_dim}")
        raise InputError(
            f"input {port.name!r} has a dynamic shape, {shape_text(sizes)}; "
            "fix it (in Python, by shapes= or dims=) with " + " ".join(ways.splitlines())
        )
    return shape


def pinned_value(port: ValueInfo, value: ArrayLike) -> Array:
    """Pins are typed by hand, so any type will do that holds the value, and a number fills a list of one."""
    array = as_array(port.name, value)
    converted = canonical(array, port.dtype)
    if converted.dtype.kind != "f" and not np.array_equal(converted, array):
        raise InputError(f"input {port.name!r} is {port.dtype}, which cannot hold the value pinned to it")
    return converted.reshape((1,) * len(port.shape)) if port.shape and not array.ndim else converted
