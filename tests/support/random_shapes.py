"""Draws a node that moves elements, with random attributes. Each function adds one that reads `x`."""

import math

import numpy as np
from onnx import TensorProto, numpy_helper


def indices(g, shape, size, types=(np.int64, np.int32)):
    return g.data(g.rng.integers(-size if g.opset >= 11 else 0, size, shape).astype(g.pick(types)))


def small_shape(g, rank):
    return [g.between(1, 3) for _ in range(rank)]


def listed(g, op, x, name, values, since, **attributes):
    """A node whose list moved from an attribute to an input in opset `since`."""
    if g.opset < since:
        return g.add(op, x, **{name: values or None}, **attributes)
    return g.add(op, x, None if values is None else g.fixed(values), **attributes)


def reshape(g, op, x):
    left, sizes = x.array.size, []
    for _ in range(g.between(0, 3)):
        sizes.append(g.pick([size for size in range(1, left + 1) if left % size == 0] or [2]))
        left //= sizes[-1]
    copied = [0 if x.shape[axis : axis + 1] == (size,) else size for axis, size in enumerate(sizes)]
    g.add(op, x, g.fixed([*g.pick([sizes, copied]), -1]))


def flatten(g, op, x):
    g.add(op, x, axis=g.pick([x.rank, g.axis(x.rank)]))


def squeeze(g, op, x):
    listed(g, op, x, "axes", [axis for axis in g.axes(x.rank) if x.shape[axis] == 1] or None, 13)


def unsqueeze(g, op, x):
    listed(g, op, x, "axes", g.rng.permutation(x.rank + 2)[:2].tolist(), 13)


def transpose(g, op, x):
    g.add(op, x, perm=g.rng.permutation(x.rank).tolist() if x.rank and g.chance(0.8) else None)


def expand(g, op, x):
    sizes = [g.between(1, 3) if size == 1 else g.pick([1, size]) for size in (1, *x.shape)]
    g.add(op, x, g.fixed(sizes[g.between(0, 2) :]))


def tile(g, op, x):
    g.add(op, x, g.fixed([g.pick([1, 1, 1, 2, 3]) for _ in x.shape]))


def blocks(g, op, x):
    block = g.between(1, 3)
    repeats = [1, block * block, 1, 1] if op == "DepthToSpace" else [1, 1, block, block]
    mode = g.pick(["DCR", "CRD"]) if op == "DepthToSpace" and g.opset >= 11 else None
    if x.rank == 4:
        g.add(op, g.partner(np.multiply(x.shape, repeats), x.dtype), blocksize=block, mode=mode)


def like(g, op, x):
    """A tensor made from nothing but the shape of `x`."""
    if op == "EyeLike":
        g.add(op, x, k=g.between(-3, 3), dtype=g.pick([None, TensorProto.FLOAT, TensorProto.INT64]))
    elif op != "ConstantOfShape":
        g.add(op, x)
    elif shape := g.add("Shape", x):
        g.add(op, shape, value=g.pick([None, numpy_helper.from_array(g.random(1, x.dtype))]))


def number_range(g, op, x):
    start, limit, delta = g.random(3, x.dtype)
    g.add(op, *(g.fixed(each, x.dtype) for each in (start, limit * 3, delta)))


def concat(g, op, x):
    axis, parts = g.axis(x.rank), [x]
    for _ in range(g.between(0, 3)):
        shape = list(x.shape)
        shape[axis] = g.pick([shape[axis], g.between(0, 2)])
        parts.insert(g.between(0, len(parts)), g.partner(shape, x.dtype))
    g.add(op, *parts, axis=axis)


def split(g, op, x):
    axis, parts = g.axis(x.rank), g.between(1, 3)
    if g.chance():
        cuts = np.sort(g.rng.integers(0, x.shape[axis] + 1, parts - 1))
        sizes = np.diff([0, *cuts, x.shape[axis]]).astype(int).tolist()
        listed(g, op, x, "split", sizes, 13, axis=axis, outputs=parts)
    else:
        g.add(op, x, axis=axis, outputs=parts, num_outputs=parts if g.opset >= 18 else None)


def take_slice(g, op, x):
    axes = g.axes(x.rank)
    steps = [g.pick([1, 1, 2, -1, -2]) if g.opset >= 10 else 1 for _ in axes]
    starts = [g.between(-x.shape[axis] - 1, max(x.shape[axis] - 1, 0)) for axis in axes]
    ends = [g.pick([99 * step, 99 * step, 2**63 - 1, 2**31 - 1, g.between(-5, 5)]) for step in steps]
    if g.opset < 10:
        g.add(op, x, starts=starts, ends=ends, axes=axes)
    else:
        g.add(op, x, *map(g.fixed, (starts, ends, axes, steps)))


