"""Operators whose addresses come from data."""

import numpy as np
import pytest
from onnx.helper import make_node

from gpuspec import shader_code
from gpustack.program import Region
from grt.errors import InputError
from grt.model import Model
from support.networks import compiled, graph_model, run_job
from support.random_nodes import check_alone
from support.single_nodes import computed, counting

SECRET = 777
OPERATORS = "Gather GatherElements GatherND Scatter ScatterElements ScatterND TensorScatter ReverseSequence"


@pytest.mark.parametrize("op", OPERATORS.split())
def test_random_nodes_match_onnxruntime(op):
    check_alone(op)


def run_watched(model, feeds):
    """The output and the flag. All unwritten memory is secret, and a job may change only its own result."""
    split = Model.load(model).split()
    program = compiled(split)
    secrets = {
        region: np.full(size // 4 + 1, SECRET, np.float32) for region, size in program.region_sizes.items()
    }
    regions = {region: floats.view(np.uint8) for region, floats in secrets.items()}

    def memory(place, source=regions):
        return source[place.region][place.offset : place.offset + place.size]

    flag = regions[Region.STATUS][:4]
    flag[:] = 0
    values = [*split.weights(), *(feeds[info.name] for info in split.inputs)]
    for tensor, value in zip(program.weights + program.inputs, values, strict=True):
        memory(tensor.place).view(tensor.dtype)[:] = value.ravel()
    for job in program.setup_jobs + program.jobs:
        shader = shader_code.decode(job.code)
        wanted = {region: data.copy() for region, data in regions.items()}
        run_job(job, [memory(place).data for place in job.buffers])
        result = job.buffers[shader.output.buffer]
        memory(result, wanted)[:] = memory(result)
        wanted[Region.STATUS][:4] = flag
        assert all(np.array_equal(regions[region], wanted[region]) for region in regions), job.label
    return memory(program.outputs[0].place).view(np.float32), bool(flag.any())


# Each has data of shape [3, 3], and one index to vary: the operator, its opset and attributes, that index
# in its place, the shape of the updates, and the valid values.
INDEXED = [
    ("Gather", 13, {}, lambda i: [0, i], None, range(-3, 3)),
    ("Gather", 13, {"axis": 1}, lambda i: i, None, range(-3, 3)),
    ("GatherElements", 13, {}, lambda i: [[0, i, 1]], None, range(-3, 3)),
    ("GatherND", 13, {}, lambda i: [[i]], None, range(-3, 3)),
    ("GatherND", 13, {}, lambda i: [[1, i]], None, range(-3, 3)),
    ("GatherND", 13, {}, lambda i: [[i, 1]], None, range(-3, 3)),
    ("GatherND", 13, {"batch_dims": 1}, lambda i: [[0], [i], [0]], None, range(-3, 3)),
    ("Scatter", 9, {}, lambda i: [[0, i]], (1, 2), range(-3, 3)),
    ("ScatterElements", 18, {"axis": 1, "reduction": "max"}, lambda i: [[0, i]], (1, 2), range(-3, 3)),
    ("ScatterND", 18, {}, lambda i: [[i]], (1, 3), range(-3, 3)),
    ("ScatterND", 18, {}, lambda i: [[1, i]], (1,), range(-3, 3)),
    ("ScatterND", 29, {"reduction": "mean"}, lambda i: [[i, 1]], (1,), range(-3, 3)),
    ("TensorScatter", 24, {"axis": 1}, lambda i: [0, i, 0], (3, 2), range(2)),
    ("ReverseSequence", 10, {}, lambda i: [1, i, 2], None, range(4)),
]


@pytest.mark.parametrize(("op", "opset", "attributes", "indices", "updates", "valid"), INDEXED)
def test_an_index_out_of_range_is_flagged_and_reaches_nothing_else(
    op, opset, attributes, indices, updates, valid
):
    """The data is a view into the middle of a secret, so that even a near miss would show."""
    feeds = {"framed": np.pad(counting(3, 3), 2, constant_values=SECRET), "i": np.array(indices(0))}
    if updates:
        feeds["updates"] = counting(*updates)
    inputs = ["i", "updates"][: len(feeds) - 1][:: -1 if op == "TensorScatter" else 1]
    bounds = {"starts": [2, 2], "ends": [5, 5]}
    crop = make_node("Slice", ["framed", *bounds], ["data"])
    if opset < 10:
        crop = make_node("Slice", ["framed"], ["data"], **bounds)
    nodes = [crop, make_node(op, ["data", *inputs], ["y"], **attributes)]
    model = graph_model(nodes, feeds, weights=bounds, opset=opset)
    # Three times the last of these wraps round to 2.
    for index in (*range(-5, 6), 2**32, 2**63 - 1, -(2**63), 2**64 // 3 + 1):
        y, flagged = run_watched(model, feeds | {"i": np.array(indices(index))})
        assert flagged == (index not in valid), index
        assert ((y >= 1) & (y <= 9)).all(), index


def test_a_constant_index_out_of_range_is_refused_on_the_host():
    with pytest.raises(InputError, match="an index is out of range"):
        computed("GatherND", [[1, 2], [3, 4]], [[0, 2]])


def test_of_two_updates_to_one_element_the_last_stays():
    y = computed("ScatterND", counting(2, 2), np.array([[1], [-1]]), 10 * counting(2, 2))
    assert y.tolist() == [[1, 2], [30, 40]]


def test_a_mean_of_integers_rounds_down_and_does_not_overflow():
    top = 2**63 - 1
    data, updates = np.array([top, -1, 5]), np.array([top, top - 1, -2])
    y = computed("ScatterElements", data, np.array([0, 0, 1]), updates, reduction="mean", opset=29)
    assert y.tolist() == [top - 1, -2, 5]


def test_a_circular_cache_takes_any_start():
    starts = np.array([-1, 2**63 - 1])
    y = computed("TensorScatter", counting(2, 3), -counting(2, 2), starts, axis=1, mode="circular", opset=24)
    assert y.tolist() == [[-2, 2, -1], [4, -3, -4]]


def test_no_indices_change_nothing_and_gather_nothing():
    nowhere = np.zeros((0, 2), np.int64)
    assert computed("GatherND", counting(2, 2, 3), nowhere).shape == (0, 3)
    assert computed("ScatterND", counting(2, 2), nowhere, counting(0)).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("GatherElements", [counting(2, 2), [[0, 0, 0]]], {}, "do not fit"),
        ("GatherElements", [counting(2, 2), [0]], {}, "do not fit"),
        ("GatherND", [counting(2), [[0, 0]]], {}, "name 2 axes, and the data has 1"),
        ("GatherND", [counting(2, 2), [[0]]], {"batch_dims": 1}, "do not share 1 batch axes"),
        ("GatherND", [counting(2, 0), [[0, 0]]], {}, "every index is out of range"),
        ("ScatterND", [counting(2, 2), [[0]], counting(1, 3)], {}, r"updates must have shape \[1, 2\]"),
        ("ScatterND", [counting(2), [[0]], counting(1)], {"reduction": "mean"}, "only none, add, mul"),
        ("ReverseSequence", [counting(2, 2), [1]], {}, "must hold 2 lengths"),
    ],
)
def test_refusals_name_the_cause(op, inputs, attributes, message):
    with pytest.raises(InputError, match=message):
        computed(op, *inputs, **attributes)
