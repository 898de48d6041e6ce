"""Draws nodes whose sizes the graph computes, and windows with every kind of padding. Each reads `x`."""

import numpy as np


def computed_size(g):
    """A list of one size, from the shape of any tensor by a little arithmetic."""
    source = g.pick([each for each in g.tensors if each.rank])
    shape = g.add("Shape", source)
    size = shape and g.add("Gather", shape, g.fixed([g.between(0, source.rank - 1)]))
    for _ in range(g.between(0, 2)):
        op = g.pick(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"])
        size = size and (g.add(op, size, g.fixed([g.between(1, 3)])) or size)
    return size or g.fixed([2])


def with_computed_size(g, sizes, place):
    parts = [
        computed_size(g) if position == place else g.fixed([size]) for position, size in enumerate(sizes)
    ]
    return g.add("Concat", *parts, axis=0)


def _add(g, op, *inputs, **attributes):
    return g.add(op, *inputs, **attributes) if all(inputs) else None


def take_slice(g, x):
    ends = [g.pick([computed_size(g), g.fixed([g.pick([-99, -1, 0, 1, 99])])]) for _ in range(2)]
    ends = [g.add("Neg", end) if g.chance(0.2) else end for end in ends]
    _add(g, "Slice", x, *ends, g.fixed([g.axis(x.rank)]), g.fixed([g.pick([1, 1, 2, -1, -2])]))


def pad(g, x):
    pads = with_computed_size(g, [0] * 2 * x.rank, g.between(0, 2 * x.rank - 1))
    _add(g, "Pad", x, pads, mode=g.pick(["constant", "edge", "reflect", "wrap"]))


def repeat(g, x):
    if g.chance():
        _add(g, "Tile", x, with_computed_size(g, [1] * x.rank, g.between(0, x.rank - 1)))
    else:
        _add(g, "Expand", x, with_computed_size(g, [1] * (x.rank + 1), g.between(0, x.rank)))


def reshape(g, x):
    _add(g, "Reshape", x, with_computed_size(g, [-1, -1], g.between(0, 1)), allowzero=g.flag(14))


def count(g, x):
    limit = g.add("Reshape", computed_size(g), g.fixed([]))
    _add(g, "Range", g.fixed(g.between(0, 2)), limit, g.fixed(g.pick([1, 2, -1])))


def top_k(g, x):
    if x.exact:
        g.add("TopK", x, computed_size(g), axis=g.axis(x.rank), outputs=2)


def by_data(g, x):
    if not x.exact:
        return
    if g.chance():
        g.add("NonZero", x)
    else:
        axis = g.axis(x.rank)
        g.add("Compress", x, g.data(g.random(x.shape[axis], bool)), axis=axis)


def resize(g, x):
    if x.dtype != np.float32 or x.rank != 4 or g.opset < 13:
        return
    transform = g.pick(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
    options = {"mode": g.pick(["nearest", "linear", "cubic"]), "coordinate_transformation_mode": transform}
    if g.chance():
        scales = [1, 1, *(g.pick([0.3, 0.5, 0.7, 1, 1.1, 1.5, 2]) for _ in range(2))]
        g.add("Resize", x, None, g.fixed(scales, np.float32), rounds=True, **options)
        return
    leading = _add(g, "Slice", g.add("Shape", x), g.fixed([0]), g.fixed([2]))
    if sizes := _add(g, "Concat", leading, computed_size(g), computed_size(g), axis=0):
        g.add("Resize", x, None, None, sizes, rounds=True, **options)


def window(g, x):
    if x.rank < 3 or x.dtype != np.float32:
        return
    op = g.pick(["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
    sizes = [g.between(1, 3) for _ in x.shape[2:]]
    options = {
        "kernel_shape": sizes,
        "strides": [g.between(1, size + (op == "ConvTranspose")) for size in sizes],
    }
    if g.chance(0.3):
        options["auto_pad"] = g.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        options["pads"] = [g.between(0, size - 1) for size in sizes * 2]
        options["dilations"] = g.pick([None, [g.between(1, 2) for _ in sizes]])
    if op.endswith("Pool"):
        ceil = g.flag(10) if "pads" in options else None
        g.add(op, x, ceil_mode=ceil, rounds=op != "MaxPool", **options)
    else:
        leading = (2, x.shape[1]) if op == "Conv" else (x.shape[1], 2)
        g.add(op, x, g.data(g.random((*leading, *sizes), x.dtype)), **options)


DRAWS = (take_slice, pad, repeat, reshape, count, top_k, by_data, resize, resize, window, window, window)
