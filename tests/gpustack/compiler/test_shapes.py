"""Operators that rearrange, pad or generate tensors."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.helper import make_node

from gpustack import skeleton
from grt.errors import InputError
from support.networks import assert_matches_oracle, compiled, graph_model
from support.random_nodes import check_alone
from support.single_nodes import assert_agrees, computed, counting, single

OPERATORS = """Shape Size Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile DepthToSpace SpaceToDepth
Concat Split Slice Pad CenterCropPad ConstantOfShape Range EyeLike Trilu OneHot NonZero Compress"""


@pytest.mark.parametrize("op", OPERATORS.split())
def test_random_nodes_match_onnxruntime(op):
    check_alone(op)


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_a_backward_slice_to_the_largest_integer_runs_to_the_start(end):
    assert computed("Slice", counting(4), [-2], [end], [0], [-1]).tolist() == [3, 2, 1]


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_padding_may_be_longer_than_the_axis(mode, size):
    y = computed("Pad", counting(size), [9, 11], mode=mode, opset=19)
    np.testing.assert_array_equal(y, np.pad(counting(size), (9, 11), mode))


def test_constant_padding_of_nothing_is_all_filler():
    assert computed("Pad", counting(0), [1, 1], np.float32(7)).tolist() == [7, 7]
    assert computed("Pad", counting(3), [-5, 4], np.float32(7)).tolist() == [7, 7]


def test_constant_padding_takes_two_jobs_at_any_rank():
    split = assert_matches_oracle(*single("Pad", counting(2, 2, 2, 2), [1] * 8))
    assert len(compiled(split).jobs) == 2


@pytest.mark.parametrize(
    "bounds", [(0, 1, 0.1), (0, 0.3, 0.1), (0.1, 0.7, 0.2), (5, -1.5, -0.25), (1, 0, 1), (-1, 1.1, 0.3)]
)
def test_a_range_of_floats_is_as_long_as_onnxruntime_makes_it(bounds):
    assert_agrees("Range", *map(np.float32, bounds))


def test_a_range_of_integers_is_exact():
    y = computed("Range", *map(np.int64, (2**62 + 1, 2**62 + 8, 3)))
    assert y.tolist() == [2**62 + 1, 2**62 + 4, 2**62 + 7]


def test_a_long_constant_mask_selects_in_few_jobs():
    mask = np.random.default_rng(0).random(4096) < 0.5
    nodes = [make_node("Compress", ["x", "mask"], ["y"]), make_node("NonZero", ["mask"], ["where"])]
    feeds = {"x": counting(4096)}
    split = assert_matches_oracle(graph_model(nodes, feeds, ["y", "where"], {"mask": mask}), feeds)
    assert len(compiled(split).jobs) < 100


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("Pad", lambda number: [[1, 0, 0, 1], np.float32(number)]),
        ("Trilu", lambda number: [np.int64(number)]),
        ("Gather", lambda number: [[number]]),
    ],
)
def test_fillers_diagonals_and_indices_stay_out_of_the_skeleton(op, inputs):
    first, second = (assert_matches_oracle(*single(op, counting(3, 3), *inputs(number))) for number in (1, 2))
    assert first.skeleton == second.skeleton


def test_large_masks_and_position_tables_become_weights():
    lowest = numpy_helper.from_array(np.float32([-9]))
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("ConstantOfShape", ["shape"], ["full"], value=lowest),
        make_node("Trilu", ["full", "one"], ["causal"]),
        make_node("Add", ["x", "causal"], ["masked"]),
        make_node("Size", ["x"], ["count"]),
        make_node("Range", ["count", "zero", "back"], ["numbers"]),
        make_node("Sub", ["numbers", "one"], ["positions"]),
        make_node("Reshape", ["masked", "flat"], ["row"]),
        make_node("Gather", ["row", "positions"], ["y"]),
    ]
    feeds = {"x": counting(512, 512) % 7}
    weights = {"zero": 0, "one": 1, "back": -1, "flat": [-1]}
    split = assert_matches_oracle(graph_model(nodes, feeds, weights=weights), feeds)
    plan = skeleton.decode(split.skeleton)
    assert [node.op for node in plan.nodes] == ["Add", "Reshape", "Gather"]
    assert [slot.shape for slot in plan.weights] == [(512, 512), (512 * 512,)]
    assert len(split.skeleton) < 400


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Expand", [counting(3), [2]], {}, "do not broadcast"),
        ("Expand", [counting(1), [2**40]], {}, "exceeds the limit"),
        ("Tile", [counting(3), [2**40]], {}, "exceeds the limit"),
        ("Tile", [counting(3), [-1]], {}, "a count of 0 or more"),
        ("Reshape", [counting(4), [-1, -1]], {}, "more than one size open"),
        ("ConstantOfShape", [[2, -1]], {}, "negative size"),
        ("ConstantOfShape", [[2**40]], {}, "exceeds the limit"),
        ("Range", [np.int64(0), np.int64(2**62), np.int64(1)], {}, "too large"),
        ("Range", [np.float32(0), np.float32(np.inf), np.float32(1)], {}, "single finite number"),
        ("Range", [np.int64(0), np.int64(1), np.int64(0)], {}, "delta must not be 0"),
        ("Pad", [counting(3), [0, 2**40]], {}, "exceeds the limit"),
        ("Pad", [counting(3), [0, 2**40]], {"mode": "edge"}, "exceeds the limit"),
        ("Pad", [counting(3), [-2, -2]], {}, "4 elements cannot be cropped"),
        ("Pad", [counting(0), [1, 1]], {"mode": "edge"}, "nothing to pad it with"),
        ("Split", [counting(3), [2]], {}, "add up to 3"),
        ("DepthToSpace", [counting(1, 3, 2, 2)], {"blocksize": 2}, "do not divide"),
        ("OneHot", [np.array([1]), np.int64(0), counting(2)], {}, "depth must be"),
    ],
)
def test_refusals_name_the_cause(op, inputs, attributes, message):
    with pytest.raises(InputError, match=message):
        computed(op, *inputs, **attributes)
