"""A huge, infinite or missing value reaches only the outputs that depend on it, on every engine."""

import os

import numpy as np
import pytest
from onnx import helper

from gpuspec import shader_code
from grt.model import Model
from support.engines import ENGINES
from support.networks import compiled, graph_model, oracle, run_on_engine
from support.random_graphs import RandomGraph
from support.random_nodes import DRAWS, grow, new_input

ROUNDS = int(os.environ.get("GRT_AWKWARD_ROUNDS", "1"))
LOWEST = np.finfo(np.float32).min
AWKWARD = (np.nan, np.inf, -np.inf, LOWEST, -1e9, -9999, 1e5)
# These take no floats, or only their shape, or are drawn with other nodes and so cannot be judged alone.
LEFT_OUT = """Not And Or Xor BitwiseNot BitwiseAnd BitwiseXor Shape ConstantOfShape Range NonZero
    QuantizeLinear ReduceLogSum OneHot""".split()  # noqa: SIM905
RNG = np.random.default_rng(0)


def real(*shape):
    return RNG.standard_normal(shape, np.float32)


def close(have, want):
    return np.isclose(have, want, 1e-3, 1e-3, equal_nan=True)


def with_value(feeds, name, place, value):
    changed = feeds[name].copy()
    changed.flat[place] = value
    return feeds | {name: changed}


def assert_contained(model, feeds, name, place, value):
    """An output that no value at this place changes in onnxruntime must be right."""
    ordinary = oracle(model, feeds)
    probes = [oracle(model, with_value(feeds, name, place, probe)) for probe in (value, 1e30, -1e30)]
    # onnxruntime too gives a NaN where it multiplies by a weight of zero, which is no dependence.
    if model.graph.node[0].op_type in ("Resize", "GridSample"):
        del probes[0]
    split = Model.load(model).split()
    for engine, start in ENGINES.items():
        for output, have in run_on_engine(split, with_value(feeds, name, place, value), start()).items():
            want = ordinary[output]
            wrong = ~close(have, want) & np.all([probe[output] == want for probe in probes], 0)
            assert not wrong.any(), (
                f"{engine}, with {value} at {place} of {name}: {wrong.sum()} outputs are wrong, such as "
                f"{have[wrong][0]} for {want[wrong][0]}, in {helper.printable_node(model.graph.node[0])}"
            )


def assert_as_onnxruntime(model, feeds):
    """Also in the outputs that do depend on the value."""
    want, split = oracle(model, feeds)["y"], Model.load(model).split()
    for engine, start in ENGINES.items():
        have = run_on_engine(split, feeds, start())["y"]
        np.testing.assert_allclose(have, want, 1e-3, 1e-3, err_msg=engine)


def case(op, *inputs, opset=20, **attributes):
    """Arrays are inputs, into which the awkward value goes. Lists are stored."""
    given = {f"in{number}": operand for number, operand in enumerate(inputs) if operand is not None}
    feeds = {name: operand for name, operand in given.items() if isinstance(operand, np.ndarray)}
    weights = {
        name: np.array(operand, np.float32 if isinstance(operand[0], float) else np.int64)
        for name, operand in given.items()
        if name not in feeds
    }
    names = ["" if operand is None else f"in{number}" for number, operand in enumerate(inputs)]
    return graph_model(
        [helper.make_node(op, names, ["y"], **attributes)], feeds, ["y"], weights, opset
    ), feeds


