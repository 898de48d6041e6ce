"""The cpu engine's kernel for recurrent layers, against the numpy engine."""

import numpy as np
import pytest

from simgpu.engine.cpu import JobBatch
from support import random_shaders
from support.engines import cpu_engine
from support.random_shaders import LARGE, cases, check, check_mutants, run
from support.random_shaders_recurrence import recurrence
from support.varying_shaders import check_formulas, check_tables


@pytest.fixture(autouse=True)
def _family(monkeypatch):
    monkeypatch.setitem(random_shaders.MAIN_OPS, "recurrence", recurrence)


def test_random_layers():
    kernels = [check(cpu_engine(), case) for case in cases("recurrence", 150)]
    assert sum(isinstance(kernel, JobBatch) for kernel in kernels) > len(kernels) / 2


def test_large_layers_give_the_same_bits_on_any_number_of_threads():
    for case in cases("recurrence", 8, 4 * LARGE, alone=True):
        check(cpu_engine(), case)
        alone, together = (run(cpu_engine(threads), case)[1] for threads in (1, 3))
        assert all(map(np.array_equal, alone, together)), case


def test_malformed_shaders_and_hostile_sizes_do_no_harm():
    check_mutants(cpu_engine(), "recurrence", 5)
    check_tables(cpu_engine(), "recurrence", 5)
    check_formulas(cpu_engine(), "recurrence", 2)
