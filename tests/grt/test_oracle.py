import contextlib

import numpy as np
import pytest
from onnx import helper

import grt
from grt.baselines.oracle import compare
from support.networks import graph_model

FEEDS = {"x": np.array([4, 100, -1], np.float32)}
MODEL = graph_model([helper.make_node("Sqrt", ["x"], ["y"])], FEEDS).SerializeToString()


def test_errors_are_relative_to_the_largest_value():
    errors = compare(MODEL, FEEDS, {"y": np.array([2.005, 10, np.nan], np.float32)}, 1e-3)
    assert errors == {"y": pytest.approx(5e-4, rel=0.01)}


@pytest.mark.parametrize("wrong", [[2.1, 10, np.nan], [2, 10, 0], [np.nan, 10, np.nan], [2, 10]])
def test_a_wrong_output_is_an_error(wrong):
    with pytest.raises(grt.GpuError, match="output 'y'"):
        compare(MODEL, FEEDS, {"y": np.array(wrong, np.float32)}, 1e-3)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_only_a_model_in_half_precision_is_allowed_its_rounding(dtype):
    nodes = [
        helper.make_node("CastLike", ["x", "w"], ["narrow"]),
        helper.make_node("Mul", ["narrow", "w"], ["product"]),
        helper.make_node("CastLike", ["product", "x"], ["y"]),
    ]
    model = graph_model(nodes, FEEDS, weights={"w": np.ones(3, dtype)}).SerializeToString()
    with contextlib.nullcontext() if dtype == "float16" else pytest.raises(grt.GpuError):
        compare(model, FEEDS, {"y": FEEDS["x"] * np.float32(1.003)}, 1e-3)