IMAGES = real(1, 2, 5, 6)
GRID = RNG.integers(-6, 7, (1, 6, 6, 2)).astype(np.float32) / 4
CASES = {
    "ConvTranspose, uneven phases": case("ConvTranspose", IMAGES, real(2, 3, 3, 5), strides=[2, 3]),
    "ConvTranspose, dilated": case(
        "ConvTranspose", IMAGES, real(2, 1, 2, 3), strides=[3, 2], dilations=[2, 2]
    ),
    "ConvTranspose, gaps": case("ConvTranspose", IMAGES, real(2, 2, 1, 2), strides=[2, 3], group=2),
    "Col2Im": case("Col2Im", real(1, 12, 12), [4, 6], [2, 3]),
    "Col2Im, strided": case(
        "Col2Im", real(2, 6, 9), [5, 5], [3, 2], strides=[2, 2], dilations=[1, 2], pads=[1] * 4
    ),
    "Conv, dilated": case("Conv", IMAGES, real(2, 1, 2, 2), group=2, dilations=[2, 3], pads=[1] * 4),
    "AveragePool": case(
        "AveragePool", IMAGES, kernel_shape=[2, 3], dilations=[2, 1], ceil_mode=1, pads=[1] * 4
    ),
    "OneHot": (
        graph_model(
            [helper.make_node("OneHot", ["indices", "depth", "in0"], ["y"])],
            {"in0": real(2)},
            weights={"indices": np.int64([0, 2]), "depth": np.int64(3)},
        ),
        {"in0": real(2)},
    ),
    "LRN": case("LRN", real(1, 9, 2, 2), size=3),
    "RotaryEmbedding": case("RotaryEmbedding", real(1, 2, 3, 4), real(1, 3, 2), real(1, 3, 2), opset=23),
    "Einsum, diagonal": case("Einsum", real(4, 4), equation="ii->i"),
    "Einsum, trace": case("Einsum", real(4, 4), real(4, 3), equation="ii,ij->j"),
    "GroupNormalization": case("GroupNormalization", real(2, 4, 3), real(4), real(4), num_groups=2, opset=21),
    **{
        f"Resize, {mode}, {scale}, {settings}": case(
            "Resize", IMAGES, None, [1.0, 1.0, scale, scale], mode=mode, **settings
        )
        for mode in ("linear", "cubic")
        for scale, settings in (
            (2.0, {}),
            (3.0, {}),
            (2.0, {"coordinate_transformation_mode": "align_corners"}),
            (1.5, {"exclude_outside": int(mode == "cubic")}),
            (0.6, {"antialias": 1}),
        )
    },
    **{
        f"GridSample, {mode}, {padding}": case("GridSample", IMAGES, GRID, mode=mode, padding_mode=padding)
        for mode in ("linear", "nearest", "cubic")
        for padding in ("zeros", "border", "reflection")
    },
}


@pytest.mark.parametrize("name", CASES)
def test_one_value_in_the_input_of_a_window_or_a_sampler(name):
    model, feeds = CASES[name]
    chance = np.random.default_rng(list(name.encode()))
    last = feeds["in0"].size - 1
    for place in (0, last, *chance.integers(last, size=2 * ROUNDS)):
        assert_contained(model, feeds, "in0", place, chance.choice(AWKWARD[:3]))


@pytest.mark.parametrize("op", [op for op in DRAWS if op not in LEFT_OUT])
def test_one_value_in_any_operand_of_a_random_node(op):
    checked = 0
    for seed in range(100 * ROUNDS):
        g = RandomGraph([seed, *op.encode()])
        grow(g, op, new_input(g, [np.float32]))
        floats = [name for name, array in g.feeds.items() if array.dtype == np.float32 and array.size]
        if [node.op_type for node in g.nodes] != [op] or not set(floats) <= set(g.nodes[0].input):
            continue
        name = g.pick(floats)
        model = graph_model(g.nodes, g.feeds, g.nodes[0].output, g.weights, g.opset)
        assert_contained(model, g.feeds, name, g.between(0, g.feeds[name].size - 1), g.pick(AWKWARD))
        if (checked := checked + 1) == 2 * ROUNDS:
            break
    assert checked


def test_a_transposed_convolution_keeps_an_infinity_in_its_window():
    model, feeds = case(
        "ConvTranspose", np.float32([[[1, np.inf, 2]]]), np.ones((1, 1, 3), "f4"), strides=[2]
    )
    assert oracle(model, feeds)["y"].ravel().tolist() == [1, 1, np.inf, np.inf, np.inf, 2, 2]
    assert_as_onnxruntime(model, feeds)


