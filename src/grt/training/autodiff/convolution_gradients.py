"""Holds the gradient rules of convolutions, pools and LRN, which `backward` looks up in `RULES`.

In each rule, `g` is the gradient of the node's result. Images have the shape (batch, channels, *spatial), and
a `SlidingAxis` tells how the window moves along one spatial axis. A *tap* is one element of the window.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from gpustack.compiler.operators.convolution import convolution_axes, kept_ranges
from gpustack.compiler.operators.pooling import pool_windows
from gpustack.compiler.operators.sliding_window import SlidingAxis, read_axes
from gpustack.skeleton import UnsupportedOperator
from grt.training.autodiff.forward_node import ForwardNode, Rule
from grt.training.autodiff.symbols import Symbol

MAX_POOL_TAPS = 1024


def convolution(node: ForwardNode, g: Symbol) -> list[Symbol]:
    x, filters = node.x, node.input(1)
    groups = node.call.integer("group", 1)
    axes = convolution_axes(node.call, x.edge.tensor, filters.shape)
    # `excess` is how far the last window passes the end of the images. The pads crop that much, and the
    # padding at the start. If it is negative, no window reached the end, and zeros are added there.
    excess = [
        _reach(axis, count) - axis.before - axis.length for axis, count in zip(axes, g.shape[2:], strict=True)
    ]
    x_gradient = g.op(
        "ConvTranspose",
        filters,
        group=groups,
        strides=tuple(axis.stride for axis in axes),
        dilations=tuple(axis.dilation for axis in axes),
        pads=(*(max(0, axis.before) for axis in axes), *(max(0, amount) for amount in excess)),
        output_padding=tuple(max(0, -amount) for amount in excess),
    ).pad_to([max(0, -axis.before) for axis in axes], x.shape[2:])
    return [x_gradient, _filter_gradient(x, g, axes, groups), _bias_gradient(g)]


def transposed_convolution(node: ForwardNode, g: Symbol) -> list[Symbol]:
    x, filters = node.x, node.input(1)
    groups = node.call.integer("group", 1)
    given, padding = read_axes(node.call, x.edge.tensor, filters.shape[2:], node.call.integers("dilations"))
    kept = kept_ranges(node.call, given, padding)
    axes = [
        axis._replace(length=len(part), before=part.start) for axis, part in zip(given, kept, strict=True)
    ]
    return [
        _convolve(g, filters, axes, groups, x.shape[2:]),
        _filter_gradient(g, x, axes, groups),
        _bias_gradient(g),
    ]


def _reach(axis: SlidingAxis, positions: int) -> int:
    """Returns the length that the window covers in this many positions."""
    return (positions - 1) * axis.stride + axis.span


def _select_spatial(images: Symbol, ranges: Iterable[range]) -> Symbol:
    """Slices each spatial axis to its range."""
    return images.select(dict(enumerate(ranges, start=2)))


def _bias_gradient(g: Symbol) -> Symbol:
    return g.sum([0, *range(2, g.rank)]).reshape(g.shape[1])


def _convolve(
    x: Symbol, filters: Symbol, axes: Sequence[SlidingAxis], groups: int, positions: Sequence[int]
) -> Symbol:
    """Convolves at exactly this many positions, and pads the images at their ends as that requires."""
    used = [
        range(max(0, -axis.before), min(axis.length, max(1, _reach(axis, count) - axis.before)))
        for axis, count in zip(axes, positions, strict=True)
    ]
    after = [
        max(0, _reach(axis, count) - axis.before - part.stop)
        for axis, count, part in zip(axes, positions, used, strict=True)
    ]
    y = _select_spatial(x, used).op(
        "Conv",
        filters,
        group=groups,
        strides=tuple(axis.stride for axis in axes),
        dilations=tuple(axis.dilation for axis in axes),
        pads=(*(max(0, axis.before) for axis in axes), *after),
    )
    return _select_spatial(y, map(range, positions))


def _filter_gradient(x: Symbol, g: Symbol, axes: Sequence[SlidingAxis], groups: int) -> Symbol:
    """Returns the filters' gradient.

    That is a convolution in which examples and channels change places, and so do strides and dilations.
    """
    batch, channels, *lengths = x.shape
    images = x.reshape(batch, groups, channels // groups, *lengths).swap(0, 2) if groups > 1 else x.swap(0, 1)
    images = images.reshape(channels // groups, groups * batch, *lengths)
    exchanged = [
        axis._replace(size=count, stride=axis.dilation, dilation=axis.stride)
        for axis, count in zip(axes, g.shape[2:], strict=True)
    ]
    return _convolve(images, g.swap(0, 1), exchanged, groups, [axis.size for axis in axes]).swap(0, 1)


def global_average_pool(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return [(g / math.prod(node.x.shape[2:])).expand(node.x.shape)]


def global_max_pool(node: ForwardNode, g: Symbol) -> list[Symbol]:
    """Returns GlobalMaxPool's gradient. The first of several equal maxima gets all of it."""
    lengths = node.x.shape[2:]
    places = g.constant(np.arange(math.prod(lengths)).reshape(lengths))
    first = node.x.op("Equal", node.y).where(places, math.inf).op("ReduceMin", range(2, g.rank))
    return [places.op("Equal", first).where(g)]


