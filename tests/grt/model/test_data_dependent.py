"""Sizes, branches and loops that depend on data, with nothing pinned, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

from gpustack import skeleton
from grt.errors import BoundExceeded, InputError, SizeRefused
from grt.model import Model, NeedsPins
from support.engines import cuda_engine
from support.networks import OnEngine, assert_same_outputs, graph_model, oracle

RNG = np.random.default_rng(0)
_TYPES = {"i": TensorProto.INT64, "go": TensorProto.BOOL}


def real(*shape):
    return RNG.standard_normal(shape, np.float32)


def body(nodes, inputs=(), outputs=("r",), **weights):
    infos = [
        helper.make_tensor_value_info(
            name, _TYPES.get(name, TensorProto.FLOAT), [] if name in _TYPES else None
        )
        for name in inputs
    ]
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    return helper.make_graph(
        nodes, "body", infos, [onnx.ValueInfoProto(name=name) for name in outputs], stored
    )


def follows(nodes, stream, outputs=("y",), weights=None, opset=17, shapes=None, engine=None, **options):
    """Splits once, checks every run of the stream, and returns the runner."""
    model = graph_model(nodes, stream[0], outputs, weights, opset)
    for info in model.graph.input:
        for dim, size in zip(
            info.type.tensor_type.shape.dim, (shapes or {}).get(info.name, ()), strict=False
        ):
            if isinstance(size, range):
                dim.Clear()
    split = Model.load(model).split(shapes or {}, **options)
    assert not split.pins
    assert Model.load(model).split_as(split.input_spec).skeleton == split.skeleton
    runner = OnEngine(split, engine)
    for feeds in stream:
        assert_same_outputs(runner.run(feeds), oracle(model, feeds))
    return runner


def varied(name, values, **same):
    return [{**same, name: np.asarray(value)} for value in values]


@pytest.mark.parametrize("shape", [(7,), (3, 4), (2, 1, 5)])
def test_non_zero_from_none_to_all(shape):
    stream = varied("x", [np.maximum(real(*shape) + shift, 0) for shift in (0, 9, -9, 1)])
    follows([make_node("NonZero", ["x"], ["y"])], stream)


@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -1}])
def test_compress(axis):
    masks = [[True, False, True], [False] * 3, [True] * 3]
    follows([make_node("Compress", ["x", "mask"], ["y"], **axis)], varied("mask", masks, x=real(3, 4)))


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": 1}])
def test_unique(axis, is_sorted):
    stream = varied("x", [RNG.integers(0, most, (6, 3)).astype(np.float32) for most in (2, 1, 50, 2)])
    outputs = ["y", "first", "inverse", "counts"]
    follows([make_node("Unique", ["x"], outputs, sorted=is_sorted, **axis)], stream, outputs)


def test_unique_of_a_length_that_varies():
    stream = varied("x", [RNG.integers(0, 4, length) for length in (9, 1, 30)])
    follows([make_node("Unique", ["x"], ["y"])], stream, shapes={"x": [range(33)]})


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("given", [1, 2, 3])
def test_non_max_suppression_with_its_settings_as_inputs(centred, given):
    stream = []
    for most, overlap, least in ((5, 0.3, 0.2), (0, 0.5, 0), (2**62, 0.9, -9), (3, 0, 9)):
        settings = {"most": np.int64([most]), "overlap": np.float32([overlap]), "least": np.float32([least])}
        stream.append({"b": abs(real(2, 30, 4)), "s": real(2, 3, 30), **dict(list(settings.items())[:given])})
    follows([make_node("NonMaxSuppression", list(stream[0]), ["y"], center_point_box=centred)], stream)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("transform", ["half_pixel", "output_half_pixel"])
def test_roi_align_of_any_number_of_regions(mode, samples, transform):
    def regions(count):
        corners = RNG.uniform(-4, 20, (count, 2)).astype(np.float32)
        boxes = np.hstack([corners, corners + RNG.uniform(0.5, 14, (count, 2)).astype(np.float32)])
        return {"x": real(2, 3, 9, 11), "boxes": boxes, "image": RNG.integers(0, 2, count)}

    settings = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": samples}
    node = make_node(
        "RoiAlign",
        ["x", "boxes", "image"],
        ["y"],
        mode=mode,
        coordinate_transformation_mode=transform,
        **settings,
    )
    shapes = {"boxes": [range(9), 4], "image": [range(9)]}
    runner = follows([node], [regions(count) for count in (5, 0, 8)], shapes=shapes)
    with pytest.raises(IndexError):
        runner.run(regions(1) | {"image": np.array([-1])})


def test_top_k_with_a_computed_k():
    node = make_node("TopK", ["x", "k"], ["y", "where"])
    runner = follows([node], varied("k", [[2], [0], [6]], x=real(3, 6)), ["y", "where"])
    with pytest.raises(SizeRefused, match=r"TopK.*is 7, and must be at most 6") as caught:
        runner.run({"x": real(3, 6), "k": np.array([7])})
    assert not isinstance(caught.value, BoundExceeded)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_range_of_computed_ends_and_step(dtype):
    triples = [(0, 5, 1), (7, -3, -4), (3, 3, 2), (2, 9, -1), (-5, 6, 3)]
    stream = [
        dict(zip("abc", (np.array(number, dtype) for number in triple), strict=True)) for triple in triples
    ]
    runner = follows([make_node("Range", list("abc"), ["y"])], stream)
    with pytest.raises(SizeRefused, match="delta must not be 0"):
        runner.run(stream[0] | {"c": np.array(0, dtype)})


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_slice_with_computed_ends(step):
    ends = (-(2**63), -9, -2, 0, 3, 7, 99, 2**31 - 1, 2**63 - 1)
    stream = [{"x": real(2, 7), "a": np.array([a]), "b": np.array([b])} for a in ends for b in ends]
    node = make_node("Slice", ["x", "a", "b", "axis", "step"], ["y"])
    follows([node], stream, weights={"axis": [1], "step": [step]})


def test_reshape_to_a_computed_shape_plans_memory_for_its_count():
    nodes = [make_node("Reshape", ["x", "to"], ["a"]), make_node("Softmax", ["a"], ["y"])]
    shapes = [[40, 30, 20], [0, -1, 2], [1, 1, -1], [-1, 0, 0]]
    runner = follows(nodes, varied("to", shapes, x=real(20, 30, 40)))
    assert sum(runner.program.region_sizes.values()) < 8 * 4 * 24_000
    for bad in ([7, -1, 1], [-1, -1, 2], [24_000, 24_000, 1], [-2, -3, 4000]):
        with pytest.raises(SizeRefused, match="Reshape"):
            runner.run({"x": real(20, 30, 40), "to": np.array(bad)})


def test_expand_tile_and_pad_to_computed_sizes():
    follows(
        [make_node("Expand", ["x", "to"], ["y"])],
        varied("to", [[2, 1, 6], [1, 3, 1], [0, 3, 2]], x=real(3, 1)),
    )
    follows(
        [make_node("Tile", ["x", "times"], ["y"])], varied("times", [[2, 3], [1, 1], [0, 2]], x=real(3, 2))
    )
    pads = [[1, 0, 2, 3], [0, 0, 0, 0], [-1, 2, 0, -1]]
    follows([make_node("Pad", ["x", "pads"], ["y"])], varied("pads", pads, x=real(3, 4)))


def test_a_nodes_bound_suits_the_largest_of_its_sizes():
    nodes = [
        make_node("Clip", ["a", "zero", "few"], ["rows"]),
        make_node("Clip", ["b", "zero", "many"], ["columns"]),
        make_node("Concat", ["rows", "columns"], ["shape"], axis=0),
        make_node("Expand", ["x", "shape"], ["y"]),
    ]
    weights = {"zero": np.int64(0), "few": np.int64(2), "many": np.int64(50)}
    runner = follows(nodes, varied("b", [[3], [99]], a=np.array([9]), x=real(1, 1)), weights=weights)
    assert runner.split.bounds == {"y": 50}


def counted_to(limit="n"):
    return [make_node("Range", ["zero", limit, "one"], ["y"])], {"zero": np.int64(0), "one": np.int64(1)}


def test_passing_a_bound_is_an_error_that_names_it_and_never_a_cut_result():
    nodes, weights = counted_to()
    runner = follows(nodes, varied("n", [10, 0]), weights=weights, bounds={"y": 10})
    with pytest.raises(
        BoundExceeded, match=r"size of 11 or more, and the bound is 10.*--bound y=N"
    ) as caught:
        runner.run({"n": np.array(11)})
    assert (caught.value.name, caught.value.needed) == ("y", 11)
    assert runner.run({"n": np.array(3)})["y"].tolist() == [0, 1, 2]
    assert follows(nodes, varied("n", [4096]), weights=weights).split.bounds == {"y": 4096}
    for bounds, cause in (({"z": 4}, "no bound 'z'; it has 'y'"), ({"*": 0}, "an integer from 1")):
        with pytest.raises(InputError, match=cause):
            follows(nodes, varied("n", [1]), weights=weights, bounds=bounds)


def test_a_limit_that_follows_from_the_shapes_is_the_default():
    nodes, weights = counted_to("count")
    counting = [
        make_node("Cast", ["mask"], ["ones"], to=TensorProto.INT64),
        make_node("ReduceSum", ["ones"], ["count"], keepdims=0),
    ]
    stream = varied("mask", [np.ones(9000, bool), real(9000) > 0])
    assert follows(counting + nodes, stream, weights=weights).split.bounds == {"y": 9000}


def choice(condition, then, otherwise, result="y"):
    return make_node("If", [condition], [result], "choice", then_branch=then, else_branch=otherwise)


@pytest.mark.parametrize("engine", [lambda: None, cuda_engine], ids=["cpu", "cuda"])
def test_nested_branches_give_results_of_different_shapes(engine):
    doubled = body([make_node("Concat", ["t", "t"], ["s"], axis=0)], outputs=["s"])
    positives = body(
        [
            make_node("Greater", ["t", "zero"], ["mask"]),
            make_node("Compress", ["t", "mask"], ["s"]),
        ],
        outputs=["s"],
        zero=np.float32(0),
    )
    nodes = [
        make_node("Tanh", ["x"], ["t"]),
        choice(
            "a", body([choice("b", doubled, positives, "r")]), body([make_node("Neg", ["x"], ["r"])]), "u"
        ),
        make_node("Softmax", ["u"], ["y"]),
    ]
    flags = [(True, True), (True, False), (False, True), (False, False), (True, False)]
    stream = [{"x": real(6), "a": np.array(a), "b": np.array(b)} for a, b in flags]
    follows(nodes, stream, engine=engine())


def test_a_branch_that_is_not_taken_neither_runs_nor_checks():
    looks_up = body([make_node("Gather", ["x", "index"], ["a"]), make_node("Reshape", ["a", "to"], ["r"])])
    nodes = [choice("c", looks_up, body([make_node("Neg", ["x"], ["r"])]))]
    bad = {"x": real(3), "index": np.array([7, 0]), "to": np.array([5])}
    good = {"x": real(3), "index": np.array([2, 0]), "to": np.array([2])}
    runner = follows(nodes, [bad | {"c": np.array(False)}, good | {"c": np.array(True)}])
    with pytest.raises(SizeRefused, match=r"'choice' \(If\) > node 1 \(Reshape\)"):
        runner.run(bad | {"c": np.array(True)})


def test_a_branch_that_cannot_take_the_shapes_fails_only_the_runs_that_take_it():
    squeezed = body([make_node("Squeeze", ["x", "axes"], ["r"])], axes=[0])
    nodes = [choice("c", squeezed, body([make_node("Neg", ["x"], ["r"])]))]
    feeds = {"x": real(2, 3), "c": np.array(False)}
    runner = OnEngine(Model.load(graph_model(nodes, feeds)).split())
    assert np.array_equal(runner.run(feeds)["y"], -feeds["x"])
    with pytest.raises(SizeRefused, match=r"takes a branch that fails for these shapes.*Squeeze"):
        runner.run({"x": real(2, 3), "c": np.array(True)})


def test_branches_of_different_ranks_still_need_a_pin():
    nodes = [choice("c", body([make_node("Flatten", ["x"], ["r"])]), body([make_node("Neg", ["x"], ["r"])]))]
    with pytest.raises(NeedsPins, match=r"rank 2 in one case.*rank 1.*'c'.*--pin"):
        Model.load(graph_model(nodes, {"x": real(3), "c": np.array(True)})).split()


def halving(count="", outputs=("y", "all")):
    """Halves x, and collects it, until its sum is below 1."""
    step = [
        make_node("Mul", ["state", "half"], ["next"]),
        make_node("ReduceSum", ["next"], ["sum"], keepdims=0),
        make_node("Greater", ["sum", "one"], ["again"]),
        make_node("Neg", ["next"], ["seen"]),
    ]
    graph = body(
        step, ["i", "go", "state"], ["again", "next", "seen"], half=np.float32(0.5), one=np.float32(1)
    )
    return make_node("Loop", [count, "start", "x"], list(outputs), "loop", body=graph)


def test_a_loop_that_its_data_ends_runs_up_to_its_bound():
    stream = varied("x", [np.float32([size, 1]) for size in (100, 0, 250)], start=np.array(True))
    runner = follows([halving()], stream, ["y", "all"], bounds={"*": 8})
    assert runner.run(stream[0] | {"start": np.array(False)})["all"].shape == (0, 2)
    with pytest.raises(BoundExceeded, match=r"'loop'.*9 or more, and the bound is 8"):
        runner.run({"x": np.float32([300, 1]), "start": np.array(True)})


def test_a_loop_with_a_computed_count_and_a_state_that_grows():
    step = [
        make_node("Identity", ["go"], ["again"]),
        make_node("Gather", ["table", "i"], ["row"]),
        make_node("Concat", ["state", "row"], ["next"], axis=0),
    ]
    graph = body(step, ["i", "go", "state"], ["again", "next"], table=real(5, 2))
    node = make_node("Loop", ["n", "", "x"], ["y"], body=graph)
    runner = follows([node], varied("n", [3, 0, 5, -1], x=real(1)))
    with pytest.raises(SizeRefused, match="trip 5 fails"):
        runner.run({"x": real(1), "n": np.array(6)})


@pytest.mark.parametrize("backward", [0, 1])
def test_a_scan_over_a_length_that_varies(backward):
    step = [make_node("Add", ["total", "item"], ["next"]), make_node("Neg", ["next"], ["seen"])]
    node = make_node(
        "Scan",
        ["start", "x"],
        ["y", "all"],
        body=body(step, ["total", "item"], ["next", "seen"]),
        num_scan_inputs=1,
        scan_input_directions=[backward],
        scan_output_directions=[backward],
    )
    stream = varied("x", [real(length, 3) for length in (4, 1, 6)], start=real(3))
    follows([node], stream, ["y", "all"], shapes={"x": [range(1, 7), 3]})


def draw(node, feeds, seed=0):
    split = Model.load(graph_model([node], feeds)).split()
    return OnEngine(split, seed=seed)


@pytest.mark.parametrize(
    ("op", "attributes", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomUniformLike", {"low": -1.0, "high": 5.0}, 2, 3**0.5),
        ("RandomNormal", {"shape": [100, 200]}, 0, 1),
        ("RandomUniform", {"shape": [100, 200], "dtype": TensorProto.FLOAT16}, 0.5, 12**-0.5),
        ("Bernoulli", {}, 0.2, 0.4),
    ],
)
def test_random_operators_have_their_distributions_and_follow_the_seed(op, attributes, mean, deviation):
    feeds = {} if "shape" in attributes else {"x": np.full((100, 200), 0.2, np.float32)}
    node = make_node(op, list(feeds), ["y"], **attributes)
    runner = draw(node, feeds)
    first, second = (runner.run(feeds)["y"].astype(np.float64) for _ in range(2))
    assert first.shape == (100, 200) and not np.array_equal(first, second)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.03 * deviation)
    assert np.array_equal(draw(node, feeds).run(feeds)["y"], first)
    assert not np.array_equal(draw(node, feeds, seed=1).run(feeds)["y"], first)


def test_multinomial_follows_its_logits():
    feeds = {"x": np.log(np.float32([[1, 1e-30, 3], [1e-30, 1, 1e-30]]))}
    drawn = draw(make_node("Multinomial", ["x"], ["y"], sample_size=4000), feeds).run(feeds)["y"]
    shares = [np.bincount(row, minlength=3) / 4000 for row in drawn]
    assert drawn.dtype == np.int32 and np.allclose(shares, [[0.25, 0, 0.75], [0, 1, 0]], atol=0.03)


def test_two_nodes_draw_apart_and_a_nodes_own_seed_overrides_the_runs():
    nodes = [make_node("RandomNormal", [], [name], shape=[9]) for name in "yz"]
    nodes.append(make_node("RandomNormal", [], ["own"], shape=[9], seed=4.0))
    split = Model.load(graph_model(nodes, {}, ["y", "z", "own"])).split()
    first, second = (OnEngine(split, seed=seed).run({}) for seed in (1, 2))
    assert not np.array_equal(first["y"], first["z"]) and np.array_equal(first["own"], second["own"])


def test_the_recorder_gets_no_value_that_only_data_meets():
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Mul", ["shape", "secret"], ["y"]),
    ]
    stream = varied("x", [real(3), real(5)])
    runner = follows(nodes, stream, weights={"secret": [123457]}, shapes={"x": [range(1, 9)]})
    assert not any(
        isinstance(given, skeleton.Structural)
        for node in skeleton.decode(runner.split.skeleton).nodes
        for given in node.inputs
    )
