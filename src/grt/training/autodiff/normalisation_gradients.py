"""Holds the gradient rules of the normalisations that compute the same in training as in inference.

Each rule computes the statistics again, which costs less than storing the normalised tensor.
"""

import math
from collections.abc import Sequence

from gpustack.compiler.call import one_axis
from grt.training.autodiff.forward_node import ForwardNode, Gradients, Rule
from grt.training.autodiff.symbols import Symbol


def _normalisation(
    node: ForwardNode, x: Symbol, scale: Symbol, g: Symbol, axes: Sequence[int], centred: bool = True
) -> tuple[Symbol, Symbol]:
    """Returns the gradients of `x` and of `scale`, where `x` is normalised over `axes` and then scaled."""
    count = math.prod(x.shape[axis] for axis in axes)
    # The compiler stores a tensor that has several readers. Each use is written anew so that it is fused.
    mean = x.sum(axes) / count if centred else None

    def deviation() -> Symbol:
        return x - mean if mean else x

    variance = (deviation() * deviation()).sum(axes) / count
    inverse = (variance + node.call.number("epsilon", 1e-5)).op("Sqrt").op("Reciprocal")
    slope = (g * scale * deviation()).sum(axes) * (inverse * inverse / count)
    of_x = g * scale - deviation() * slope
    if centred:
        of_x = of_x - (g * scale).sum(axes) / count
    return of_x * inverse, (g * deviation() * inverse).summed_to(scale.shape)


def _over_last_axes(node: ForwardNode, g: Symbol) -> Gradients:
    axes = list(range(one_axis(node.call.integer("axis", -1), g.rank), g.rank))
    centred = node.op == "LayerNormalization"
    bias = node.optional(2)
    return [*_normalisation(node, node.x, node.input(1), g, axes, centred), bias and g.summed_to(bias.shape)]


def _over_groups(node: ForwardNode, g: Symbol) -> Gradients:
    """An InstanceNormalization has a group for each channel. Before opset 21, a group has one scale."""
    batch, channels, *rest = g.shape
    groups = node.call.integer("num_groups", channels)
    grouped = (batch, groups, channels // groups, math.prod(rest))
    scale, g = node.input(1).reshape(groups, node.input(1).count // groups, 1), g.reshape(*grouped)
    of_x, of_scale = _normalisation(node, node.x.reshape(*grouped), scale, g, [2, 3])
    return [
        of_x.reshape(*node.x.shape),
        of_scale.reshape(scale.count),
        g.summed_to(scale.shape).reshape(scale.count),
    ]


def _standardised(node: ForwardNode, g: Symbol) -> Gradients:
    """Returns MeanVarianceNormalization's gradient. Its epsilon is added after the root is taken."""
    x, y, listed = node.x, node.y, node.call.integers("axes")
    axes = sorted(
        one_axis(axis, x.rank) for axis in ((0, 2, 3) if listed is None else listed or range(x.rank))
    )
    count = math.prod(x.shape[axis] for axis in axes)
    centred = x - x.sum(axes) / count
    deviation = ((centred * centred).sum(axes) / count).op("Sqrt")
    slope = (deviation > 0).where((g * y).sum(axes) / count / deviation)
    return [(g - g.sum(axes) / count) / (deviation + node.call.number("epsilon", 1e-9)) - y * slope]


def _unit_length(node: ForwardNode, g: Symbol) -> Gradients:
    x, y, axes = node.x, node.y, [one_axis(node.call.integer("axis", -1), g.rank)]
    if node.call.integer("p", 2) == 1:
        norm, direction = x.op("Abs").sum(axes), x.op("Sign")
    else:
        norm, direction = (x * x).sum(axes).op("Sqrt"), y
    return [(g - direction * (g * y).sum(axes)) / (norm > 0).where(norm, 1)]


RULES: dict[str, Rule] = {
    "LayerNormalization": _over_last_axes,
    "RMSNormalization": _over_last_axes,
    "GroupNormalization": _over_groups,
    "InstanceNormalization": _over_groups,
    "MeanVarianceNormalization": _standardised,
    "LpNormalization": _unit_length,
}
