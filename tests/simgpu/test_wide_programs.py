"""The cpu engine's kernel for programs with 64-bit integers, against the numpy engine."""

from simgpu.engine.cpu.abi import WIDE_OPS, CKind
from simgpu.engine.cpu.batches import JobBatch
from support.engines import cpu_engine
from support.random_shaders import LARGE, cases, check


def reaches_the_kernel(case):
    kernel = check(cpu_engine(), case)
    return isinstance(kernel, JobBatch) and kernel.plans[0].job.kind == CKind.WIDE_PROGRAM


def test_every_operation_on_integers_reaches_the_kernel_and_agrees():
    reached = {
        step.op for case in filter(reaches_the_kernel, cases("operation")) for step in case.shader.program
    }
    assert reached >= {*WIDE_OPS, "index"} - {"floor", "ceil", "sqrt", "log"}


def test_random_programs_reach_it_and_agree():
    assert sum(map(reaches_the_kernel, [*cases("program", 300), *cases("program", 20, LARGE)])) >= 5
