"""The cpu engine's C under AddressSanitizer and UBSan, with vectors of every width."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from grt.engine_build import build_library
from support.paths import ROOT
from support.random_shaders import ROUNDS

# Optimising takes longer than a short run.
FLAGS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0" if ROUNDS == 1 else "-O2")
TESTS = ROOT / "tests"


def sanitized(task, *flags):
    compiler = shlex.split(os.environ.get("CC") or "cc")
    runtime = subprocess.check_output([*compiler, "-print-file-name=libasan.so"], text=True).strip()
    if not Path(runtime).is_absolute():
        pytest.skip("the C compiler has no libasan")
    environment = {
        "LD_PRELOAD": runtime,
        "PYTHONMALLOC": "malloc",
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0",
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "support.random_shaders_c", build_library((*FLAGS, *flags)), task]
    return subprocess.run(command, cwd=TESTS, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.slow
def test_the_c_passes_on_random_shaders(lanes):
    done = sanitized("check", f"-DLANES={lanes}")
    assert done.returncode == 0, done.stderr[-6000:]


def test_an_overrun_of_one_element_would_be_caught():
    done = sanitized("overrun", "-DLANES=4")
    assert done.returncode
    assert "AddressSanitizer" in done.stderr and "WRITE of size" in done.stderr, done.stderr
