"""Operators that stand for a few of ONNX's in a row."""

from collections.abc import Sequence
from functools import partial

from gpustack.skeleton import UnsupportedOperator
from grt.model.flatten.ort_ops.rewrite import Rewrite, rewrites
from grt.model.flatten.values import Edge

# With the attributes that each one takes, in the order in which FusedConv lists their values.
_ACTIVATIONS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "Softplus": (),
    "Softsign": (),
    "Elu": ("alpha",),
    "LeakyRelu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
_BOUNDS_AS_ATTRIBUTES = 10  # the last opset in which Clip has them


@rewrites("FusedConv", 4)
def fused_conv(node: Rewrite) -> Edge:
    activation = node.attributes.choice("activation", "Identity", *_ACTIVATIONS)
    names, values = _ACTIVATIONS.get(activation, ()), node.attributes.numbers("activation_params")
    if len(names) != len(values):
        raise UnsupportedOperator(f"{activation} takes {len(names)} activation_params, not {len(values)}")
    y = node("Conv", node.input(0), node.input(1), node.optional(2), **node.attributes.rest())
    inputs = [node.plus(y, node.optional(3))]
    return node.several(activation, 1, inputs, dict(zip(names, values, strict=True)), _BOUNDS_AS_ATTRIBUTES)[
        0
    ]


@rewrites("FusedGemm", 3)
def fused_gemm(node: Rewrite) -> Edge:
    activation, given = (
        node.attributes.choice("activation", "Identity", *_ACTIVATIONS),
        node.attributes.rest(),
    )
    own = {name: given.pop(name) for name in list(given) if name.startswith("activation_")}
    y = node("Gemm", node.input(0), node.input(1), node.optional(2), **given)
    return node(activation, y, **{name.removeprefix("activation_"): value for name, value in own.items()})


@rewrites("FusedMatMul", 2)
def fused_matmul(node: Rewrite) -> Edge:
    def operand(position: int, letter: str) -> Edge:
        x = node.input(position)
        axes = list(range(x.tensor.rank))
        if node.attributes.flag(f"transBatch{letter}") and len(axes) > 2:
            axes = [*axes[1:-1], 0, axes[-1]]
        if node.attributes.flag(f"trans{letter}"):
            axes[-2:] = reversed(axes[-2:])
        return x if axes == sorted(axes) else node("Transpose", x, perm=tuple(axes))

    return node.scaled(node("MatMul", operand(0, "A"), operand(1, "B")), node.attributes.number("alpha", 1.0))


def _gelu(approximate: str, node: Rewrite) -> Edge:
    return node("Gelu", node.plus(node.input(0), node.optional(1)), approximate=approximate)


rewrites("Gelu", 1)(partial(_gelu, "none"))
rewrites("BiasGelu", 2)(partial(_gelu, "none"))
rewrites("FastGelu", 2)(partial(_gelu, "tanh"))


@rewrites("QuickGelu", 1)
def quick_gelu(node: Rewrite) -> Edge:
    x = node.input(0)
    return node("Mul", x, node("Sigmoid", node.scaled(x, node.attributes.number("alpha", 1.702))))


@rewrites("SimplifiedLayerNormalization", 2, domain="")
def simplified_layer_normalization(node: Rewrite) -> Sequence[Edge | None]:
    return node("RMSNormalization", node.input(0), node.input(1), **node.attributes.rest()), None


def _skip_normalization(op: str, parameters: int, node: Rewrite) -> Sequence[Edge | None]:
    total = node.plus(node("Add", node.input(0), node.input(1)), node.optional(2 + parameters))
    given = map(node.optional, range(2, 2 + parameters))
    return node(op, total, *given, epsilon=node.attributes.number("epsilon", 1e-12)), None, None, total


rewrites("SkipLayerNormalization", 5)(partial(_skip_normalization, "LayerNormalization", 2))
rewrites("SkipSimplifiedLayerNormalization", 4)(partial(_skip_normalization, "RMSNormalization", 1))
