"""The cpu engine's exact product of bytes, against the numpy engine."""

import numpy as np
import pytest

from simgpu.engine.cpu.batches import JobBatch
from support.engines import cpu_engine
from support.random_shaders import cases, check, check_mutants, run
from support.random_shaders_integers import integer_product
from support.random_shaders_main_ops import MAIN_OPS
from support.random_shaders_memory import array_of
from support.varying_shaders import check_formulas, check_tables

FAMILY = "integer multiplication"


@pytest.fixture(autouse=True)
def _family(monkeypatch):
    monkeypatch.setitem(MAIN_OPS, FAMILY, integer_product)


@pytest.mark.parametrize("budget", [300, 20_000])
def test_every_layout_runs_in_c_and_is_exact(budget):
    for case in cases(FAMILY, 25, budget, alone=True):
        assert isinstance(check(cpu_engine(), case), JobBatch), case


def test_any_epilogue_follows_it():
    for case in cases(FAMILY, 25):
        check(cpu_engine(), case)


def test_hostile_shaders_and_size_tables_stay_inside_their_buffers():
    assert check_mutants(cpu_engine(), FAMILY, 15)
    check_tables(cpu_engine(), FAMILY, 6)
    check_formulas(cpu_engine(), FAMILY, 2)


def test_the_number_of_threads_changes_nothing():
    for case in cases(FAMILY, 3, 60_000, alone=True):
        one, three = (array_of(case.shader.output, run(cpu_engine(n), case)[1]) for n in (1, 3))
        assert np.array_equal(one, three)
