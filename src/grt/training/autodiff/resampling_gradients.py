"""Holds the gradient rules of Resize, Upsample, Pad and Compress, which resample one axis after another.

Along such an axis, each element of the result is a weighted sum of a few *taps* in the input, which are
constants. The gradient gathers along the transposed table, so that no two additions race for one element.
"""

import numpy as np
from numpy.typing import NDArray

from gpustack.compiler.call import one_axis, required
from gpustack.compiler.dtypes import BOOLEANS
from gpustack.compiler.ir import stored
from gpustack.compiler.operators.resize import axis_taps, read_resize, resampled_axes
from grt.training.autodiff.forward_node import ForwardNode, Rule
from grt.training.autodiff.symbols import Symbol


def _placed(g: Symbol, axis: int, start: int, length: int) -> Symbol:
    """Pads an axis with zeros to `length`, so that its first element comes to lie at `start`."""
    return g.pad_to([start, *[0] * (g.rank - axis - 1)], (length, *g.shape[axis + 1 :]))


def _spread_back(
    g: Symbol, axis: int, length: int, taps: NDArray[np.integer], weights: NDArray[np.floating] | float = 1.0
) -> Symbol:
    """Returns the gradient of an axis of `length`, given the taps [count, size] of the resampled one."""
    before, size, after = g.shape[:axis], g.shape[axis], g.shape[axis + 1 :]
    taps = np.atleast_2d(taps)
    weights = np.broadcast_to(weights, taps.shape)
    if not weights.any():
        return g.zeros((*before, length, *after))
    if np.array_equal(taps, [np.arange(length).repeat(size // length)]) and (weights == 1).all():
        return (
            g.reshape(*before, length, size // length, *after)
            .sum([axis + 1])
            .reshape(*before, length, *after)
        )

    # Taps of one element on the same source, as at an edge, are merged. The pairs come sorted by source.
    used = weights != 0
    pairs, pair_of_tap = np.unique((taps * size + np.arange(size))[used], return_inverse=True)
    sources, readers = np.divmod(pairs, size)
    start, count = int(sources[0]), int(sources[-1] - sources[0]) + 1
    rows = np.arange(len(pairs)) - np.searchsorted(sources, sources)
    table = np.zeros((rows.max() + 1, count), np.int64)
    factors = np.zeros(table.shape)
    table[rows, sources - start] = readers
    factors[rows, sources - start] = np.bincount(pair_of_tap, weights[used])
    gathered = g.op("Gather", g.indices(table), axis=axis)
    shares = g.constant(factors.reshape(table.shape + (1,) * len(after))).cast(g.dtype)
    summed = (gathered * shares).sum([axis])
    return _placed(summed.reshape(*before, count, *after), axis, start, length)


def resize(node: ForwardNode, g: Symbol) -> list[Symbol]:
    """Returns the gradient of a Resize or an Upsample, with the very taps that the compiler gives it."""
    x, axes, method = read_resize(node.call, node.op)
    for axis in reversed(resampled_axes(x, axes)):
        taps, weights = (
            g.builder.folder.evaluate_now(stored(table), "its taps") for table in axis_taps(axis, method)
        )
        g = _spread_back(g, axis.number, axis.length, taps, weights)
    return [g]


def pad(node: ForwardNode, g: Symbol) -> list[Symbol | None]:
    mode = node.call.choice("mode", "constant", "reflect", "edge", "wrap")
    amounts = required("pads", node.call.integer_list("pads", 1, since=11))
    listed = node.call.integer_list("axes", 3) if node.opset >= 18 else None
    axes = [axis % g.rank for axis in (range(g.rank) if listed is None else listed)]
    margins = dict(zip(axes, zip(amounts[: len(axes)], amounts[len(axes) :], strict=True), strict=True))
    starts = [margins.get(axis, (0, 0))[0] for axis in range(g.rank)]
    if mode == "constant":
        gradients: list[Symbol | None] = [g.pad_to([-start for start in starts], node.x.shape)]
        if node.needs_gradient(2):
            in_margins = g.zeros(node.x.shape).pad_to(starts, g.shape, 1)
            gradients += [None, (g * in_margins).sum(range(g.rank)).reshape(*node.input(2).shape)]
        return gradients
    for axis, (before, after) in margins.items():
        g = _fold_margins(g, axis, max(before, 0), max(after, 0), mode)
    return [g.pad_to([max(-start, 0) for start in starts], node.x.shape), None, None]


def _fold_margins(g: Symbol, axis: int, before: int, after: int, mode: str) -> Symbol:
    """Adds the gradient of the margins on one axis to that of the elements which they repeat."""
    size = g.shape[axis]
    length = size - before - after
    sources = np.pad(np.arange(length), (before, after), mode)  # type: ignore[call-overload]
    total = g.select({axis: range(before, before + length)})
    for margin in filter(None, (range(before), range(size - after, size))):
        total += _spread_back(g.select({axis: margin}), axis, length, sources[margin])
    return total


def center_crop_pad(node: ForwardNode, g: Symbol) -> list[Symbol]:
    growths = [size - length for size, length in zip(g.shape, node.x.shape, strict=True)]
    return [g.pad_to([-int(growth / 2) for growth in growths], node.x.shape)]  # An odd element is at the end.


def compress(node: ForwardNode, g: Symbol) -> list[Symbol]:
    condition = node.call.structural(1, BOOLEANS)
    flat = "axis" not in node.attributes
    axis = 0 if flat else one_axis(node.call.integer("axis"), g.rank)
    length = node.x.count if flat else node.x.shape[axis]
    kept = np.flatnonzero(condition.items[:length] if condition else ())
    return [_spread_back(g, axis, length, kept).reshape(*node.x.shape)]


RULES: dict[str, Rule] = {
    "Resize": resize,
    "Upsample": resize,
    "Pad": pad,
    "CenterCropPad": center_crop_pad,
    "Compress": compress,
}
