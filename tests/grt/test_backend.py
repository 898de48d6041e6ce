import unittest

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper

import grt.backend
from support.networks import graph_model


def test_it_pins_structural_inputs_by_itself():
    x = np.arange(6, dtype=np.float32)
    model = graph_model([helper.make_node("Reshape", ["x", "to"], ["y"])], {"x": x, "to": np.array([2, 3])})
    prepared = grt.backend.prepare(model)
    assert np.array_equal(prepared.run([x, np.array([2, 3])])[0], x.reshape(2, 3))
    assert np.array_equal(prepared.run({"x": -x, "to": np.array([3, 2])})["y"], -x.reshape(3, 2))
    with pytest.raises(grt.InputError, match="takes 2 inputs"):
        prepared.run([x])


def test_it_runs_a_single_node_and_refuses_by_name():
    x = np.array([[-1, 2], [3, 4]], np.float32)
    assert np.array_equal(grt.backend.run_node(helper.make_node("Relu", ["x"], ["y"]), [x])[0], x.clip(0))
    with pytest.raises(grt.Error, match="NonMaxSuppression"):
        grt.backend.run_node(helper.make_node("NonMaxSuppression", ["a", "b"], ["y"]), [x, x])
    assert [grt.backend.supports_device(name) for name in ("CPU", "CUDA")] == [True, False]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_onnxs_own_runner_drives_it():
    cases = onnx.backend.test.BackendTest(grt.backend).test_cases["OnnxBackendNodeModelTest"]
    names = ("test_gemm_all_attributes_cpu", "test_reshape_negative_dim_cpu", "test_top_k_cpu")
    result = unittest.TestResult()
    unittest.TestSuite(map(cases, names)).run(result)
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (3, [], [], [])
