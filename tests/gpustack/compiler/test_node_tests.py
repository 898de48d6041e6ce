"""A seeded sample of ONNX's own node tests, on the engine: each passes, or is refused."""

import random
import re

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from grt.errors import InputError
from grt.model import Model, NeedsPins
from support.networks import run_on_engine

SAMPLE = 300
# They have no one right answer: random draws, and a pooling divisor that onnxruntime disputes.
UNDECIDED = re.compile(
    r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?"
    r"|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)


def array(value):
    return np.asarray(onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value)


def outputs_of(case):
    model, pins = Model.load(case.model), {}
    feeds = {port.name: array(value) for port, value in zip(model.inputs, case.data_sets[0][0], strict=True)}
    while True:
        try:
            split = model.split({name: feed.shape for name, feed in feeds.items()}, {}, pins)
            return list(run_on_engine(split, feeds).values())
        except NeedsPins as needed:
            pins |= {name: feeds[name] for name in needed.inputs}


@pytest.mark.filterwarnings("ignore")  # of the code in onnx that makes the cases
def test_no_answer_is_wrong_and_most_are_given():
    cases = [case for case in load_model_tests(kind="node") if not UNDECIDED.fullmatch(case.name)]
    passed = 0
    for case in random.Random(0).sample(sorted(cases, key=lambda case: case.name), SAMPLE):
        try:
            outputs = outputs_of(case)
        except InputError:
            continue
        for have, want in zip(outputs, map(array, case.data_sets[0][1]), strict=True):
            assert (have.dtype, have.shape) == (want.dtype, want.shape), case.name
            if want.dtype.kind == "f":
                slack = 1e-2 if want.dtype == np.float16 else 1e-5
                np.testing.assert_allclose(have, want, max(case.rtol, 1e-3), slack, err_msg=case.name)
            else:
                np.testing.assert_array_equal(have, want, err_msg=case.name)
        passed += 1
    assert passed >= 0.75 * SAMPLE
