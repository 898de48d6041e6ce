"""One test for all engines: random shaders against the numpy engine, and that against plain definitions."""

import itertools
import math
from functools import cache

import numpy as np
import pytest

from gpuspec import shaders
from gpuspec.packing import FILTER_TRANSFORMS, PANEL
from grt.engines import build_library
from simgpu.engine import Buffer
from simgpu.engine.cpu import Batch, CpuEngine
from simgpu.engine.reference import NumpyEngine
from simgpu.engine.reference.elementwise import OPERATIONS
from support.random_shaders import FAMILIES, LARGE, ROUNDS, assert_close, cases, check, check_mutants, run
from support.random_shaders_c import IN_C, check_c
from support.random_shaders_heads import HEADS
from support.random_shaders_memory import array_of
from support.random_shaders_programs import every_operation

CASES = 60


@cache
def cpu_engine(threads=2):
    return CpuEngine(bytes(build_library()), threads)


@cache
def cuda_engine():
    """On a card, if there is one."""
    torch = pytest.importorskip("torch", reason="the cuda engine needs PyTorch")
    from simgpu.engine.cuda import CudaEngine
    from simgpu.engine.cuda.card import Card

    return CudaEngine(None if torch.cuda.is_available() else Card(torch.device("cpu")))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cpu_engine_agrees_and_uses_its_c(family):
    check_c(cpu_engine(), family, CASES)


@pytest.mark.parametrize("family", IN_C)
def test_the_number_of_threads_changes_no_bit(family):
    for case in cases(family, 10, LARGE):
        if isinstance(check(cpu_engine(5), case), Batch):
            one, *others = (run(cpu_engine(threads), case)[1] for threads in (1, 2, 5))
            assert all(all(map(np.array_equal, one, other)) for other in others), case


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cuda_engine_agrees_and_leaves_nothing_to_numpy(family):
    for number, case in enumerate(cases(family, CASES)):
        assert check(cuda_engine(), case, addressed=number % 5 > 0).refusal is None, case


@pytest.mark.parametrize("start", [NumpyEngine, cpu_engine, cuda_engine])
def test_a_malformed_shader_faults_or_runs(start):
    tried = 15 * ROUNDS * 4 * len(FAMILIES)
    assert tried / 20 < sum(check_mutants(start(), family, 15) for family in FAMILIES) < tried / 2