def pad(g, op, x):
    mode = g.pick(["constant", "constant", "reflect", "edge", "wrap"][: 5 if g.opset >= 19 else 4])
    axes = g.axes(x.rank) if g.opset >= 18 and g.chance() else None
    margins = []
    for size in [x.shape[axis] for axis in axes or range(x.rank)]:
        crop = g.between(0, 1) if size > 2 else 0
        most = max(size - crop - 1, 0) if mode == "reflect" else 3
        margins.append(g.rng.permutation([-crop or g.between(0, most), g.between(0, most)]).tolist())
    pads = [margin[side] for side in (0, 1) for margin in margins]
    if g.opset < 11:
        g.add(op, x, pads=pads, mode=mode, value=g.pick([None, 1.5]))
    else:
        filler = g.partner(g.pick([(), (1,)]), x.dtype) if g.chance() else None
        g.add(op, x, g.fixed(pads), filler, axes and g.fixed(axes), mode=mode)


def center_crop_pad(g, op, x):
    axes = g.pick([None, g.axes(x.rank)])
    g.add(op, x, g.fixed([g.between(1, 6) for _ in axes or x.shape]), axes=axes)


def trilu(g, op, x):
    g.add(op, x, g.pick([None, g.data(np.int64(g.between(-4, 4)))]), upper=g.flag())


def one_hot(g, op, x):
    values = g.data(g.random(2, g.pick([np.float32, np.int64, np.int32])))
    if x.dtype.kind == "i":
        g.add(op, x, g.fixed(g.between(1, 4), g.pick([x.dtype, np.float32])), values, axis=g.axis(x.rank + 1))


def by_mask(g, op, x):
    if op == "NonZero":
        g.add(op, g.fixed(x.array, x.dtype))
    else:
        axis = g.pick([None, g.axis(x.rank)])
        length = x.array.size if axis is None else x.shape[axis]
        g.add(op, x, g.fixed(g.random(max(length - g.between(0, 1), 0), bool), bool), axis=axis)


def gather(g, op, x):
    axis = g.axis(x.rank)
    g.add(op, x, indices(g, small_shape(g, g.between(0, 2)), x.shape[axis]), axis=axis)


def reduction(g):
    return g.pick([None, "add", "mul", "max", "min"][: 1 if g.opset < 16 else 3 if g.opset < 18 else 5])


def elements(g, op, x):
    axis = g.axis(x.rank)
    shape = [g.pick([size, g.between(1, size)]) for size in x.shape]
    shape[axis] = g.between(1, 5)
    where = indices(g, shape, x.shape[axis])
    if op == "GatherElements":
        g.add(op, x, where, axis=axis)
    else:
        g.add(op, x, where, g.partner(shape, x.dtype), axis=axis, reduction=reduction(g))


def coordinates(g, op, x):
    shared = g.between(0, x.rank - 1) if op == "GatherND" and g.opset >= 12 else 0
    end = g.between(shared + 1, x.rank)
    shape, sizes = [*x.shape[:shared], *small_shape(g, g.between(0, 2))], np.array(x.shape[shared:end])
    where = g.data(g.rng.integers(-sizes, sizes, [*shape, len(sizes)]))
    if op == "GatherND":
        g.add(op, x, where, batch_dims=shared or None)
    else:
        g.add(op, x, where, g.partner([*shape, *x.shape[end:]], x.dtype), reduction=reduction(g))


def tensor_scatter(g, op, x):
    axis, mode, shape = g.between(1, x.rank - 1), g.pick(["linear", "circular"]), list(x.shape)
    shape[axis] = g.between(1, shape[axis])
    starts = g.rng.integers(0, x.shape[axis] - shape[axis] + 1 if mode == "linear" else 20, shape[0])
    g.add(op, x, g.partner(shape, x.dtype), g.pick([None, g.data(starts)]), axis=axis, mode=mode)


def reverse_sequence(g, op, x):
    time = g.between(0, 1)
    lengths = g.rng.integers(1, x.shape[time] + 1, x.shape[1 - time])
    g.add(op, x, g.data(lengths), time_axis=time, batch_axis=1 - time)


def shape_arithmetic(g, op, x):
    """A Reshape to a shape that the graph works out, as exporters write it."""
    first = g.add("Gather", g.add("Shape", x), g.fixed([0]))
    if first and math.prod(x.shape):
        g.add("Reshape", x, g.add("Concat", g.fixed([-1]), first, axis=0))
