"""The cpu engine's kernel for programs with 64-bit integers, against the numpy engine."""

import itertools

from gpuspec.shaders import NARROW_FLOATS, Shader
from simgpu.engine.cpu.abi import WIDE_OPS, CKind
from simgpu.engine.cpu.batches import JobBatch
from support.engines import cpu_engine
from support.random_shaders import LARGE, Case, cases, check
from support.random_shaders_memory import Draft
from support.random_shaders_programs import Program


def reaches_the_kernel(case):
    kernel = check(cpu_engine(), case)
    return isinstance(kernel, JobBatch) and kernel.plans[0].job.kind == CKind.WIDE_PROGRAM


def test_every_operation_on_integers_reaches_the_kernel_and_agrees():
    reached = {
        step.op for case in filter(reaches_the_kernel, cases("operation")) for step in case.shader.program
    }
    assert reached >= {*WIDE_OPS, "index"} - {"floor", "ceil", "sqrt", "log"}


def test_a_mask_of_16_bits_is_built_from_positions():
    for dtype, shape in itertools.product(NARROW_FLOATS, [(3, 70), (70, 3)]):
        draft = Draft(dtype)
        program = Program(draft, shape, "dense")
        position = program.emit("index", "int64", immediate=1)
        seen = program.emit("less", "bool", position, program.load("int64"))
        slope = program.emit("mul", dtype, program.emit("cast", dtype, position), program.load(dtype))
        biased = program.emit("add", dtype, slope, program.emit("constant", dtype, immediate=0.1))
        program.emit("where", dtype, seen, biased, program.load(dtype))
        output = draft.view(dtype, shape, "real", "sliced")
        shader = Shader(0, 1, None, (), tuple(program.inputs), tuple(program.steps), output)
        assert reaches_the_kernel(Case("mask", shader, draft.buffers))


def test_random_programs_reach_it_and_agree():
    assert sum(map(reaches_the_kernel, [*cases("program", 300), *cases("program", 20, LARGE)])) >= 5
