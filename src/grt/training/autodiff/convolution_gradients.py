"""Holds the gradient rules of convolutions and pools. In each, `g` is the gradient of the node's result."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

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
    x, filters, groups = node.x, node.input(1), node.call.integer("group", 1)
    axes = convolution_axes(node.call, x.edge.tensor, filters.shape)
    # The pads hide what lies before the images and after them. Where no window reached, zeros are added.
    excess = [
        _reach(axis, count) - axis.before - axis.length for axis, count in zip(axes, g.shape[2:], strict=True)
    ]
    back = g.op(
        "ConvTranspose",
        filters,
        group=groups,
        strides=tuple(axis.stride for axis in axes),
        dilations=tuple(axis.dilation for axis in axes),
        pads=(*(max(0, axis.before) for axis in axes), *(max(0, each) for each in excess)),
        output_padding=tuple(max(0, -each) for each in excess),
    ).framed([max(0, -axis.before) for axis in axes], x.shape[2:])
    return [back, _filter_gradient(x, g, axes, groups), _bias_gradient(g)]


def transposed_convolution(node: ForwardNode, g: Symbol) -> list[Symbol]:
    x, filters, groups = node.x, node.input(1), node.call.integer("group", 1)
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
    return (positions - 1) * axis.stride + axis.span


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
    y = x.select(dict(enumerate(used, 2))).op(
        "Conv",
        filters,
        group=groups,
        strides=tuple(axis.stride for axis in axes),
        dilations=tuple(axis.dilation for axis in axes),
        pads=(*(max(0, axis.before) for axis in axes), *after),
    )
    return y.select(dict(enumerate(map(range, positions), 2)))


def _filter_gradient(x: Symbol, g: Symbol, axes: Sequence[SlidingAxis], groups: int) -> Symbol:
    """Returns the filters' gradient.

    That is a convolution in which examples and channels change places, and so do strides and dilations.
    """
    batch, channels, *lengths = x.shape
    images = x.reshape(batch, groups, channels // groups, *lengths).swap(0, 2) if groups > 1 else x.swap(0, 1)
    images = images.reshape(channels // groups, groups * batch, *lengths)
    turned = [
        axis._replace(size=count, stride=axis.dilation, dilation=axis.stride)
        for axis, count in zip(axes, g.shape[2:], strict=True)
    ]
    return _convolve(images, g.swap(0, 1), turned, groups, [axis.size for axis in axes]).swap(0, 1)


def global_average(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return [(g / math.prod(node.x.shape[2:])).expand(node.x.shape)]


def global_maximum(node: ForwardNode, g: Symbol) -> list[Symbol]:
    """Returns GlobalMaxPool's gradient. The first of several equal maxima gets all of it, as in `maximum`."""
    lengths = node.x.shape[2:]
    places = g.constant(np.arange(math.prod(lengths)).reshape(lengths))
    first = node.x.op("Equal", node.y).choose(places, math.inf).op("ReduceMin", range(2, g.rank))
    return [places.op("Equal", first).choose(g)]


def _pool_axes(node: ForwardNode) -> list[SlidingAxis]:
    axes = pool_windows(node.call, node.op, node.x.edge.tensor).axes
    if math.prod(axis.size for axis in axes) > MAX_POOL_TAPS:
        raise UnsupportedOperator(
            f"a window of over {MAX_POOL_TAPS} elements cannot be trained; use a global pool"
        )
    return [
        axis._replace(stride=axis.span) if count == 1 else axis
        for axis, count in zip(axes, node.y.shape[2:], strict=True)
    ]


def maximum(node: ForwardNode, g: Symbol) -> list[Symbol]:
    axes, positions = _pool_axes(node), g.shape[2:]
    padded = node.x.framed([axis.before for axis in axes], list(map(_reach, axes, positions)), -math.inf)
    winner = g.constant(-1)  # the number of the first tap that holds the maximum
    for number, tap in reversed(list(enumerate(np.ndindex(*(axis.size for axis in axes))))):
        ranges = (
            range(at * axis.dilation, at * axis.dilation + (count - 1) * axis.stride + 1, axis.stride)
            for at, axis, count in zip(tap, axes, positions, strict=True)
        )
        winner = padded.select(dict(enumerate(ranges, 2))).op("Equal", node.y).choose(number, winner)
    return [
        _spread(axes, [g, winner], lambda taps, g, winner: winner.op("Equal", g.constant(taps)).choose(g))
    ]


def average(node: ForwardNode, g: Symbol) -> list[Symbol]:
    axes, counts_pads = _pool_axes(node), node.call.flag("count_include_pad")
    divisors = np.ones(())
    for axis, count in zip(axes, g.shape[2:], strict=True):
        places = np.add.outer(np.arange(count) * axis.stride, np.arange(axis.size) * axis.dilation)
        end = axis.before + axis.length
        counted = places < end + axis.after if counts_pads else (axis.before <= places) & (places < end)
        divisors = np.multiply.outer(divisors, counted.sum(1))
    return [_spread(axes, [g / g.constant(divisors)], lambda taps, share: share * g.constant(taps >= 0))]


def _spread(axes: Sequence[SlidingAxis], given: Sequence[Symbol], share: Callable[..., Symbol]) -> Symbol:
    """Adds up, for each element of a pool's input, its share of every window that holds it.

    The input is seen as blocks of one stride, and a window covers a few neighbouring blocks. `share` gets
    the number of the tap at each place in a block, and the given tensors at that block's window. All is
    done with the channels last, which is how the GPU lays images out.
    """
    batch, channels, *positions = given[0].shape
    covered = [-(-axis.span // axis.stride) for axis in axes]
    blocks = [count + each - 1 for count, each in zip(positions, covered, strict=True)]
    lengths = [count + each - 1 for count, each in zip(blocks, covered, strict=True)]
    padded = [each.framed([each - 1 for each in covered], lengths) for each in given]
    last, apart = (0, *range(2, 2 + len(axes)), 1), [size for count in blocks for size in (count, 1)]
    shares = []
    for offsets in itertools.product(*map(range, covered)):
        starts = (each - 1 - offset for each, offset in zip(covered, offsets, strict=True))
        ranges = dict(enumerate((range(at, at + count) for at, count in zip(starts, blocks, strict=True)), 2))
        moved = [each.select(ranges).transpose(*last).reshape(batch, *apart, channels) for each in padded]
        shares.append(share(_tap_numbers(axes, offsets), *moved))
    total = functools.reduce(operator.add, shares)
    images = total.reshape(
        batch, *(count * axis.stride for count, axis in zip(blocks, axes, strict=True)), channels
    )
    images = images.transpose(*map(last.index, range(len(last))))
    return images.framed([-axis.before for axis in axes], [axis.length for axis in axes])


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
    "GlobalAveragePool": global_average,
    "GlobalMaxPool": global_maximum,
    "MaxPool": maximum,
    "AveragePool": average,
}
