"""Holds the gradient rules of the operators that select or repeat elements, such as an embedding's Gather.

The gradient of a selection is scattered into zeros, and added up where an index repeats. So the work follows
the number of indices, and not that number times the size of a vocabulary.
"""

import math

import numpy as np

from gpustack.compiler.call import one_axis
from grt.training.autodiff.forward_node import ForwardNode, Gradients, Rule
from grt.training.autodiff.symbols import Symbol


def _gather(node: ForwardNode, g: Symbol) -> Gradients:
    x, indices = node.x, node.input(1).cast("int64")
    axis = one_axis(node.call.integer("axis", 0), x.rank)
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    rows = g.reshape(before, indices.count, after).swap(0, 1).reshape(indices.count, before * after)
    table = g.zeros((x.shape[axis], before * after))
    table = table.op("ScatterND", indices.reshape(indices.count, 1), rows, reduction="add")
    return [table.reshape(x.shape[axis], before, after).swap(0, 1).reshape(*x.shape)]


def _gather_elements(node: ForwardNode, g: Symbol) -> Gradients:
    axis = node.call.integer("axis", 0)
    return [g.zeros(node.x.shape).op("ScatterElements", node.input(1), g, axis=axis, reduction="add")]


def _gather_nd(node: ForwardNode, g: Symbol) -> Gradients:
    x, indices = node.x, node.input(1).cast("int64")
    shared = node.call.integer("batch_dims", 0)
    shape = (math.prod(x.shape[:shared]), *x.shape[shared:])
    tuples = indices.reshape(math.prod(indices.shape[:-1]), indices.shape[-1])
    # ScatterND has no batch axes, so each tuple starts with the number of its batch.
    numbers = np.arange(shape[0]).repeat(tuples.shape[0] // shape[0]).reshape(-1, 1)
    tuples = g.indices(numbers).op("Concat", tuples, axis=1)
    updates = g.reshape(tuples.shape[0], *shape[tuples.shape[1] :])
    return [g.zeros(shape).op("ScatterND", tuples, updates, reduction="add").reshape(*x.shape)]


def _tile(node: ForwardNode, g: Symbol) -> Gradients:
    for axis, size in enumerate(node.x.shape):
        if g.shape[axis] != size:
            before, after = g.shape[:axis], g.shape[axis + 1 :]
            repeats = g.reshape(math.prod(before), g.shape[axis] // size, size * math.prod(after))
            g = repeats.sum([1]).reshape(*before, size, *after)
    return [g]


def _running_sum(node: ForwardNode, g: Symbol) -> Gradients:
    axis = node.call.integer_list("axis", 1) or ()
    exclusive, reverse = node.call.flag("exclusive"), node.call.flag("reverse")
    return [g.op("CumSum", axis, exclusive=int(exclusive), reverse=int(not reverse))]


def _running_product(node: ForwardNode, g: Symbol) -> Gradients:
    """Dividing by each element would give NaN at a zero. After a first zero, no element has any effect."""
    axis = node.call.integer_list("axis", 1) or ()
    exclusive, reverse = node.call.flag("exclusive"), node.call.flag("reverse")
    zero = node.x.op("Equal", 0)
    zeros_before = zero.cast(g.dtype).op("CumSum", axis, exclusive=1, reverse=int(reverse))
    factors = zero.op("And", zeros_before < 1).where(1, node.x)
    before_zero, at_zero = (
        (g * products).op("CumSum", axis, exclusive=int(exclusive), reverse=int(not reverse))
        for products in (node.y, node.applied_to(factors))
    )
    return [(zeros_before < 1).where(zero.where(at_zero, before_zero / factors))]


RULES: dict[str, Rule] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Expand": lambda node, g: [g.summed_to(node.x.shape)],
    "Tile": _tile,
    "Trilu": lambda node, g: [node.applied_to(g)],
    "CumSum": _running_sum,
    "CumProd": _running_product,
}
