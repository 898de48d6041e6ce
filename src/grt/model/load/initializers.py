"""Gives one form, `Constant`, to all the tensors that an ONNX model stores, such as its weights.

Their data may be dense or sparse, and in the model or in a file beside it. Flattening mostly needs only a
type and a shape, so the data is read only on demand.
"""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from gpuspec.shaders import ITEM_SIZES, Shape
from gpustack.compiler.dtypes import BY_ONNX_CODE
from grt.errors import InputError
from grt.tensors.arrays import Array, canonical, little_endian


class Constant(NamedTuple):
    """A stored tensor's type and shape, and a function that reads its values."""

    dtype: str
    shape: Shape
    read: Callable[[], Array]  # little-endian, in C order


def dtype_name(code: int) -> str:
    """Returns numpy's name for a supported type, and ONNX's for any other."""
    if code in BY_ONNX_CODE:
        return BY_ONNX_CODE[code]
    types = onnx.TensorProto.DataType
    return str(types.Name(code)).lower() if code in types.values() else f"number {code}"


def from_array(array: Array) -> Constant:
    return Constant(array.dtype.name, array.shape, lambda: canonical(array, array.dtype.name))


def from_proto(name: str, proto: onnx.TensorProto, raw: memoryview | None, path: Path | None) -> Constant:
    """Returns the constant for a dense tensor.

    `raw` is its raw_data, if `protobuf_scan` took that out of `proto`. `path` is the model's file, if any.
    """
    dtype, shape = dtype_name(proto.data_type), tuple(proto.dims)
    damaged = f"tensor {name!r} does not hold the data that its shape needs; the model is damaged"
    size = math.prod(shape) * ITEM_SIZES.get(dtype, 0)
    supported = dtype in ITEM_SIZES  # any other is refused if it is used
    external = None
    if supported and proto.data_location == onnx.TensorProto.EXTERNAL:
        external = _locate_external_data(name, proto, size, path)
    elif supported and raw is not None and len(raw) != size:
        raise InputError(damaged)

    def read() -> Array:
        data = external.read() if external else raw
        try:
            if data is None:
                return canonical(onnx.numpy_helper.to_array(proto), dtype)
            return np.frombuffer(data, little_endian(dtype)).reshape(shape)
        except ValueError:
            raise InputError(damaged) from None

    return Constant(dtype, shape, read)


def from_sparse(name: str, proto: onnx.SparseTensorProto, path: Path | None) -> Constant:
    """Returns a sparse tensor as a dense constant, since where its zeros lie is as secret as its values."""
    values = from_proto(name, proto.values, None, path)
    indices = from_proto(name, proto.indices, None, path)
    shape = tuple(proto.dims)

    def read() -> Array:
        damaged = InputError(f"the indices of sparse tensor {name!r} do not fit it; the model is damaged")
        dense = np.zeros(shape, little_endian(values.dtype))
        if values.shape == (0,):
            return dense
        # Indices either count through the whole tensor, or give a position on each axis.
        extent = shape if len(indices.shape) == 2 else (dense.size,)
        index_shapes = (values.shape, (*values.shape, len(shape)))
        if (
            indices.dtype != "int64"
            or len(values.shape) != 1
            or indices.shape not in index_shapes
            or not extent
        ):
            raise damaged
        positions = indices.read().reshape(-1, len(extent))
        if (positions < 0).any() or (positions >= extent).any():
            raise damaged
        dense.reshape(extent)[tuple(positions.T)] = values.read()
        return dense

    return Constant(values.dtype, shape, read)


class _FileRange(NamedTuple):
    """The part of an external file that holds one tensor's data."""

    path: Path
    offset: int
    size: int

    def read(self) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                return file.read(self.size)
        except OSError as error:
            raise InputError(
                f"cannot read the model's data in {str(self.path)!r}: {error.strerror}"
            ) from None


def _locate_external_data(name: str, proto: onnx.TensorProto, size: int, model: Path | None) -> _FileRange:
    """Finds a tensor's `size` bytes of external data, and refuses a file outside the model's folder."""
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = entries.get("location", "")
    subject = f"tensor {name!r} keeps its data in {location!r}"
    if model is None:
        raise InputError(f"{subject}; load the model by its path, so that the file can be found")
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", size))
        path = Path(os.path.realpath(model.parent / location))
        folder = model.parent.resolve()
        # A download cache links a model and its data into one store, so the data may really be there.
        store = model.resolve().parent
        named_inside = Path(os.path.normpath(folder / location)).is_relative_to(folder)
        stored_inside = path.is_relative_to(folder) or path.is_relative_to(store)
        if not (named_inside and stored_inside):
            raise InputError(f"{subject}, outside the model's folder; move the file beside the model")
        if not path.is_file():
            raise InputError(f"{subject}, which is missing; put that file beside the model")
        if length != size or not 0 <= offset <= path.stat().st_size - size:
            raise InputError(f"{subject}, which does not hold all of it; the file is damaged")
    except (ValueError, TypeError):
        raise InputError(
            f"{subject}, but that path, or its offset or length, is invalid; the model is damaged"
        ) from None
    except OSError as error:
        raise InputError(f"{subject}, which cannot be read: {error.strerror}") from None
    return _FileRange(path, offset, size)
