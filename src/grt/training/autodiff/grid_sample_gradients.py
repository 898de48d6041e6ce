"""Holds the gradient rule of GridSample, for both the image and the grid, as spatial transformers need.

A *tap* is an element of the image that a sample reads. The tables of taps have the shape
[batch, 1, *taps, points], with an axis of taps for each axis of the image.
"""

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from grt.training.autodiff.forward_node import ForwardNode, Gradients, Rule
from grt.training.autodiff.symbols import Symbol, concat

_SHARPNESS = -0.75  # the coefficient `a` of the cubic filter
_STEPS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}  # from the element below a sample


class _Taps(NamedTuple):
    """The taps along one axis of the image."""

    positions: Symbol  # as int64
    weights: Symbol
    slopes: Symbol  # of the weights, as the grid's value grows


def _filter(mode: str, offset: Symbol) -> tuple[Symbol, Symbol]:
    """Returns the weight of a tap that lies `offset` past the sample, and its slope as the sample moves."""
    distance, sign, a = offset.op("Abs"), (offset > 0).where(-1, 1), _SHARPNESS
    if mode == "nearest":
        return distance * 0 + 1, distance * 0
    if mode == "linear":
        return 1 - distance, -sign
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (distance - 1) * (distance - 2) * (distance - 2) * a
    near_slope = (distance * (3 * a + 6) - (2 * a + 6)) * distance
    far_slope = (distance - 2) * (distance * 3 - 4) * a
    return (distance > 1).where(far, near), (distance > 1).where(far_slope, near_slope) * sign


def _axis_taps(unit: Symbol, steps: Symbol, length: int, mode: str, padding: str, corners: bool) -> _Taps:
    """Returns the taps of the grid's values `unit`, which run from -1 to 1 over an axis of this length."""
    place = (unit + 1) / 2 * (length - 1) if corners else ((unit + 1) * length - 1) / 2
    positions = place.op("Round" if mode == "nearest" else "Floor") + steps
    weights, slopes = _filter(mode, positions - place)
    if padding == "zeros":
        inside = (positions > -1).op("And", positions < length)
        weights, slopes = inside.where(weights), inside.where(slopes)
    elif padding == "reflection":
        low, period = (0, max(2 * length - 2, 1)) if corners else (-0.5, 2 * length)
        positions = (positions - low - ((positions - low) / period).op("Round") * period).op("Abs") + low
    indices = unit.builder.cast((positions > 0).where(positions).op("Min", length - 1).edge, "int64")
    return _Taps(Symbol(unit.builder, indices), weights, slopes * ((length - corners) / 2))


def grid_sample(node: ForwardNode, g: Symbol) -> Gradients:
    mode = node.call.choice("mode", "linear", "bilinear", "nearest", "cubic", "bicubic").removeprefix("bi")
    padding = node.call.choice("padding_mode", "zeros", "border", "reflection")
    corners = node.call.flag("align_corners")
    (batch, channels, *lengths), points = node.x.shape, math.prod(g.shape[2:])
    rank, single = len(lengths), (1,) * len(lengths)
    grid = node.input(1).reshape(batch, points, rank)
    axes = []
    for axis, length in enumerate(lengths):  # The grid lists the last axis first.
        unit = grid.select({2: range(rank - 1 - axis, rank - axis)}).reshape(batch, 1, *single, points)
        steps = g.constant(np.reshape(_STEPS[mode], (-1, *single[axis:])))
        axes.append(_axis_taps(unit, steps, length, mode, padding, corners))

    offsets = axes[0].positions
    for taps, length in zip(axes[1:], lengths[1:], strict=True):
        offsets = offsets.op("Mul", length) + taps.positions
    every_tap = (batch, channels, *offsets.shape[2:])
    indices = offsets.reshape(batch, 1, -1).expand((batch, channels, offsets.count // batch))
    images = node.x.reshape(batch, channels, math.prod(lengths))
    g = g.reshape(batch, channels, *single, points)
    shares = functools.reduce(operator.mul, (taps.weights for taps in axes), g).reshape(*indices.shape)
    of_images = g.zeros(images.shape).op("ScatterElements", indices, shares, axis=2, reduction="add")

    of_weights = (images.op("GatherElements", indices, axis=2).reshape(*every_tap) * g).sum([1])
    of_grid = []
    for moved in reversed(axes):
        factors = (taps.slopes if taps is moved else taps.weights for taps in axes)
        total = functools.reduce(operator.mul, factors, of_weights).sum(range(2, 2 + rank))
        of_grid.append(total.reshape(batch, points, 1))
    return [of_images.reshape(*node.x.shape), concat(of_grid, 2).reshape(*node.input(1).shape)]


RULES: dict[str, Rule] = {"GridSample": grid_sample}