@pytest.mark.parametrize("op", ["ConvTranspose", "Col2Im"])
def test_random_phases_agree_in_every_output(op):
    for seed in range(25 * ROUNDS):
        chance = np.random.default_rng(seed)
        counts, sizes, strides, dilations, before, after = chance.integers(1, (5, 5, 5, 4, 4, 4), (2, 6)).T
        pads = np.concatenate([before, after]) - 1
        lengths = (counts - 1) * strides + (sizes - 1) * dilations + 1 - pads[:2] - pads[2:]
        extra = chance.integers(strides)
        if lengths.min() < 1:
            continue
        settings = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}
        if op == "Col2Im":
            inputs = (real(2, 2 * sizes.prod(), counts.prod()), (lengths + extra).tolist(), sizes.tolist())
        else:
            inputs = (real(2, 4, *counts), real(4, 3, *sizes))
            settings |= {"group": 1 + seed % 2, "output_padding": extra.tolist()}
        inputs[0].flat[chance.integers(inputs[0].size)] = chance.choice(AWKWARD[:3])
        assert_as_onnxruntime(*case(op, *inputs, **settings))


def convolution(x, w, tile, **attributes):
    """A model that is certain to use Winograd's method with this tile."""
    model = graph_model(
        [helper.make_node("Conv", ["x", "w"], ["y"], **attributes)], {"x": x}, weights={"w": w}
    )
    main_ops = [shader_code.decode(job.code).main_op for job in compiled(Model.load(model).split()).jobs]
    assert [main_op.tile for main_op in main_ops if main_op] == [tile]
    return model, {"x": x}


TILED = pytest.mark.parametrize(("side", "tile"), [(9, 2), (22, 4)])


@TILED
@pytest.mark.parametrize("value", AWKWARD)
def test_winograd_with_outliers_among_the_pixels(side, tile, value):
    x, w = real(1, 40, side, side), real(40, 20, 3, 3) / 10
    x[:, :, : side // 2] = np.maximum(x[:, :, : side // 2], 0)
    x[:, :, :, -4:] = 0
    w[::2, :, 1, 1] = 0  # these filters do not see the pixel under their centre
    for channel, row, column in ((0, 0, 0), (39, side - 1, side - 1), (19, 4, 3), (21, 1, side - 2)):
        x[0, channel, row, column] = value
    assert_as_onnxruntime(*convolution(x, w, tile, group=2, pads=[1] * 4))


@TILED
@pytest.mark.parametrize("scale", [1e-12, 1e-5, 1e-3, 1, 1e6])
@pytest.mark.parametrize("marker", [-99, 1e4], ids=["fixed marker", "scaled marker"])
@pytest.mark.parametrize("among_zeros", [False, True], ids=["among data", "among zeros"])
def test_winograd_contains_an_outlier_at_any_scale(side, tile, scale, marker, among_zeros):
    x, w = real(1, 16, side, side) * np.float32(scale), real(16, 16, 3, 3) / 10
    if among_zeros:
        x[:, :, :8, :8] = 0
    x[0, 3, 4, 5] = marker if marker < 0 else marker * scale
    model, feeds = convolution(x, w, tile, pads=[1] * 4)
    unrelated = np.ones((side, side), bool)
    unrelated[3:6, 4:7] = False
    want, split = oracle(model, feeds)["y"][..., unrelated], Model.load(model).split()
    for engine, start in ENGINES.items():
        have = run_on_engine(split, feeds, start())["y"][..., unrelated]
        np.testing.assert_allclose(have, want, 0, 1e-4 * scale, err_msg=engine)


@TILED
def test_winograd_with_a_region_of_no_data(side, tile):
    x = real(1, 16, side, side)
    x[:, 5, 2:7, 3:] = -9999
    assert_as_onnxruntime(*convolution(x, abs(real(16, 16, 3, 3)) / 10, tile, pads=[1] * 4))


@TILED
@pytest.mark.parametrize("value", AWKWARD)
def test_winograd_with_outliers_among_the_weights(side, tile, value):
    """Where a huge weight meets a zero, the filter's other taps still count."""
    x, w = real(1, 16, side + 2, side + 2).clip(0, 1), real(72, 16, 3, 3) / 10
    w[3, 7, 0, 1] = w[70, 0, 2, 2] = value
    assert_as_onnxruntime(*convolution(x, w, tile))
