"""Reshapes, transposes, slices, broadcasts and joins tensors, for the operators' lowerings.

Most of these only change a tensor's strides. Only `concatenate`, `contiguous`, and a reshape that strides
cannot express, cost a job.
"""

import math
from collections.abc import Sequence

from gpuspec.shaders import Shape
from gpuspec.sizes import exceeds, upper
from gpustack.compiler.assumptions import equal, same_shape
from gpustack.compiler.ir import (
    Kernel,
    Tensor,
    Value,
    assemble,
    broadcast_shapes,
    channels_last_strides,
    copy,
    dense_strides,
    has_channels_last,
    same_type,
    stored,
    strides_like,
)
from gpustack.compiler.spans import length_of, span
from gpustack.skeleton import SkeletonError, tensor_size


def contiguous(tensor: Tensor) -> Tensor:
    """Returns the tensor in C order, which takes a copy unless it is so already."""
    return tensor if tensor.has_strides(dense_strides(tensor.shape)) else copy(tensor)


def reshape(value: Value, shape: Shape) -> Tensor:
    """Returns a view of the value with another shape, or a copy if no strides can express that view."""
    tensor_size(value.dtype, shape)
    if not equal(math.prod(shape), value.count):
        raise SkeletonError(f"shape {list(value.shape)} cannot be reshaped to {list(shape)}")
    tensor = stored(value)
    if math.prod(shape) != value.count:  # The counts are equal only by assumption, which strides cannot use.
        flat = contiguous(tensor)
        return Tensor(flat.buffer, flat.dtype, shape, dense_strides(shape), flat.offset)
    strides = _restride(tensor, shape) if tensor.count else dense_strides(shape)
    if strides is None:
        strides = channels_last_strides(shape) if _stays_an_image(tensor, shape) else dense_strides(shape)
        written = _restride(Tensor(tensor.buffer, tensor.dtype, shape, strides), tensor.shape)
        tensor = copy(tensor, written)
        if not written:
            strides = dense_strides(shape)
    return Tensor(tensor.buffer, tensor.dtype, shape, strides, tensor.offset)


def _stays_an_image(tensor: Tensor, shape: Shape) -> bool:
    """Returns whether channels-last images are being rearranged into other images, as by a shuffle."""
    kernels = tensor.buffer.kernels
    if not kernels or not 3 < kernels[0].term.rank == len(shape) < tensor.rank:
        return False
    return has_channels_last(Tensor(tensor.buffer, tensor.dtype, kernels[0].term.shape, kernels[0].strides))


def _restride(tensor: Tensor, shape: Shape) -> Shape | None:
    """Returns the strides that view `tensor` with another shape, or None if there are none.

    It merges the axes into evenly spaced runs, and cuts the new axes out of those, innermost first.
    """
    runs: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape, tensor.strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif exceeds(size, 1):
            runs.append((size, stride))
    strides = []
    left, stride = 1, 1  # what remains of the current run
    for size in reversed(shape):
        if left == 1 and exceeds(size, 1):
            left, stride = runs.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(strides))


def transpose(value: Value, order: Sequence[int]) -> Tensor:
    tensor = stored(value)
    shape = tuple(tensor.shape[axis] for axis in order)
    strides = tuple(tensor.strides[axis] for axis in order)
    return Tensor(tensor.buffer, tensor.dtype, shape, strides, tensor.offset)


def select(value: Value, axis: int, positions: range) -> Tensor:
    """Returns a view of the given positions along an axis. They must all exist."""
    tensor = stored(value)
    shape = list(tensor.shape)
    strides = list(tensor.strides)
    shape[axis] = length_of(positions)
    offset = tensor.offset + (positions[0] * strides[axis] if positions else 0)
    if exceeds(shape[axis], 1):
        strides[axis] *= positions.step
    return Tensor(tensor.buffer, tensor.dtype, tuple(shape), tuple(strides), offset)


def flip(value: Value, axis: int) -> Tensor:
    return select(value, axis, span(value.shape[axis] - 1, -1, -1))


def broadcasts_to(own: Shape, shape: Shape) -> bool:
    """Returns whether a tensor of the shape `own` can be repeated to fill exactly `shape`."""
    return same_shape(broadcast_shapes(shape, own), shape)


def broadcast(value: Value, shape: Shape) -> Tensor:
    """Returns a view that repeats a value to fill exactly `shape`."""
    tensor_size(value.dtype, shape)
    if not broadcasts_to(value.shape, shape):
        raise SkeletonError(f"shape {list(value.shape)} does not broadcast to {list(shape)}")
    tensor = stored(value)
    return Tensor(tensor.buffer, tensor.dtype, shape, broadcast_strides(tensor, shape), tensor.offset)


def scalar(value: Value, name: str) -> Tensor:
    """Returns a value of one element with rank 0, since exporters write a single value with any rank."""
    if not equal(value.count, 1):
        raise SkeletonError(f"{name} must be a single value, and has shape {list(value.shape)}")
    return reshape(value, ())


def resized(shape: Shape, axis: int, size: int) -> Shape:
    """Returns `shape` with another size on one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def along(vector: Value, axis: int, rank: int) -> Tensor:
    """Reshapes a vector so that it broadcasts along `axis` of a tensor of this rank."""
    return reshape(vector, resized((1,) * rank, axis, vector.count))


def broadcast_strides(tensor: Tensor, shape: Shape) -> Shape:
    """Returns the strides with which a tensor repeats to fill a shape that it broadcasts to."""
    if tensor.shape == shape:
        return tensor.strides
    own = (
        stride if exceeds(size, 1) else 0 for size, stride in zip(tensor.shape, tensor.strides, strict=True)
    )
    return (*[0] * (len(shape) - tensor.rank), *own)


def per_channel(values: Tensor, shape: Shape) -> Tensor:
    """Checks that a vector has one value per channel, and reshapes it to broadcast along axis 1."""
    if not same_shape(values.shape, shape[1:2]):
        raise SkeletonError(f"an input of shape {list(values.shape)} should have one value per channel")
    return reshape(values, values.shape + (1,) * (len(shape) - 2))


def concatenate(parts: Sequence[Value], axis: int) -> Tensor:
    first = parts[0].shape
    for part in parts:
        if part.rank != len(first) or not same_shape(part.shape, resized(first, axis, part.shape[axis])):
            raise SkeletonError(
                f"shapes {list(first)} and {list(part.shape)} cannot be joined on axis {axis}"
            )
    shape = resized(first, axis, sum(part.shape[axis] for part in parts))
    strides = strides_like(max(parts, key=lambda part: upper(part.count)), shape)
    kernels = []
    position = 0
    for part in parts:
        kernels.append(Kernel(part, strides, position * strides[axis]))
        position += part.shape[axis]
    return assemble(same_type(*parts), shape, kernels, strides)
