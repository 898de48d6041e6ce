"""Holds the gradient rules of arithmetic, activations, products, reductions and rearrangements."""

import itertools
import math
from collections.abc import Callable

from gpustack.compiler.call import one_axis, required
from gpustack.compiler.dtypes import LARGEST_FLOAT
from gpustack.compiler.operators.indexing import sliced
from gpustack.skeleton import UnsupportedOperator
from grt.training.autodiff.forward_node import ForwardNode, Rule
from grt.training.autodiff.symbols import Symbol


def _unbroadcast(node: ForwardNode, *gradients: Symbol) -> list[Symbol]:
    return [each.summed_to(node.input(number).shape) for number, each in enumerate(gradients)]


def add(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return _unbroadcast(node, *[g] * len(node.inputs))


def subtract(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return _unbroadcast(node, g, -g)


def multiply(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return _unbroadcast(node, g * node.input(1), g * node.x)


def divide(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return _unbroadcast(node, g / node.input(1), -g * node.y / node.input(1))


def parametric_relu(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return _unbroadcast(node, (node.x > 0).choose(g, g * node.input(1)), (node.x < 0).choose(g * node.x))


def choose(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return _unbroadcast(node, g, node.x.choose(g), node.x.choose(0, g))


def _between(x: Symbol, low: Symbol | float, high: Symbol | float) -> Symbol:
    return (x > low).op("And", x < high)


def _clip(node: ForwardNode, g: Symbol) -> Symbol:
    largest = LARGEST_FLOAT["float32"]
    low = node.optional(1) or node.call.number("min", -largest)
    return _between(node.x, low, node.optional(2) or node.call.number("max", largest)).choose(g)


def _hard_swish(node: ForwardNode, g: Symbol) -> Symbol:
    return (node.x < 3).choose((node.x > -3).choose(g * (node.x / 3 + 0.5)), g)


def _gelu(node: ForwardNode, g: Symbol) -> Symbol:
    x = node.x
    if node.call.choice("approximate", "none", "tanh") == "none":
        curve, slope = (x * math.sqrt(0.5)).op("Erf"), (x * x * -0.5).op("Exp")
    else:
        curve = ((x * x * 0.044715 + 1) * x * math.sqrt(2 / math.pi)).op("Tanh")
        slope = (1 - curve * curve) * (x * x * (3 * 0.044715) + 1)
    return g * (curve + 1 + x * slope * math.sqrt(2 / math.pi)) * 0.5


def _swish(node: ForwardNode, g: Symbol) -> Symbol:
    alpha = node.call.number("alpha", 1.0)
    gate = (node.x * alpha).op("Sigmoid")
    return g * (gate + node.y * alpha * (1 - gate))


def softmax_axes(node: ForwardNode) -> list[int]:
    axis = one_axis(node.call.integer("axis", -1 if node.opset >= 13 else 1), node.x.rank)
    return [axis] if node.opset >= 13 else list(range(axis, node.x.rank))


def _reduction(node: ForwardNode, g: Symbol) -> Symbol:
    x, since = node.x, 13 if node.op == "ReduceSum" else 18
    listed = node.call.integer_list("axes", 1, since)
    default = () if node.call.flag("noop_with_empty_axes", since=since) else range(x.rank)
    axes = {one_axis(axis, x.rank) for axis in listed or default}
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if node.op == "ReduceMax":  # equal maxima share it
        largest = x.op("Equal", node.y.reshape(*kept))
        return largest.choose(g.reshape(*kept) / largest.choose(1).sum(sorted(axes)))
    share = node.y.count / x.count if node.op == "ReduceMean" else 1
    return (g.reshape(*kept) * share).expand(x.shape)


def _transpose(node: ForwardNode, g: Symbol) -> Symbol:
    order = node.call.integers("perm") or tuple(reversed(range(g.rank)))
    return g.transpose(*map(order.index, range(g.rank)))


def _slice(node: ForwardNode, g: Symbol) -> Symbol:
    for axis, taken in sliced(node.call, node.x.shape).items():
        if taken.step < 0:
            g, taken = g.op("Slice", [-1], [-len(taken) - 1], [axis], [-1]), taken[::-1]
        before, after = g.shape[:axis], g.shape[axis + 1 :]
        if taken.step > 1 and len(taken) > 1:  # zeros go between its elements
            g = g.reshape(*before, len(taken), 1, *after).framed([0] * (1 + len(after)), (taken.step, *after))
            g = g.reshape(*before, len(taken) * taken.step, *after)
        g = g.framed([taken.start, *[0] * len(after)], node.x.shape[axis : axis + 1] + after)
    return g


def _pad(node: ForwardNode, g: Symbol) -> Symbol:
    if (mode := node.call.choice("mode", "constant", "reflect", "edge", "wrap")) != "constant":
        raise UnsupportedOperator(f"mode {mode} cannot be trained, only constant")
    amounts = required("pads", node.call.integer_list("pads", 1, since=11))
    listed = node.call.integer_list("axes", 3) if node.opset >= 18 else None
    before = dict(zip((axis % g.rank for axis in listed or range(g.rank)), amounts, strict=False))
    return g.framed([-before.get(axis, 0) for axis in range(g.rank)], node.x.shape)


_OF_FIRST_INPUT: dict[str, Callable[[ForwardNode, Symbol], Symbol]] = {
    "Neg": lambda node, g: -g,
    "Relu": lambda node, g: (node.y > 0).choose(g),
    "LeakyRelu": lambda node, g: (node.x > 0).choose(g, g * node.call.number("alpha", 0.01)),
    "Elu": lambda node, g: (node.x > 0).choose(g, g * (node.y + node.call.number("alpha", 1.0))),
    "Clip": _clip,
    "Sigmoid": lambda node, g: g * node.y * (1 - node.y),
    "Tanh": lambda node, g: g * (1 - node.y * node.y),
    "Softplus": lambda node, g: g * node.x.op("Sigmoid"),
    "HardSigmoid": lambda node, g: _between(node.y, 0, 1).choose(g * node.call.number("alpha", 0.2)),
    "HardSwish": _hard_swish,
    "Swish": _swish,
    "Gelu": _gelu,
    "Erf": lambda node, g: g * (-node.x * node.x).op("Exp") * (2 / math.sqrt(math.pi)),
    "Softmax": lambda node, g: node.y * (g - (g * node.y).sum(softmax_axes(node))),
    "LogSoftmax": lambda node, g: g - node.y.op("Exp") * g.sum(softmax_axes(node)),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax"), _reduction),
    **dict.fromkeys(
        ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda node, g: g.reshape(*node.x.shape)
    ),
    "Transpose": _transpose,
    "Slice": _slice,
    "Pad": _pad,
}


def of_first_input(node: ForwardNode, g: Symbol) -> list[Symbol]:
    return [_OF_FIRST_INPUT[node.op](node, g)]


def concatenate(node: ForwardNode, g: Symbol) -> list[Symbol]:
    axis = one_axis(node.call.integer("axis"), g.rank)
    ends = itertools.accumulate(node.input(number).shape[axis] for number in range(len(node.inputs)))
    return [g.select({axis: range(start, stop)}) for start, stop in itertools.pairwise([0, *ends])]


def _product(a: Symbol, b: Symbol, g: Symbol) -> tuple[Symbol, Symbol]:
    """Returns the gradients of `a @ b`. A vector counts as a row on the left, and a column on the right."""
    left, right = a if a.rank > 1 else a.reshape(1, a.count), b if b.rank > 1 else b.reshape(b.count, 1)
    if right.rank == 2:  # one product sums over the whole stack
        left = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
    g = g.reshape(
        *(g.shape[: g.rank - min(a.rank, 2)] if right.rank > 2 else ()), left.shape[-2], right.shape[-1]
    )
    return (
        (g @ right.swap(-1, -2)).summed_to(left.shape).reshape(*a.shape),
        (left.swap(-1, -2) @ g).summed_to(right.shape).reshape(*b.shape),
    )


def matmul(node: ForwardNode, g: Symbol) -> tuple[Symbol, Symbol]:
    return _product(node.x, node.input(1), g)


def gemm(node: ForwardNode, g: Symbol) -> list[Symbol]:
    flags = [node.call.flag(name) for name in ("transA", "transB")]

    def turned(*pair: Symbol) -> list[Symbol]:
        return [each.swap(-1, -2) if flag else each for each, flag in zip(pair, flags, strict=True)]

    a, b = turned(node.x, node.input(1))
    gradients = turned(*_product(a, b, g * node.call.number("alpha", 1.0)))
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
    "Where": choose,
    "Concat": concatenate,
    "MatMul": matmul,
    "Gemm": gemm,
    **dict.fromkeys(_OF_FIRST_INPUT, of_first_input),
}
