"""Runs ONNX's own node tests through record and replay, and counts the outcomes.

Run it as `python scripts/node_tests.py`. It exits with 1 if any answer is wrong. A model that grt refuses is
counted, but is not a failure.
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

import grt
import grt.backend

# These have no single right answer: random draws, and a pooling divisor that onnxruntime disputes.
_UNDECIDED = re.compile(
    r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?"
    r"|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)


def decidable_cases() -> list[TestCase]:
    """Returns ONNX's node tests that have a single right answer, sorted by name."""
    with warnings.catch_warnings(action="ignore"):  # onnx's code overflows on purpose while it makes them.
        cases = load_model_tests(kind="node")
    return sorted((case for case in cases if not _UNDECIDED.fullmatch(case.name)), key=lambda case: case.name)


def as_array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_right_outputs(case: TestCase, outputs: Any) -> None:
    """Asserts that integer outputs equal the expected ones, and floats do so to their type's precision."""
    for have, expected in zip(outputs, case.data_sets[0][1], strict=True):
        want = np.asarray(as_array(expected))
        assert (have.dtype, have.shape) == (want.dtype, want.shape), case.name
        if want.dtype.name == "bfloat16":
            have, want, coarse = have.astype(np.float32), want.astype(np.float32), 2**-7
            np.testing.assert_allclose(have, want, coarse, 1e-2, err_msg=case.name)
            continue
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(have, want, err_msg=case.name)
            continue
        absolute_tolerance = 1e-2 if want.dtype == np.float16 else 1e-5
        if case.name.startswith(("test_dft", "test_stft")):  # Their large terms cancel to zero.
            absolute_tolerance = 1e-3
        np.testing.assert_allclose(have, want, max(case.rtol, 1e-3), absolute_tolerance, err_msg=case.name)


def outcome_of(case: TestCase) -> str:
    """Runs one test, and returns "passed", "refused" or "wrong"."""
    try:
        outputs = grt.backend.run_model(case.model, [as_array(value) for value in case.data_sets[0][0]])
    except grt.Error:
        return "refused"
    try:
        assert_right_outputs(case, outputs)
    except AssertionError:
        return "wrong"
    return "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="Run only the tests whose names contain this.")
    parser.add_argument("--verbose", action="store_true", help="Name the refused tests too.")
    arguments = parser.parse_args()
    counts = Counter[str]()
    for case in decidable_cases():
        if arguments.pattern in case.name:
            outcome = outcome_of(case)
            counts[outcome] += 1
            if outcome == "wrong" or (outcome == "refused" and arguments.verbose):
                print(f"{outcome}: {case.name}")
    totals = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in ("passed", "refused", "wrong"))
    print(f"onnx {onnx.__version__}: {totals}")
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
