"""Lowers ONNX operators that read a shape or rearrange elements, such as Reshape, Transpose and Tile.

They do no arithmetic, and most become strided views that cost no job.
"""

import math

from gpuspec.shaders import Shape
from gpuspec.sizes import exceeds, if_positive, maximum, minimum, varies
from gpustack.compiler import views
from gpustack.compiler.assumptions import at_most, equal, is_multiple, not_negative
from gpustack.compiler.call import Call, distinct_axes, one_axis, required
from gpustack.compiler.ir import Value, broadcast_shapes, constant
from gpustack.compiler.table import operator
from gpustack.skeleton import SkeletonError, tensor_size


@operator("Shape")
def shape_of(call: Call) -> Value:
    sizes = call.input(0).shape
    if call.opset >= 15:
        sizes = sizes[call.integer("start", 0) : call.integer("end", len(sizes))]
    if not sizes:
        return constant("int64", 0, (0,))
    return views.concatenate([constant("int64", size, (1,)) for size in sizes], 0)


@operator("Size")
def size_of(call: Call) -> Value:
    return constant("int64", call.input(0).count)


@operator("Reshape", sizes=(1,))
def reshape(call: Call) -> Value:
    x = call.input(0)
    sizes = list(required("shape", call.size_list("shape", 1)))
    varying = {axis: size for axis, size in enumerate(sizes) if varies(size)}
    not_negative(tuple(varying.values()))
    if not call.flag("allowzero", since=14):
        if 0 in sizes[x.rank :]:
            raise SkeletonError(f"a 0 in the new shape copies an axis that {list(x.shape)} does not have")
        for axis, size in varying.items():  # If it is 0 in some run, then so must be the size that it copies.
            if axis >= x.rank or size != x.shape[axis]:
                at_most(minimum(x.shape[axis], 1) if axis < x.rank else 1, size)
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if sizes.count(-1) > 1:
        raise SkeletonError(f"the new shape {sizes} leaves more than one size open")
    if -1 in sizes:
        others = -math.prod(sizes)
        if not (at_most(1, others) and is_multiple(x.count, others)):
            raise SkeletonError(f"shape {list(x.shape)} cannot be reshaped to {sizes}")
        sizes[sizes.index(-1)] = x.count // others
    return views.reshape(x, tuple(sizes))


@operator("Flatten")
def flatten(call: Call) -> Value:
    x = call.input(0)
    axis = call.integer("axis", 1)
    if axis != x.rank:
        axis = one_axis(axis, x.rank)
    return views.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", structural=(1,))
def squeeze(call: Call) -> Value:
    x = call.input(0)
    listed = call.integer_list("axes", 1, since=13)
    axes = distinct_axes(listed or [axis for axis, size in enumerate(x.shape) if size == 1], x.rank)
    if not listed:  # The result's rank is fixed, so a size that varies must not be 1.
        for size in filter(varies, x.shape):
            at_most(1, maximum(size - 1, 1 - size))
    if not all(equal(x.shape[axis], 1) for axis in axes):
        raise SkeletonError(f"axes {list(axes)} of shape {list(x.shape)} are not all of size 1")
    return views.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


@operator("Unsqueeze", structural=(1,))
def unsqueeze(call: Call) -> Value:
    x = call.input(0)
    listed = required("axes", call.integer_list("axes", 1, since=13))
    sizes = list(x.shape)
    for axis in sorted(distinct_axes(listed, x.rank + len(listed))):
        sizes.insert(axis, 1)
    return views.reshape(x, tuple(sizes))


@operator("Transpose")
def transpose(call: Call) -> Value:
    x = call.input(0)
    order = call.integers("perm") or tuple(reversed(range(x.rank)))
    if sorted(order) != list(range(x.rank)):
        raise SkeletonError(f"perm must list each of the {x.rank} axes once")
    return views.transpose(x, order)


@operator("Expand", sizes=(1,))
def expand(call: Call) -> Value:
    x = call.input(0)
    wanted = list(required("shape", call.size_list("shape", 1)))
    for axis, own in zip(reversed(range(len(wanted))), reversed(x.shape), strict=False):
        size = wanted[axis]
        if varies(size) and own not in (1, size):  # In a run in which it is 1, the input keeps its own size.
            wanted[axis] = if_positive(abs(size - 1), size, own)
    return views.broadcast(x, broadcast_shapes(x.shape, tuple(wanted)))


@operator("Tile", sizes=(1,))
def tile(call: Call) -> Value:
    x = call.input(0)
    repeats = required("repeats", call.size_list("repeats", 1))
    if len(repeats) != x.rank or not not_negative(repeats):
        raise SkeletonError(f"repeats must give a count of 0 or more for each of the {x.rank} axes")
    shape = tuple(times * size for times, size in zip(repeats, x.shape, strict=True))
    if not tensor_size(x.dtype, shape):
        return constant(x.dtype, 0, shape)
    # Each repeat is a new axis before its own. Those of size 1 are left out, to keep the rank low.
    axes = [pair for times, size in zip(repeats, x.shape, strict=True) for pair in ((1, times), (size, size))]
    once = views.reshape(x, tuple(before for before, after in axes if exceeds(after, 1)))
    return views.reshape(views.broadcast(once, tuple(after for _, after in axes if exceeds(after, 1))), shape)


@operator("DepthToSpace")
def depth_to_space(call: Call) -> Value:
    x, block, depth_first = _read_blocks(call, modes_since=11)
    batch, channels, height, width = x.shape
    depth, extra = divmod(channels, block * block)
    if not equal(extra, 0):
        raise SkeletonError(f"{channels} channels do not divide into blocks of {block} by {block}")
    shape = (batch, depth, height * block, width * block)
    if depth_first:
        return _rearrange(x, (batch, block, block, depth, height, width), (0, 3, 4, 1, 5, 2), shape)
    return _rearrange(x, (batch, depth, block, block, height, width), (0, 1, 4, 2, 5, 3), shape)


@operator("SpaceToDepth")
def space_to_depth(call: Call) -> Value:
    x, block, depth_first = _read_blocks(call, modes_since=28)
    batch, channels, height, width = x.shape
    if not (is_multiple(height, block) and is_multiple(width, block)):
        raise SkeletonError(f"an image of {height} by {width} does not divide into blocks of {block}")
    rows = height // block
    columns = width // block
    order = (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4)
    shape = (batch, channels * block * block, rows, columns)
    return _rearrange(x, (batch, channels, rows, block, columns, block), order, shape)


def _read_blocks(call: Call, modes_since: int) -> tuple[Value, int, bool]:
    """Takes the input and the block size, and returns them with whether the mode is DCR (depth first)."""
    x = call.input(0)
    block = call.integer("blocksize")
    if x.rank != 4:
        raise SkeletonError(f"the input must have 4 axes, and has shape {list(x.shape)}")
    if block < 1:
        raise SkeletonError(f"blocksize must be positive, not {block}")
    return x, block, call.opset < modes_since or call.choice("mode", "DCR", "CRD") == "DCR"


def _rearrange(x: Value, cut: Shape, order: Shape, shape: Shape) -> Value:
    """Reshapes `x` to `cut`, transposes it by `order`, and reshapes the result to `shape`."""
    return views.reshape(views.transpose(views.reshape(x, cut), order), shape)
