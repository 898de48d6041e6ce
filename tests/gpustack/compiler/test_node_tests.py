"""A seeded sample of ONNX's own node tests, on the engine: each passes, or is refused."""

import copy
import random
import sys

import numpy as np
import onnx

import node_tests
from grt.errors import InputError
from grt.model import Model, NeedsPins
from support.networks import run_on_engine

SAMPLE = 300


def outputs_of(case):
    model, pins = Model.load(case.model), {}
    inputs = zip(model.inputs, case.data_sets[0][0], strict=True)
    feeds = {info.name: np.asarray(node_tests.as_array(value)) for info, value in inputs}
    while True:
        try:
            split = model.split({name: feed.shape for name, feed in feeds.items()}, {}, pins)
            return list(run_on_engine(split, feeds).values())
        except NeedsPins as needed:
            pins |= {name: feeds[name] for name in needed.inputs}


def test_no_answer_is_wrong_and_most_are_given():
    passed = 0
    for case in random.Random(0).sample(node_tests.decidable_cases(), SAMPLE):
        try:
            outputs = outputs_of(case)
        except InputError:
            continue
        node_tests.assert_right_outputs(case, outputs)
        passed += 1
    assert passed >= 0.75 * SAMPLE


def test_the_script_counts_passes_refusals_and_wrong_answers(monkeypatch, capsys):
    cases = {case.name: case for case in node_tests.decidable_cases()}
    falsified = copy.copy(cases["test_neg"])
    falsified.data_sets = [(inputs, inputs) for inputs, _ in falsified.data_sets]
    chosen = [cases["test_abs"], cases["test_string_concat"], falsified]
    monkeypatch.setattr(node_tests, "decidable_cases", lambda: chosen)
    monkeypatch.setattr(sys, "argv", ["node_tests.py"])
    assert node_tests.main() == 1
    expected = f"wrong: test_neg\nonnx {onnx.__version__}: 1 passed, 1 refused, 1 wrong\n"
    assert capsys.readouterr().out == expected
