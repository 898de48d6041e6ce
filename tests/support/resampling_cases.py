"""Small models, each of which trains a layer through an operator that resamples, scatters or rearranges."""

import numpy as np
from onnx import TensorProto

from support.training import IMAGES, after_a_layer, floats, ints, node


def _scattered(op, reduction, places, opset=20, **attributes):
    scatter = node(op, "a places b", reduction=reduction, **attributes)
    return after_a_layer(node("Tanh", "a", "b"), scatter, places=places, opset=opset)


def _sampled(mode, padding, corners):
    sample = node("GridSample", "a grid", mode=mode, padding_mode=padding, align_corners=corners)
    return after_a_layer(node("Reshape", "a to", "grid"), sample, to=ints(3, 10, 6, 2))


def _transformed(parts, length, opset=20, **attributes):
    """A DFT of `length` points along an axis of 6, in which each number has this many parts."""
    inputs, axis = ("a length axis", {}) if opset >= 20 else ("a length", {"axis": 2})
    transform = node("DFT", inputs, **axis, **attributes)
    return after_a_layer(
        transform, shape=(2, 2, 6, 3, parts), opset=opset, length=np.array(length), axis=np.array(-3)
    )


_REPEATED = np.random.default_rng(0).integers(-5, 5, IMAGES)
CASES = {
    "Split": after_a_layer(
        node("Split", "a sizes", "p unused q", axis=-1), node("Mul", "p q"), sizes=ints(1, 2, 2)
    ),
    "TopK": after_a_layer(node("TopK", "a k", "y places", axis=2, largest=0), k=ints(2)),
    "nearest Resize": after_a_layer(node("Resize", "a  scales"), scales=floats(1, 1, 2, 0.7)),
    "linear Resize": after_a_layer(node("Resize", "a   sizes", mode="linear"), sizes=ints(3, 4, 13, 3)),
    "cubic Resize": after_a_layer(
        node("Resize", "a  scales", mode="cubic", antialias=1), scales=floats(1, 1, 0.5, 1.1)
    ),
    "Resize in double precision": after_a_layer(
        node("Cast", "a", "b", to=TensorProto.DOUBLE),
        node("Resize", "b   sizes", "c", mode="linear"),
        node("CastLike", "c x"),
        sizes=ints(3, 4, 9, 5),
    ),
    "Upsample": after_a_layer(node("Upsample", "a by", mode="linear"), by=floats(1, 1, 2, 3), opset=9),
    **{
        f"Pad by {mode}": after_a_layer(node("Pad", "a pads", mode=mode), pads=ints(0, 1, -1, 9, 0, 0, 3, -1))
        for mode in ("reflect", "edge", "wrap")
    },
    "Pad with a trained value": after_a_layer(
        node("ReduceMean", "a", "mean", keepdims=0),
        node("Pad", "a pads mean"),
        pads=ints(0, 1, -1, 2, 0, 0, 3, -1),
    ),
    "CenterCropPad": after_a_layer(node("CenterCropPad", "a to", axes=[2, 3]), to=ints(3, 8)),
    "Compress": after_a_layer(node("Compress", "a kept", axis=-2), kept=ints(0, 1, 0, 1, 1).astype(bool)),
    **{
        f"ScatterElements by {reduction}": _scattered("ScatterElements", reduction, _REPEATED, axis=3)
        for reduction in ("add", "max", "min")
    },
    "ScatterElements by mean": _scattered("ScatterElements", "mean", _REPEATED, opset=29, axis=3),
    "Scatter": after_a_layer(
        node("GlobalAveragePool", "a", "b"),
        node("Scatter", "a places b", axis=2),
        places=_REPEATED[..., :1, :1] % 6,
        opset=10,
    ),
    "ScatterND": after_a_layer(
        node("ReduceMean", "a one", "b", keepdims=0),
        node("ScatterND", "a places b"),
        one=ints(1),
        places=ints([0, 1], [2, -1], [0, 3]),
    ),
    "ScatterND by add": _scattered("ScatterND", "add", ints([2], [0], [2])),
    **{
        f"DepthToSpace as {mode}": after_a_layer(
            node("DepthToSpace", "a", blocksize=2, mode=mode), shape=(2, 8, 2, 3)
        )
        for mode in ("DCR", "CRD")
    },
    "SpaceToDepth": after_a_layer(node("SpaceToDepth", "a", blocksize=2), shape=(2, 3, 4, 6)),
    "ReverseSequence": after_a_layer(
        node("ReverseSequence", "a lengths", batch_axis=0, time_axis=1), lengths=ints(4, 1, 3)
    ),
    "MaxUnpool": after_a_layer(
        node("MaxPool", "a", "b places", kernel_shape=[2, 2], strides=[2, 2]),
        node("MaxUnpool", "b places", kernel_shape=[2, 2], strides=[2, 2]),
        shape=(2, 3, 4, 6),
    ),
    "Col2Im": after_a_layer(
        node("Col2Im", "a image block", strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]),
        shape=(2, 12, 12),
        image=ints(5, 7),
        block=ints(2, 3),
    ),
    "LpPool": after_a_layer(node("LpPool", "a", kernel_shape=[3, 2], strides=[2, 1], pads=[1] * 4, p=3)),
    "GlobalLpPool": after_a_layer(node("GlobalLpPool", "a")),
    "LRN": after_a_layer(node("LRN", "a", size=3, alpha=0.8)),
    "LRN of an even size": after_a_layer(node("LRN", "a", size=4, alpha=0.8, beta=0.5, bias=2.0)),
    "DFT": _transformed(2, 4, opset=17),
    "DFT of a real signal": _transformed(1, 9, onesided=1),
    "inverse DFT": _transformed(1, 7, inverse=1),
    **{f"inverse DFT to {n} real points": _transformed(2, n, inverse=1, onesided=1) for n in (7, 10, 14)},
    "STFT": after_a_layer(node("STFT", "a step window"), shape=(2, 24, 1), step=np.array(3), window=(8,)),
    "STFT of a complex signal": after_a_layer(
        node("STFT", "a step  length", onesided=0), shape=(2, 13, 2), step=np.array(4), length=np.array(3)
    ),
    "AffineGrid": after_a_layer(
        node("AffineGrid", "a size", "grid"),
        node("GridSample", "image grid"),
        shape=(3, 2, 3),
        size=ints(3, 4, 2, 7),
        image=IMAGES,
    ),
    "linear GridSample": _sampled("linear", "reflection", 0),
    "cubic GridSample": _sampled("cubic", "zeros", 1),
    "nearest GridSample": _sampled("nearest", "border", 0),
}
