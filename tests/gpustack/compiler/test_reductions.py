"""Reductions, running totals and orderings."""

import numpy as np
import pytest

from grt.errors import InputError
from support.random_nodes import check_alone
from support.single_nodes import assert_agrees, computed, counting

EMPTY_SETS = {
    "ReduceSum": 0,
    "ReduceSumSquare": 0,
    "ReduceL1": 0,
    "ReduceL2": 0,
    "ReduceProd": 1,
    "ReduceMax": -np.inf,
    "ReduceMin": np.inf,
    "ReduceLogSum": -np.inf,
    "ReduceLogSumExp": -np.inf,
}
OTHERS = "ReduceMean GlobalAveragePool GlobalMaxPool GlobalLpPool ArgMax ArgMin Softmax LogSoftmax Hardmax"


@pytest.mark.parametrize("op", [*EMPTY_SETS, *OTHERS.split(), "CumSum", "CumProd", "TopK"])
def test_random_nodes_match_onnxruntime(op):
    check_alone(op)


@pytest.mark.parametrize(("op", "neutral"), EMPTY_SETS.items())
def test_an_empty_set_gives_the_neutral_element(op, neutral):
    assert computed(op, counting(2, 0), [1], keepdims=0).tolist() == [neutral] * 2


@pytest.mark.parametrize(("dtype", "lowest", "highest"), [(np.int8, -128, 127), (np.bool_, False, True)])
def test_the_extremes_of_an_empty_set_are_those_of_the_type(dtype, lowest, highest):
    assert computed("ReduceMax", np.zeros(0, dtype), opset=20) == lowest
    assert computed("ReduceMin", np.zeros(0, dtype), opset=20) == highest


def test_log_sum_exp_is_stable():
    x = np.array([[1000, 1000], [-1000, -1000], [-np.inf, -np.inf], [np.inf, 0], [-np.inf, 3]], np.float32)
    wanted = [1000 + np.log(2), -1000 + np.log(2), -np.inf, np.inf, 3]
    np.testing.assert_allclose(computed("ReduceLogSumExp", x, [1], keepdims=0), wanted, rtol=1e-6)


def test_log_softmax_keeps_what_softmax_rounds_to_zero():
    assert computed("LogSoftmax", np.array([1e4, 0, -np.inf], np.float32)).tolist() == [0, -1e4, -np.inf]


def test_sums_are_kept_wider_than_their_type():
    halves = np.full(5000, 300, np.float16)
    assert computed("ReduceMean", halves) == 300
    assert computed("ReduceL2", halves) == np.float16(300 * np.sqrt(5000))
    assert computed("CumSum", np.ones(5000, np.float16), np.int64(0))[-1] == 5000
    assert computed("ReduceMean", np.full(4, 2**30, np.int32)) == 2**30


def test_norms_of_integers_round_toward_zero():
    assert_agrees("ReduceL2", np.array([[3, 4], [-2, 5]], np.int32), [1])


def test_top_k_tells_large_integers_apart_and_may_take_none():
    x = np.array([2**62, 2**62 + 1, -(2**63), 2**62])
    for k in (0, 4):
        assert_agrees("TopK", x, [k], outputs=("y", "positions"))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("TopK", [counting(3), [4]], {}, "k is 4, and the axis has 3"),
        ("TopK", [counting(3), [1, 2]], {}, "k must be a single integer"),
        ("ArgMax", [counting(0, 2)], {}, "axis 0 is empty"),
        ("ReduceSum", [counting(3), [1]], {}, "axis 1 does not exist"),
        ("ReduceSum", [counting(3)], {"axes": [0]}, "'axes' is not supported in opset 18"),
        ("GlobalLpPool", [counting(1, 1, 2)], {"p": 0}, "p must be positive"),
    ],
)
def test_refusals_name_the_cause(op, inputs, attributes, message):
    with pytest.raises(InputError, match=message):
        computed(op, *inputs, **attributes)
