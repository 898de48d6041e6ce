"""The example and the benchmark, on scikit-learn's handwritten digits."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from grt.bench import training as bench
from support.paths import ROOT


@pytest.mark.slow
def test_three_parties_learn_all_the_digits_in_the_example():
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "JOB_OPTIONS": "--allow-unconfined",  # not every kernel has Landlock
    }
    script = ROOT / "examples/joint_training.sh"
    done = subprocess.run([script], env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"held-out digits: ([\d.]+)%", done.stdout)[1]) >= 95


@pytest.mark.slow
def test_the_benchmark_kills_and_resumes_a_run():
    results = bench.measure(["digits"], lambda _: None, batch=8, timed_steps=4)
    assert results.bitwise_equal and results.resume_equal and results.accuracy >= 0.95
    assert 0 < results.resumed_after <= results.killed_after < results.steps
    assert "NOT" not in bench.preamble(results)
    (table,) = bench.tables(results)
    assert len(table.rows[0]) == len(table.header)
