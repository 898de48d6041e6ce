"""Rewrites onnxruntime's fused operators, each of which stands for a few standard ones in a row."""

from collections.abc import Sequence
from functools import partial

from gpustack.skeleton import UnsupportedOperator
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.host_call import HostCall
from grt.model.flatten.rewrite import add_optional, rewrite, scaled
from grt.model.flatten.values import Edge

# The activations that can be fused, each with its attributes, in the order of FusedConv's parameters.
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
_ACTIVATION_OPSET = 10  # the last in which Clip's bounds are attributes


def fused_conv(g: FlatGraphBuilder, node: HostCall) -> Edge:
    activation = node.attributes.choice("activation", "Identity", *_ACTIVATIONS)
    names = _ACTIVATIONS.get(activation, ())
    values = node.attributes.numbers("activation_params")
    if len(names) != len(values):
        raise UnsupportedOperator(f"{activation} takes {len(names)} activation_params, not {len(values)}")
    y = g("Conv", node.tensor(0), node.tensor(1), node.optional(2), **node.attributes.rest())
    y = add_optional(g, y, node.optional(3))
    return g.apply(activation, [y], dict(zip(names, values, strict=True)), opset=_ACTIVATION_OPSET)[0]


def fused_gemm(g: FlatGraphBuilder, node: HostCall) -> Edge:
    activation = node.attributes.choice("activation", "Identity", *_ACTIVATIONS)
    for_gemm, for_activation = {}, {}
    for name, value in node.attributes.rest().items():
        if name.startswith("activation_"):
            for_activation[name.removeprefix("activation_")] = value
        else:
            for_gemm[name] = value
    y = g("Gemm", node.tensor(0), node.tensor(1), node.optional(2), **for_gemm)
    return g(activation, y, **for_activation)


def fused_matmul(g: FlatGraphBuilder, node: HostCall) -> Edge:
    def operand(position: int, letter: str) -> Edge:
        x = node.tensor(position)
        axes = list(range(x.tensor.rank))
        if node.attributes.flag(f"transBatch{letter}") and len(axes) > 2:
            axes = [*axes[1:-1], 0, axes[-1]]
        if node.attributes.flag(f"trans{letter}"):
            axes[-2:] = reversed(axes[-2:])
        return x if axes == sorted(axes) else g("Transpose", x, perm=tuple(axes))

    return scaled(g, g("MatMul", operand(0, "A"), operand(1, "B")), node.attributes.number("alpha", 1.0))


def _gelu(approximate: str, g: FlatGraphBuilder, node: HostCall) -> Edge:
    return g("Gelu", add_optional(g, node.tensor(0), node.optional(1)), approximate=approximate)


def quick_gelu(g: FlatGraphBuilder, node: HostCall) -> Edge:
    x = node.tensor(0)
    return g("Mul", x, g("Sigmoid", scaled(g, x, node.attributes.number("alpha", 1.702))))


def simplified_layer_normalization(g: FlatGraphBuilder, node: HostCall) -> Sequence[Edge | None]:
    return g("RMSNormalization", node.tensor(0), node.tensor(1), **node.attributes.rest()), None


def _skip_normalization(
    op: str, parameters: int, g: FlatGraphBuilder, node: HostCall
) -> Sequence[Edge | None]:
    """Adds an input, a skip connection and a bias, and normalises the sum, which is also the last output.

    `parameters` is how many inputs `op` takes besides: a scale, or a scale and a shift.
    """
    total = add_optional(g, g("Add", node.tensor(0), node.tensor(1)), node.optional(2 + parameters))
    given = map(node.optional, range(2, 2 + parameters))
    return g(op, total, *given, epsilon=node.attributes.number("epsilon", 1e-12)), None, None, total


OPERATORS = {
    "com.microsoft.FusedConv": rewrite(fused_conv, max_inputs=4),
    "com.microsoft.FusedGemm": rewrite(fused_gemm, max_inputs=3),
    "com.microsoft.FusedMatMul": rewrite(fused_matmul, max_inputs=2),
    "com.microsoft.QuickGelu": rewrite(quick_gelu, max_inputs=1),
    "com.microsoft.Gelu": rewrite(partial(_gelu, "none"), max_inputs=1),
    "com.microsoft.BiasGelu": rewrite(partial(_gelu, "none"), max_inputs=2),
    "com.microsoft.FastGelu": rewrite(partial(_gelu, "tanh"), max_inputs=2),
    "com.microsoft.SkipLayerNormalization": rewrite(
        partial(_skip_normalization, "LayerNormalization", 2), max_inputs=5
    ),
    "com.microsoft.SkipSimplifiedLayerNormalization": rewrite(
        partial(_skip_normalization, "RMSNormalization", 1), max_inputs=4
    ),
    # onnxruntime puts this one in ONNX's own domain.
    "SimplifiedLayerNormalization": rewrite(simplified_layer_normalization, max_inputs=2),
}
