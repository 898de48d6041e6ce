"""The cpu engine's exact product of bytes, against the numpy engine."""

import numpy as np
import pytest

from simgpu.engine.cpu.batches import JobBatch
from support.engines import cpu_engine
from support.random_shaders import cases, check, run
from support.random_shaders_memory import array_of

FAMILY = "integer multiplication"


@pytest.mark.parametrize("budget", [300, 20_000])
def test_every_layout_runs_in_c_and_is_exact(budget):
    for case in cases(FAMILY, 25, budget, alone=True):
        assert isinstance(check(cpu_engine(), case), JobBatch), case


def test_the_number_of_threads_changes_nothing():
    for case in cases(FAMILY, 3, 60_000, alone=True):
        one, three = (array_of(case.shader.output, run(cpu_engine(n), case)[1]) for n in (1, 3))
        assert np.array_equal(one, three)