def _pool_axes(node: ForwardNode) -> list[SlidingAxis]:
    """Returns a pool's axes. Where the window has only one position, the stride is set to its span."""
    axes = pool_windows(node.call, node.op, node.x.edge.tensor).axes
    if math.prod(axis.size for axis in axes) > MAX_POOL_TAPS:
        raise UnsupportedOperator(
            f"a window of over {MAX_POOL_TAPS} elements cannot be trained; use a global pool"
        )
    return [
        axis._replace(stride=axis.span) if count == 1 else axis
        for axis, count in zip(axes, node.y.shape[2:], strict=True)
    ]


def max_pool(node: ForwardNode, g: Symbol) -> list[Symbol]:
    """Returns MaxPool's gradient. In each window, the first of several equal maxima gets all of it."""
    axes, positions = _pool_axes(node), g.shape[2:]
    padded = node.x.pad_to([axis.before for axis in axes], list(map(_reach, axes, positions)), -math.inf)
    taps = list(np.ndindex(*(axis.size for axis in axes)))
    winner = g.constant(-1)  # the number of the first tap that holds the maximum
    for number in reversed(range(len(taps))):
        ranges = []
        for index, axis, count in zip(taps[number], axes, positions, strict=True):
            start = index * axis.dilation
            ranges.append(range(start, start + (count - 1) * axis.stride + 1, axis.stride))
        winner = _select_spatial(padded, ranges).op("Equal", node.y).where(number, winner)

    def share(tap_numbers: NDArray[np.float64], g: Symbol, winner: Symbol) -> Symbol:
        return winner.op("Equal", g.constant(tap_numbers)).where(g)

    return [_spread(axes, [g, winner], share)]


def average_pool(node: ForwardNode, g: Symbol) -> list[Symbol]:
    """Returns AveragePool's gradient, which each window shares equally among the elements that it counts."""
    axes = _pool_axes(node)
    counts_pads = node.call.flag("count_include_pad")
    divisors = np.ones(())
    for axis, count in zip(axes, g.shape[2:], strict=True):
        places = np.add.outer(np.arange(count) * axis.stride, np.arange(axis.size) * axis.dilation)
        end = axis.before + axis.length
        counted = places < end + axis.after if counts_pads else (axis.before <= places) & (places < end)
        divisors = np.multiply.outer(divisors, counted.sum(1))
    return [_spread(axes, [g / g.constant(divisors)], _equal_share)]


def lp_pool(node: ForwardNode, g: Symbol) -> list[Symbol]:
    """Returns the gradient of an LpPool or a GlobalLpPool, which is zero where the norm is."""
    p, x, y = node.call.integer("p", 2), node.x, node.y
    per_window = (y > 0).where(g / y.op("Pow", p - 1))
    if node.op == "LpPool":
        per_window = _spread(_pool_axes(node), [per_window], _equal_share)
    return [per_window * x.op("Sign") * x.op("Abs").op("Pow", p - 1)]


