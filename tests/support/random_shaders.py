"""Seeded random shaders, and the checks that every engine must pass on them.

For a long run, set GRT_TEST_ROUNDS to a multiple of the usual number of cases, and GRT_TEST_SEED to any text.
"""

import contextlib
import os
from typing import NamedTuple

import ml_dtypes
import msgspec
import numpy as np

from gpuspec import shaders
from gpuspec.faults import Fault
from gpuspec.shaders import Shader
from simgpu.engine import JobBuffer
from simgpu.engine.reference import NumpyEngine
from simgpu.engine.reference.dtypes import computable
from support.random_shaders_integers import integer_product
from support.random_shaders_language import LANGUAGE_OPS
from support.random_shaders_main_ops import BASIC_OPS, any_shape, sizes
from support.random_shaders_memory import DTYPES, Draft, array_of
from support.random_shaders_programs import Program, every_operation
from support.random_shaders_recurrence import recurrence

ROUNDS = int(os.environ.get("GRT_TEST_ROUNDS", "1"))
SEED = os.environ.get("GRT_TEST_SEED", "")
MAIN_OPS = {**BASIC_OPS, **LANGUAGE_OPS, "recurrence": recurrence, "integer multiplication": integer_product}
FAMILIES = (*MAIN_OPS, "program", "operation")
LARGE = 60_000  # elements: enough work for several threads

_OPERATIONS = list(every_operation())
_BUDGETS = (30, 300, 300, 3000, 3000, 3000, 20_000)
_SPACING = 1 << 32
_MOSTLY_ALONE = ("packing", "sample", "cache update")  # With an epilogue, these do not reach the C.


class Case(NamedTuple):
    name: str
    shader: Shader
    buffers: list
    relative: float = 0
    absolute: float = 0
    plain: object = None

    def __repr__(self):
        return f"{self.name}: {self.shader}"


def cases(family, count=1, budget=None, alone=False):
    """With `alone`, main ops have no epilogue. `operation` has every operation and type in each round."""
    count = len(_OPERATIONS) if family == "operation" and not budget else count
    return (make_case(family, number, budget, alone) for number in range(count * ROUNDS))


def make_case(family, number, budget=None, alone=False):
    name = f"{family} {SEED}#{number} of size {budget or 'any'}"
    draft = Draft(name)
    budget, error, chosen = budget or draft.choice(_BUDGETS), 0, None
    if family == "operation":
        shape, layout = tuple(sizes(draft, draft.randint(1, 3), 600, least=3)), "dense"
        program, (op, dtype, other) = Program(draft, shape, layout), _OPERATIONS[number % len(_OPERATIONS)]
        program.operation(op, program.load(dtype), other)
    elif family == "program":
        shape, layout, common = any_shape(draft, budget), draft.layout("dense", True), draft.chance(0.6)
        dtypes = (
            ("float32",) * 6 + ("bool", "int8", "uint8", "int32", "int64", *shaders.NARROW_FLOATS)
            if common
            else DTYPES
        )
        program = Program(draft, shape, layout)
        program.wander(program.load(draft.choice(dtypes)), common)
    else:
        chosen = MAIN_OPS[family](draft, budget)
        shape, layout, error = chosen.shape, chosen.layout, chosen.error
        program = Program(draft, shape, layout, chosen.column)
        value = program.emit("head", chosen.dtype)
        if not (alone or draft.chance(0.9 if family in _MOSTLY_ALONE else 0.15)):
            if error or draft.chance(0.5):
                program.bias_residual_clamp(value, "real" if error else draft.choice(("real", "special")))
            else:
                program.wander(value, draft.chance(0.7))
    dtype = program.steps[-1].dtype
    output = draft.view(dtype, shape, "real", draft.layout(layout, written=True))
    if family == "cache update" and len(program.steps) == 1 and draft.chance(0.5):
        data = chosen.operands[0]
        output = output if 0 in data.strides else data
    main_op, operands, plain = (chosen.main_op, chosen.operands, chosen.plain) if chosen else (None, (), None)
    shader = Shader(0, 1, main_op, operands, tuple(program.inputs), tuple(program.steps), output)
    if not (error or program.rounded) or "float" not in dtype:
        return Case(name, shader, draft.buffers, plain=plain)
    limits = ml_dtypes.finfo(dtype)
    absolute = error * min(float(limits.eps), 2.0**-23) + 2 * float(limits.smallest_subnormal)
    absolute += 8 * float(limits.eps) * bool(error)  # a bias may cancel a rounded sum
    return Case(
        name,
        shader,
        draft.buffers,
        (2 if dtype in shaders.NARROW_FLOATS else 8) * float(limits.eps),
        absolute,
        plain,
    )


