"""Small graphs of the operators that transformers use, each with the same function written in PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from support.training import ints, network, node

SHAPE = (3, 4, 6)


class Case(NamedTuple):
    model: onnx.ModelProto
    trained: list[str]
    reference: Callable  # of the torch module, "a", and the other stored tensors in order


def case(reference, *nodes, shape=SHAPE, opset=23, a=None, **stored):
    """The nodes lead from "a" to "y". It and the tensors given as shapes are trained. The input is zeros."""
    weights = {"start": shape if a is None else np.asarray(a, np.float32)} | stored
    model = network([node("Add", "x start", "a"), *nodes], np.shape(a) or shape, weights, opset)
    return Case(model, ["start", *(name for name, it in stored.items() if isinstance(it, tuple))], reference)


def _attention(t, q, k, v, mask=None, cap=0, **options):
    if not cap:
        return t.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)
    return ((q @ k.mT / q.shape[-1] ** 0.5 / cap).tanh() * cap).softmax(-1) @ v


def _side_by_side(t, q, k, v):
    heads = [each.unflatten(2, (count, -1)).transpose(1, 2) for each, count in ((q, 2), (k, 1), (v, 1))]
    return _attention(t, *heads).transpose(1, 2).flatten(2)


def _rotated(t, x, cos, sin, interleaved=False):
    width = cos.shape[-1]
    cos, sin, turned = cos[:, None], sin[:, None], x[..., : 2 * width]
    first, second = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pairs = t.stack([first * cos - second * sin, first * sin + second * cos], -1 if interleaved else -2)
    return t.cat([pairs.flatten(-2), x[..., 2 * width :]], -1)


def _einsum(equation, shape, **others):
    inputs = " ".join(["a", *others])
    made = node("Einsum", inputs, equation=equation)
    return case(lambda t, *operands: t.einsum(equation, *operands), made, shape=shape, **others)


def _reduction(op, function, **options):
    return case(
        lambda t, a, axes: function(a), node(op, "a axes", keepdims=0), axes=ints(-1), opset=18, **options
    )


def _unary(op, name, values=None):
    def reference(t, a):
        return (getattr(t, name, None) or getattr(t.nn.functional, name))(a)

    return case(reference, node(op, "a"), a=values)


_RNG = np.random.default_rng(5)
_FRACTIONS = _RNG.uniform(0.1, 0.9, SHAPE)
_TIES = [[1, 3, 3, 0], [0, 2, 0, -1], [4, 5, -2, 1]]
_HEADS = {"shape": (2, 4, 3, 8), "k": (2, 2, 5, 8), "v": (2, 2, 5, 6)}
_SEEN = np.arange(5) < np.array([[2], [0], [5]])  # The second query sees no key.
_ANGLES = _RNG.uniform(-3, 3, (7, 4)).astype(np.float32)
_POSITIONS = ints([0, 1, 2], [6, 3, 3])
_ANYWHERE = ("Abs", "Exp", "Sin", "Cos", "Atan", "Sinh", "Cosh", "Asinh", "Selu", "Celu", "Mish", "Softsign")
_OF_FRACTIONS = ("Sqrt", "Reciprocal", "Log", "Tan", "Asin", "Acos", "Atanh")

CASES = {
    **{op: _unary(op, op.lower()) for op in _ANYWHERE},
    **{op: _unary(op, op.lower(), _FRACTIONS) for op in _OF_FRACTIONS},
    "Acosh": _unary("Acosh", "acosh", _FRACTIONS + 1),
    **{
        op: case(lambda t, a, op=op: a * getattr(t, op.lower())(a), node(op, "a", "b"), node("Mul", "a b"))
        for op in ("Floor", "Ceil", "Round", "Sign")
    },
    "Hardmax": case(
        lambda t, a: a * (a == a.amax(-1, keepdim=True)), node("Hardmax", "a", "b"), node("Mul", "a b")
    ),
    "ThresholdedRelu": case(lambda t, a: a * (a > 0.2), node("ThresholdedRelu", "a", alpha=0.2)),
    "Shrink": case(lambda t, a: t.nn.functional.softshrink(a, 0.3), node("Shrink", "a", lambd=0.3, bias=0.3)),
    **{
        f"Pow {power}": case(lambda t, a, p: a**p, node("Pow", "a p"), a=values, p=np.array(power))
        for power, values in ((np.float32(2), None), (3, None), (np.float32(-0.5), _FRACTIONS), (0, _TIES))
    },
    "Pow of two": case(lambda t, a, p: a**p, node("Pow", "a p"), a=_FRACTIONS, p=(4, 1)),
    "Cast": case(
        lambda t, a: a.sin(),
        node("Cast", "a", "b", to=TensorProto.DOUBLE),
        node("Sin", "b", "c"),
        node("CastLike", "c x"),
    ),
    "Min": case(lambda t, a, b: t.minimum(a, b), node("Min", "a b"), b=(4, 1)),
    "Max of equals": case(lambda t, a, b: t.maximum(a, b), node("Max", "a b"), a=_TIES, b=np.float32(0)),
    "Mean": case(lambda t, a, b: (2 * a + b) / 3, node("Mean", "a b a"), b=(6,)),
    "ReduceMin": _reduction("ReduceMin", lambda a: a.amin(-1), a=-np.array(_TIES)),
    "ReduceProd": _reduction("ReduceProd", lambda a: a.prod(-1), a=_TIES),
    "ReduceSumSquare": _reduction("ReduceSumSquare", lambda a: a.square().sum(-1)),
    "ReduceL1": _reduction("ReduceL1", lambda a: a.norm(1, -1), a=_TIES),
    "ReduceL2": _reduction("ReduceL2", lambda a: a.norm(2, -1), a=[[0, 0], [3, -4]]),
    "ReduceLogSum": _reduction("ReduceLogSum", lambda a: a.sum(-1).log(), a=_FRACTIONS),
    "ReduceLogSumExp": _reduction("ReduceLogSumExp", lambda a: a.logsumexp(-1)),
    "LayerNormalization": case(
        lambda t, a, s, b: t.layer_norm(a, (6,), s, b), node("LayerNormalization", "a s b"), s=(6,), b=(6,)
    ),
    "LayerNormalization of two axes": case(
        lambda t, a, s: t.layer_norm(a, (4, 6), eps=0.1) * s,
        node("LayerNormalization", "a s", axis=1, epsilon=0.1),
        s=(6,),
    ),
    "RMSNormalization": case(
        lambda t, a, s: t.rms_norm(a, (6,), s, 1e-5), node("RMSNormalization", "a s"), s=(6,)
    ),
    "GroupNormalization": case(
        lambda t, a, s, b: t.group_norm(a, 2, s, b),
        node("GroupNormalization", "a s b", num_groups=2),
        s=(4,),
        b=(4,),
    ),
    "InstanceNormalization": case(
        lambda t, a, s, b: t.group_norm(a, 4, s, b), node("InstanceNormalization", "a s b"), s=(4,), b=(4,)
    ),
    **{
        f"LpNormalization {p}": case(
            lambda t, a, p=p: t.nn.functional.normalize(a, p, 1), node("LpNormalization", "a", p=p, axis=1)
        )
        for p in (1, 2)
    },
    "Gather of rows that repeat": case(lambda t, a, i: a[i], node("Gather", "a i"), i=ints([2, 0], [-1, 2])),
    "Gather of one column": case(lambda t, a, i: a[:, i], node("Gather", "a i", axis=1), i=np.int32(-2)),
    "GatherElements": case(
        lambda t, a, i: a.gather(1, i),
        node("GatherElements", "a i", axis=1),
        i=_RNG.integers(0, 4, (3, 7, 5)),
    ),
    "GatherND": case(lambda t, a, i: a[i[:, 0], i[:, 1]], node("GatherND", "a i"), i=ints([2, 1], [2, 1])),
    "GatherND by batch": case(
        lambda t, a, i: a[t.arange(3)[:, None], i[..., 0]],
        node("GatherND", "a i", batch_dims=1),
        i=_RNG.integers(0, 4, (3, 5, 1)),
    ),
    "Expand": case(
        lambda t, a, s: a.expand(2, 3, 4, 6), node("Expand", "a s"), shape=(3, 1, 6), s=ints(2, 1, 4, 1)
    ),
    "Tile": case(lambda t, a, r: a.repeat(2, 1, 3), node("Tile", "a r"), r=ints(2, 1, 3)),
    "Trilu": case(lambda t, a, k: a.tril(1), node("Trilu", "a k", upper=0), k=np.array(1)),
    "CumSum": case(lambda t, a, axis: a.cumsum(1) - a, node("CumSum", "a n", exclusive=1), n=np.array(1)),
    "CumProd": case(
        lambda t, a, axis: a.cumprod(1), node("CumProd", "a n"), a=_TIES, n=np.array(1), opset=26
    ),
    "CumProd of the later elements": case(
        lambda t, a, axis: t.nn.functional.pad(a[:, 1:], (0, 1), value=1).flip(1).cumprod(1).flip(1),
        node("CumProd", "a n", exclusive=1, reverse=1),
        a=_TIES,
        n=np.array(-1),
        opset=26,
    ),
    "Mod": case(lambda t, a, b: a.fmod(b), node("Mod", "a b", fmod=1), b=(4, 1)),
    "GeGLU": case(
        lambda t, a, b: t.nn.functional.gelu(a, approximate="tanh") * b,
        node("GeGLU", "a b", approximate="tanh"),
        b=SHAPE,
        opset=29,
    ),
    "SwiGLU": case(
        lambda t, a, b: a * (a * 1.5).sigmoid() * b, node("SwiGLU", "a b", alpha=1.5), b=SHAPE, opset=29
    ),
    "MeanVarianceNormalization": case(
        lambda t, a: (a - a.mean((0, 2), True)) / (a.std((0, 2), False, True) + 0.1),
        node("MeanVarianceNormalization", "a", axes=[0, -1], epsilon=0.1),
        opset=29,
    ),
    "Einsum of heads": _einsum("bqd,bkd->bqk", SHAPE, k=(3, 5, 6)),
    "Einsum that sums and broadcasts": _einsum("...ij,...jk,l->...k", SHAPE, u=(1, 6, 2), v=(3,)),
    "Attention": case(
        lambda t, *given: _attention(t, *given, is_causal=True, scale=0.7),
        node("Attention", "a k v", is_causal=1, scale=0.7),
        **_HEADS,
    ),
    "Attention with a mask": case(_attention, node("Attention", "a k v m"), **_HEADS, m=_SEEN),
    "Attention with a bias": case(_attention, node("Attention", "a k v m"), **_HEADS, m=(4, 3, 5)),
    "Attention with a cap": case(
        lambda t, *given: _attention(t, *given, cap=0.5),
        node("Attention", "a k v", softcap=0.5),
        **_HEADS | {"shape": (2, 2, 3, 8)},
    ),
    "Attention with a prefix": case(
        lambda t, q, k, v, pk, pv: _attention(t, q, t.cat([pk, k], 2), t.cat([pv, v], 2)),
        node("Attention", "a k v  pk pv", "y keys values"),
        **_HEADS | {"pk": (2, 2, 2, 8), "pv": (2, 2, 2, 6)},
    ),
    "Attention with heads side by side": case(
        _side_by_side, node("Attention", "a k v", q_num_heads=2, kv_num_heads=1), k=(3, 5, 3), v=(3, 5, 2)
    ),
    "Softmax of a row with no key": case(
        lambda t, a, m, z: (a + m.nan_to_num(neginf=-1e9)).softmax(-1) * (m == 0),
        node("Add", "a m", "masked"),
        node("Softmax", "masked", "p"),
        node("IsNaN", "p", "empty"),
        node("Where", "empty z p"),
        shape=(2, 3, 5),
        m=np.where(_SEEN, 0, -np.inf).astype(np.float32),
        z=np.float32(0),
    ),
    **{
        f"RotaryEmbedding {name}": case(
            lambda t, a, cos, sin, at, pairs=pairs: _rotated(t, a, cos[at], sin[at], pairs),
            node("RotaryEmbedding", "a cos sin at", interleaved=int(pairs), rotary_embedding_dim=8),
            shape=(2, 2, 3, width),
            cos=np.cos(_ANGLES),
            sin=np.sin(_ANGLES),
            at=_POSITIONS,
        )
        for name, pairs, width in (("of halves", False, 8), ("of some pairs", True, 10))
    },
    "Dropout for inference": case(lambda t, a, r: a, node("Dropout", "a r"), r=np.float32(0.5)),
}