def local_response_normalization(node: ForwardNode, g: Symbol) -> list[Symbol]:
    x, size = node.x, node.call.integer("size")
    alpha, beta = node.call.number("alpha", 1e-4), node.call.number("beta", 0.75)

    def mean_around(values: Symbol, before: int) -> Symbol:
        """Averages each channel's `size` neighbours, of which `before` precede it."""
        rows = values.reshape(x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
        pads = (before, 0, size - 1 - before, 0)
        return rows.op("AveragePool", kernel_shape=(size, 1), pads=pads, count_include_pad=1).reshape(
            *x.shape
        )

    base = mean_around(x * x, (size - 1) // 2) * alpha + node.call.number("bias", 1.0)
    return [g / base.op("Pow", beta) - x * mean_around(g * node.y / base, size // 2) * (2 * alpha * beta)]


def _equal_share(tap_numbers: NDArray[np.float64], per_tap: Symbol) -> Symbol:
    return per_tap * per_tap.constant(tap_numbers >= 0)  # NaN compares as false


def _spread(
    axes: Sequence[SlidingAxis], per_window: Sequence[Symbol], share: Callable[..., Symbol]
) -> Symbol:
    """Adds up, for each element of a pool's input, its share of every window that holds it.

    The input is seen as blocks of one stride, and a window covers a few neighbouring blocks. The tensors in
    `per_window` have the shape of the pool's result. `share` gets the number of the tap at each place in a
    block, and those tensors at that block's window. All is done with the channels last, which is how the GPU
    lays images out.
    """
    batch, channels, *positions = per_window[0].shape
    # On each axis, a window covers its first block and this many more.
    overlaps = [(axis.span - 1) // axis.stride for axis in axes]
    blocks = [count + overlap for count, overlap in zip(positions, overlaps, strict=True)]
    lengths = [count + overlap for count, overlap in zip(blocks, overlaps, strict=True)]
    padded = [tensor.pad_to(overlaps, lengths) for tensor in per_window]
    channels_last = (0, *range(2, 2 + len(axes)), 1)
    # An axis of size 1 follows each axis of blocks, and broadcasts to the places in a block.
    by_block = [size for count in blocks for size in (count, 1)]
    shares = []
    for offsets in itertools.product(*(range(overlap + 1) for overlap in overlaps)):
        ranges = [
            range(overlap - offset, overlap - offset + count)
            for overlap, offset, count in zip(overlaps, offsets, blocks, strict=True)
        ]
        shifted = [
            _select_spatial(tensor, ranges).transpose(*channels_last).reshape(batch, *by_block, channels)
            for tensor in padded
        ]
        shares.append(share(_tap_numbers(axes, offsets), *shifted))
    total = functools.reduce(operator.add, shares)
    covered = [count * axis.stride for count, axis in zip(blocks, axes, strict=True)]
    channels_first = (0, len(axes) + 1, *range(1, len(axes) + 1))
    images = total.reshape(batch, *covered, channels).transpose(*channels_first)
    return images.pad_to([-axis.before for axis in axes], [axis.length for axis in axes])


def _tap_numbers(axes: Sequence[SlidingAxis], offsets: Sequence[int]) -> NDArray[np.float64]:
    """Returns the number of the window's tap at each place in a block, or NaN where it has none.

    The block lies `offsets` blocks after the window's first.
    """
    numbers = np.zeros(())
    for axis, offset in zip(axes, offsets, strict=True):
        tap, gap = np.divmod(offset * axis.stride + np.arange(axis.stride), axis.dilation)
        numbers = np.add.outer(numbers * axis.size, np.where((gap == 0) & (tap < axis.size), tap, np.nan))
    return numbers.reshape(*(size for axis in axes for size in (1, axis.stride)), 1)


RULES: dict[str, Rule] = {
    "Conv": convolution,
    "ConvTranspose": transposed_convolution,
    "GlobalAveragePool": global_average_pool,
    "GlobalMaxPool": global_max_pool,
    "MaxPool": max_pool,
    "AveragePool": average_pool,
    "LpPool": lp_pool,
    "GlobalLpPool": lp_pool,
    "LRN": local_response_normalization,
}