def prepared(engine, case, addressed=True):
    """A kernel, on copies that are each an allocation of the exact size."""
    engine.scrub()
    memory = [buffer.copy() for buffer in case.buffers]
    written = {case.shader.output.buffer}
    if isinstance(case.shader.main_op, shaders.Indexing):
        written |= {flag.buffer for flag in case.shader.operands[2:3]}
    buffers = [
        JobBuffer(
            each.data if n in written else each.data.toreadonly(), (n + 1) * _SPACING if addressed else None
        )
        for n, each in enumerate(memory)
    ]
    return engine.prepare(case.shader, buffers), memory


def release_all(engine, memory):
    engine.release(_SPACING, len(memory) * _SPACING)


def run(engine, case, addressed=True):
    kernel, memory = prepared(engine, case, addressed)
    kernel()
    release_all(engine, memory)
    return kernel, memory


def assert_close(case, have, want):
    if "float" in want.dtype.name:
        with np.errstate(all="ignore"):
            have, want = computable(have), computable(want)
            np.testing.assert_allclose(have, want, case.relative, case.absolute, err_msg=repr(case))
    else:
        np.testing.assert_array_equal(have, want, repr(case))


def assert_as_reference(case, memory):
    """The output is close to the reference engine's, and every other byte is the same."""
    output, (_, wanted) = case.shader.output, run(NumpyEngine(), case)
    assert_close(case, array_of(output, memory), array_of(output, wanted))
    if case.name.startswith("operation") and case.shader.program[-1].op not in ("max", "min", "fmax"):
        have, want = (array_of(output, each) for each in (memory, wanted))
        with np.errstate(invalid="ignore"):  # ml_dtypes warns of a signalling NaN
            assert np.array_equal(np.signbit(have[want == 0]), np.signbit(want[want == 0])), case
    expected = [buffer.copy() for buffer in case.buffers]
    array_of(output, expected)[...] = array_of(output, memory)
    if isinstance(case.shader.main_op, shaders.Indexing):
        flag = case.shader.operands[2]
        array_of(flag, expected)[...] = array_of(flag, wanted)
    assert all(map(np.array_equal, memory, expected)), f"stray bytes, or a wrong flag, in {case}"


def check(engine, case, addressed=True):
    kernel, memory = run(engine, case, addressed)
    assert_as_reference(case, memory)
    return kernel


def check_mutants(engine, family, count):
    """Returns how many ran. The rest faulted, since anything else is raised."""
    ran = 0
    for case in cases(family, count, budget=200):
        draft = Draft(case.name)
        for _ in range(4):
            fields = msgspec.msgpack.decode(msgspec.msgpack.encode(case.shader))
            for _ in range(draft.choice((1, 1, 2))):
                _mutate(draft, draft.choice([part for part in fields[2:] if part]))
            try:
                mutant = case._replace(shader=msgspec.convert(fields, Shader))
            except msgspec.ValidationError:
                continue
            with contextlib.suppress(Fault):
                try:
                    run(engine, mutant)
                except Exception as error:
                    error.add_note(repr(mutant))
                    raise
                ran += 1
    return ran


def _mutate(draft, fields):
    """Sizes change a little or absurdly: one in between would be well formed, and take hours."""
    at = draft.randrange(len(fields))
    old = fields[at]
    if isinstance(old, list) and old and draft.chance(0.85):
        _mutate(draft, old)
    elif isinstance(old, list) or draft.chance(0.05):
        fields[at : at + 1] = draft.choice(([], [old, old], [[1]]))
    elif isinstance(old, str):
        ops = (
            "head",
            "load",
            "index",
            "bitcast",
            "where",
            "add",
            "not",
            "pow",
            "sum",
            "max",
            "argmax",
            "none",
        )
        fields[at] = draft.choice((*DTYPES, "complex64") if old in DTYPES else ops)
    elif isinstance(old, bool):
        fields[at] = not old
    elif isinstance(old, int):
        near = min(max(old, -99), 1 << 20)
        fields[at] = draft.choice((0, 1, -1, near + 1, near - 1, 2 * near, -near, 1 << 62, -(1 << 63)))