def run_program(engine, head, operands, program, result):
    """All the arrays are dense."""
    arrays = (*operands, result)
    *views, output = (
        shaders.View(number, it.dtype.name, 0, it.shape, tuple(step // it.itemsize for step in it.strides))
        for number, it in enumerate(arrays)
    )
    code = tuple(shaders.Instruction(*each) for each in program)
    buffers = [Buffer(each.reshape(-1).view("u1").data) for each in arrays]
    engine.prepare(shaders.Shader(0, 1, head, tuple(views), (), code, output), buffers)()
    return result


def test_a_scrub_erases_what_the_c_has_handed_to_numpy():
    engine, program = CpuEngine(bytes(build_library()), 1), [("head", "float32"), ("cast", "float64", (0,))]
    for side in (4, 8):
        ones = np.ones((side, side), np.float32)
        run_program(engine, shaders.MatrixProduct(), (ones, ones), program, np.empty(ones.shape))
    kept = list(engine._handovers)
    assert [set(each.view(np.float32)) for each in kept] == [{4}, {8}]
    engine.scrub()
    assert not any(each.any() for each in kept)


def test_a_zero_keeps_its_sign_whatever_ran_before():
    for zero, quotient in ((0.0, math.inf), (-0.0, -math.inf)):
        program = [
            ("constant", "float32", (), 1),
            ("constant", "float32", (), zero),
            ("div", "float32", (0, 1)),
        ]
        assert run_program(cpu_engine(), None, (), program, np.empty(1, np.float32)) == quotient


def test_no_operation_is_left_out():
    assert {op for op, *_ in every_operation()} == {*OPERATIONS, "bitcast", "index", "constant"}


@pytest.mark.parametrize("family", HEADS)
def test_the_numpy_engine_does_what_the_definitions_say(family):
    for case in cases(family, 25, budget=40, alone=True):
        shader, (_, memory) = case.shader, run(NumpyEngine(), case)
        # Python's own numbers: doubles, and integers without bounds.
        operands = [array_of(view, case.buffers).astype(object) for view in shader.operands]
        if case.plain is not None:
            operands[1] = case.plain.astype(object)
        have, bad = array_of(shader.output, memory), []
        want = np.empty(have.shape, have.dtype)
        with np.errstate(all="ignore"):
            for at in np.ndindex(have.shape):
                want[at] = as_type(element(shader.head, at, have, operands, bad), have.dtype)
        assert_close(case, have, want)
        if isinstance(shader.head, shaders.Indexing) and have.size:
            assert array_of(shader.operands[2], memory) == (any(bad) or operands[2]), case


def as_type(number, dtype):
    if dtype.kind not in "iu":
        return number
    limits = np.iinfo(dtype)
    return (number - limits.min) % 2**limits.bits + limits.min


def rank(number):
    """NaN is the largest."""
    return (1, 0) if number != number else (0, number)


def combined(op, numbers, dtype):
    if op in ("sum", "prod"):
        return (sum if op == "sum" else math.prod)(numbers)
    if any(number != number for number in numbers):
        return math.nan
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        least, most = (-math.inf, math.inf) if dtype.kind == "f" else (False, True)
    return max(numbers, default=least) if op == "max" else min(numbers, default=most)


def taps(geometry, positions, lengths):
    """Each tap inside the image, and its pixel."""
    for tap in np.ndindex(geometry.size):
        axes = zip(positions, tap, geometry.strides, geometry.dilations, geometry.pads_before, strict=True)
        pixel = tuple(at * stride + n * dilation - before for at, n, stride, dilation, before in axes)
        if all(0 <= at < length for at, length in zip(pixel, lengths, strict=True)):
            yield tap, pixel


def element(head, at, result, operands, bad):
    """One element of a head's result. `bad` collects whether each index was."""
    data, second = operands[0], operands[1:] and operands[1]

    def along(axis, position):
        return (*at[:axis], position, *at[axis + 1 :])

    def clamped(index):
        size = data.shape[head.axis]
        bad.append(not -size <= index < size)
        return min(max(index + size * (index < 0), 0), size - 1)

    match head:
        case shaders.Convolution(geometry, groups):
            first = at[1] // (result.shape[1] // groups) * second.shape[1]
            return sum(
                data[at[0], first + channel, *pixel] * second[at[1], channel, *tap]
                for tap, pixel in taps(geometry, at[2:], data.shape[2:])
                for channel in range(second.shape[1])
            )
        case shaders.MatrixProduct(packed):
            a, b = (
                np.broadcast_to(each, result.shape[:-2] + each.shape[-2:])[at[:-2]]
                for each in (data, second.T if packed else second)
            )
            return sum(a[at[-2], k] * b[k, at[-1]] for k in range(len(b)))
        case shaders.Pack(groups, tile):
            (group, panel, *tap, channel, lane), each = at, len(data) // groups
            if panel * PANEL + lane >= each:
                return 0
            square = data[group * each + panel * PANEL + lane, channel, ...]
            if not tile:
                return square[*tap]
            left, right = (FILTER_TRANSFORMS[tile][n] for n in tap)
            return sum(left[i] * square[i, j] * right[j] for i, j in np.ndindex(3, 3))
        case shaders.Window(op, geometry):
            pixels = [data[*at[:2], *pixel] for _, pixel in taps(geometry, at[2:], data.shape[2:])]
            return combined(op, pixels, result.dtype)
        case shaders.Reduction(op, axes):
            spans = [range(size) if axis in axes else [at[axis]] for axis, size in enumerate(data.shape)]
            numbers = [data[each] for each in itertools.product(*spans)]
            if not op.startswith("arg"):
                return combined(op, numbers, result.dtype)
            keys = [rank(number if op == "argmax" else -number) for number in numbers]
            return keys.index(max(keys))
        case shaders.Gather(axis):
            end = axis + second.ndim
            return data[*at[:axis], clamped(second[at[axis:end]]), *at[end:]]
        case shaders.Pick(axis):
            return data[along(axis, clamped(second[at]))]
        case shaders.Scatter(op, axis):
            line = [along(axis, n) for n in range(second.shape[axis])]
            inside = [each for each in line if all(map(int.__lt__, each, second.shape))]
            numbers = [data[at], *(operands[3][each] for each in inside if clamped(second[each]) == at[axis])]
            return numbers[-1] if op == "set" else combined(op, numbers, result.dtype)
        case shaders.Scan(op, axis):
            return combined(op, [data[along(axis, n)] for n in range(at[axis] + 1)], result.dtype)
        case shaders.Sort(axis, descending):
            positions = range(data.shape[axis])
            return sorted(positions, key=lambda n: rank(data[along(axis, n)]), reverse=descending)[at[axis]]
