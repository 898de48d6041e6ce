"""Operators that read or change a shape, and compute nothing."""

import math

from gpustack.compiler import views
from gpustack.compiler.call import Call, distinct_axes, one_axis, required
from gpustack.compiler.ir import Value, constant
from gpustack.compiler.table import operator
from gpustack.skeleton import SkeletonError


@operator("Shape")
def shape_of(call: Call) -> Value:
    sizes = call.input(0).shape
    if call.opset >= 15:
        sizes = sizes[call.integer("start", 0) : call.integer("end", len(sizes))]
    if not sizes:
        return constant("int64", 0, (0,))
    return views.concatenate([constant("int64", size, (1,)) for size in sizes], 0)


@operator("Reshape", structural=(1,))
def reshape(call: Call) -> Value:
    x = call.input(0)
    sizes = list(required("shape", call.integer_list("shape", 1)))
    if not call.flag("allowzero", since=14):
        if 0 in sizes[x.rank :]:
            raise SkeletonError(f"a 0 in the new shape copies an axis that {list(x.shape)} does not have")
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if sizes.count(-1) == 1:
        others = -math.prod(sizes)
        if others <= 0 or x.count % others:
            raise SkeletonError(f"shape {list(x.shape)} cannot be reshaped to {sizes}")
        sizes[sizes.index(-1)] = x.count // others
    return views.reshape(x, tuple(sizes))


@operator("Flatten")
def flatten(call: Call) -> Value:
    x, axis = call.input(0), call.integer("axis", 1)
    if axis != x.rank:
        axis = one_axis(axis, x.rank)
    return views.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", structural=(1,))
def squeeze(call: Call) -> Value:
    x = call.input(0)
    listed = call.integer_list("axes", 1, since=13)
    axes = distinct_axes(listed or [axis for axis, size in enumerate(x.shape) if size == 1], x.rank)
    if any(x.shape[axis] != 1 for axis in axes):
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
