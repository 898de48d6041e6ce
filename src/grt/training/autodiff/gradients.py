"""Holds the gradient rules of arithmetic, activations, products, reductions and rearrangements.

`backward` looks a rule up in `RULES`. It takes a node of the forward pass and `g`, the gradient of the node's
result, and returns the gradients of the node's inputs. `node.x` is the first input, and `node.y` the result.
"""

import itertools
import math
from collections.abc import Callable

from gpustack.compiler.call import one_axis
from gpustack.compiler.dtypes import LARGEST_FLOAT
from gpustack.compiler.operators.indexing import sliced
from grt.training.autodiff.forward_node import ForwardNode, Rule
from grt.training.autodiff.symbols import Symbol
from grt.training.wiring import RESHAPES


def _unbroadcast(node: ForwardNode, *gradients: Symbol) -> list[Symbol]:
    """Sums each input's gradient over the axes along which that input was broadcast."""
    return [gradient.summed_to(node.input(position).shape) for position, gradient in enumerate(gradients)]


def add(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return _unbroadcast(node, *(g for _ in node.inputs))


def subtract(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return _unbroadcast(node, g, -g)


def multiply(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return _unbroadcast(node, g * node.input(1), g * node.x)


def divide(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return _unbroadcast(node, g / node.input(1), -g * node.y / node.input(1))


def parametric_relu(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return _unbroadcast(node, (node.x > 0).where(g, g * node.input(1)), (node.x < 0).where(g * node.x))


def where(node: ForwardNode, g: Symbol) -> list[Symbol]:
    """Returns Where's gradients. The first only holds the place of the condition, which needs none."""
    return _unbroadcast(node, g, node.x.where(g), node.x.where(0, g))


def _between(x: Symbol, low: Symbol | float, high: Symbol | float) -> Symbol:
    return (x > low).op("And", x < high)


def _clip(node: ForwardNode, g: Symbol) -> Symbol:
    largest = LARGEST_FLOAT["float32"]
    low = node.optional(1) or node.call.number("min", -largest)
    high = node.optional(2) or node.call.number("max", largest)
    return _between(node.x, low, high).where(g)


def _hard_swish(node: ForwardNode, g: Symbol) -> Symbol:
    return (node.x < 3).where((node.x > -3).where(g * (node.x / 3 + 0.5)), g)


def _gelu(node: ForwardNode, g: Symbol) -> Symbol:
    x = node.x
    if node.call.choice("approximate", "none", "tanh") == "none":
        curve = (x * math.sqrt(0.5)).op("Erf")
        slope = (x * x * -0.5).op("Exp")
    else:
        curve = ((x * x * 0.044715 + 1) * x * math.sqrt(2 / math.pi)).op("Tanh")
        slope = (1 - curve * curve) * (x * x * (3 * 0.044715) + 1)
    return g * (curve + 1 + x * slope * math.sqrt(2 / math.pi)) * 0.5


def _swish(node: ForwardNode, g: Symbol) -> Symbol:
    alpha = node.call.number("alpha", 1.0)
    gate = (node.x * alpha).op("Sigmoid")
    swish = node.y if node.op == "Swish" else node.x * gate
    return g * (gate + swish * alpha * (1 - gate))


def gated_unit(node: ForwardNode, g: Symbol) -> list[Symbol]:
    """Returns the gradients of a GeGLU or a SwiGLU: an activation of the first input, times the second."""
    activation = _gelu if node.op == "GeGLU" else _swish
    return [activation(node, g * node.input(1)), node.x.op(node.op, g, **node.attributes)]


def softmax_axes(node: ForwardNode) -> list[int]:
    """Returns the axes that a softmax normalises over. Before opset 13, those are all from `axis` on."""
    axis = one_axis(node.call.integer("axis", -1 if node.opset >= 13 else 1), node.x.rank)
    return [axis] if node.opset >= 13 else list(range(axis, node.x.rank))


def _softmax(node: ForwardNode, g: Symbol) -> Symbol:
    y = node.y
    # A query that sees no key gives NaNs, which an exported attention replaces. They pass no gradient.
    if (kept := g.edge.node) and kept.op == "Where":
        condition = kept.edges()[0]
        if condition.node and condition.node.op == "IsNaN" and condition.node.edges() == [y.edge]:
            y = Symbol(g.builder, condition).where(0, y)
    return y * (g - (g * y).sum(softmax_axes(node)))


def _shared_by_extremes(x: Symbol, y: Symbol, g: Symbol, axes: list[int]) -> Symbol:
    chosen = x.op("Equal", y)
    return chosen.where(g / chosen.where(1).sum(axes))


def _product_of_others(x: Symbol, y: Symbol, g: Symbol, axes: list[int]) -> Symbol:
    """Dividing the product by each element would give NaN at a zero."""
    zero = x.op("Equal", 0)
    factors, zeros = zero.where(1, x), zero.cast(g.dtype)
    others = factors.op("ReduceProd", axes, noop_with_empty_axes=1) / factors
    return zeros.sum(axes).op("Equal", zeros).where(g * others)


# Each takes the input, and the result and its gradient with the reduced axes kept, and then those axes.
_REDUCTIONS: dict[str, Callable[[Symbol, Symbol, Symbol, list[int]], Symbol]] = {
    "ReduceSum": lambda x, y, g, axes: g.expand(x.shape),
    "ReduceMean": lambda x, y, g, axes: (g * (y.count / x.count)).expand(x.shape),
    "ReduceMax": _shared_by_extremes,
    "ReduceMin": _shared_by_extremes,
    "ReduceProd": _product_of_others,
    "ReduceSumSquare": lambda x, y, g, axes: g * 2 * x,
    "ReduceL1": lambda x, y, g, axes: g * x.op("Sign"),
    "ReduceL2": lambda x, y, g, axes: (y > 0).where(g / y) * x,
    "ReduceLogSum": lambda x, y, g, axes: (g / x.sum(axes)).expand(x.shape),
    "ReduceLogSumExp": lambda x, y, g, axes: g * (x - y).op("Exp"),
}


def _reduction(node: ForwardNode, g: Symbol) -> Symbol:
    x = node.x
    since = 13 if node.op == "ReduceSum" else 18  # the opset from which the axes are an input
    listed = node.call.integer_list("axes", 1, since)
    default = () if node.call.flag("noop_with_empty_axes", since=since) else range(x.rank)
    axes = {one_axis(axis, x.rank) for axis in listed or default}
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return _REDUCTIONS[node.op](x, node.y.reshape(*kept), g.reshape(*kept), sorted(axes))


def _transpose(node: ForwardNode, g: Symbol) -> Symbol:
    order = node.call.integers("perm") or tuple(reversed(range(g.rank)))
    return g.transpose(*map(order.index, range(g.rank)))


def _slice(node: ForwardNode, g: Symbol) -> Symbol:
    """Puts the gradient back where the slice came from, with zeros everywhere else."""
    for axis, taken in sliced(node.call, node.x.shape).items():
        if taken.step < 0:
            g = g.op("Slice", [-1], [-len(taken) - 1], [axis], [-1])  # reverses the axis
            taken = taken[::-1]
        before, after = g.shape[:axis], g.shape[axis + 1 :]
        no_pads = [0] * len(after)
        if taken.step > 1 and len(taken) > 1:  # zeros go between its elements
            g = g.reshape(*before, len(taken), 1, *after).pad_to([0, *no_pads], (taken.step, *after))
            g = g.reshape(*before, len(taken) * taken.step, *after)
        g = g.pad_to([taken.start, *no_pads], (node.x.shape[axis], *after))
    return g


# The rules of operators that have a gradient only for their first input.
_OF_FIRST_INPUT: dict[str, Callable[[ForwardNode, Symbol], Symbol]] = {
    "Neg": lambda node, g: -g,
    "Relu": lambda node, g: (node.y > 0).where(g),
    "LeakyRelu": lambda node, g: (node.x > 0).where(g, g * node.call.number("alpha", 0.01)),
    "Elu": lambda node, g: (node.x > 0).where(g, g * (node.y + node.call.number("alpha", 1.0))),
    "Clip": _clip,
    "Sigmoid": lambda node, g: g * node.y * (1 - node.y),
    "Tanh": lambda node, g: g * (1 - node.y * node.y),
    "Softplus": lambda node, g: g * node.x.op("Sigmoid"),
    "HardSigmoid": lambda node, g: _between(node.y, 0, 1).where(g * node.call.number("alpha", 0.2)),
    "HardSwish": _hard_swish,
    "Swish": _swish,
    "Gelu": _gelu,
    "Erf": lambda node, g: g * (-node.x * node.x).op("Exp") * (2 / math.sqrt(math.pi)),
    "Softmax": _softmax,
    "LogSoftmax": lambda node, g: g - node.y.op("Exp") * g.sum(softmax_axes(node)),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(RESHAPES, lambda node, g: g.reshape(*node.x.shape)),
    "Transpose": _transpose,
    "Slice": _slice,
}


def of_first_input(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return [_OF_FIRST_INPUT[node.op](node, g)]


def concatenate(node: ForwardNode, g: Symbol) -> list[Symbol]:
    axis = one_axis(node.call.integer("axis"), g.rank)
    ends = itertools.accumulate(node.input(number).shape[axis] for number in range(len(node.inputs)))
    return [g.select({axis: range(start, stop)}) for start, stop in itertools.pairwise([0, *ends])]


def _product(a: Symbol, b: Symbol, g: Symbol) -> tuple[Symbol, Symbol]:
    """Returns the gradients of `a @ b`. A vector counts as a row on the left, and a column on the right."""
    left = a if a.rank > 1 else a.reshape(1, a.count)
    right = b if b.rank > 1 else b.reshape(b.count, 1)
    if right.rank == 2:  # the left's matrices become one, so that one product sums over them all
        left = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        batch_shape: tuple[int, ...] = ()
    else:
        batch_shape = g.shape[: g.rank - min(a.rank, 2)]
    g = g.reshape(*batch_shape, left.shape[-2], right.shape[-1])
    return (
        (g @ right.swap(-1, -2)).summed_to(left.shape).reshape(*a.shape),
        (left.swap(-1, -2) @ g).summed_to(right.shape).reshape(*b.shape),
    )


def matmul(node: ForwardNode, g: Symbol) -> tuple[Symbol, Symbol]:
    return _product(node.x, node.input(1), g)


def gemm(node: ForwardNode, g: Symbol) -> list[Symbol]:
    flags = [node.call.flag(name) for name in ("transA", "transB")]

    def transposed(*pair: Symbol) -> list[Symbol]:
        return [matrix.swap(-1, -2) if flag else matrix for matrix, flag in zip(pair, flags, strict=True)]

    a, b = transposed(node.x, node.input(1))
    gradients = transposed(*_product(a, b, g * node.call.number("alpha", 1.0)))
    if bias := node.optional(2):
        gradients.append(g.summed_to(bias.shape) * node.call.number("beta", 1.0))
    return gradients


RULES: dict[str, Rule] = {
    "Add": add,
    "Sum": add,
    "Sub": subtract,
    "Mul": multiply,
    "Div": divide,
    "PRelu": parametric_relu,
    "GeGLU": gated_unit,
    "SwiGLU": gated_unit,
    "Where": where,
    "Concat": concatenate,
    "MatMul": matmul,
    "Gemm": gemm,
    **dict.fromkeys(_OF_FIRST_INPUT, of_first_input),
}
