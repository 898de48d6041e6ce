"""Reads the names, types and shapes that an ONNX model declares for its inputs and outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx

from gpuspec.shaders import ITEM_SIZES
from grt.model.load.initializers import dtype_name

_NO_NAMES = ("", "?", "*", "-1", "None")  # how exporters spell an open dimension that they did not name


class ValueInfo(NamedTuple):
    """A tensor's name, type and shape.

    A size is a number, a dimension's name, or None if it is open and has no name. A shape of None has any
    rank.
    """

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None

    @property
    def supported(self) -> bool:
        return self.dtype in ITEM_SIZES

    @property
    def is_fixed(self) -> bool:
        """Whether a model's declaration gives the rank and every size."""
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def admits(self, shape: Sequence[object]) -> bool:
        """Returns whether the shape has the declared rank, and each declared size."""
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            size == declared or not isinstance(declared, int)
            for size, declared in zip(shape, self.shape, strict=True)
        )


def text(field: str | bytes) -> str:
    """Returns a string field, for which protobuf gives bytes if it is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def read_value_info(value: onnx.ValueInfoProto) -> ValueInfo:
    """Reads a declaration. For anything but a plain tensor, the type is its kind, such as "sequence"."""
    name, tensor, kind = text(value.name), value.type.tensor_type, value.type.WhichOneof("value")
    if kind not in ("tensor_type", None):
        return ValueInfo(name, kind.removesuffix("_type").replace("_", " "), None)
    shape = tuple(map(_declared_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return ValueInfo(name, dtype_name(tensor.elem_type), shape)


def _declared_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return None if dim.dim_param in _NO_NAMES else text(dim.dim_param)
