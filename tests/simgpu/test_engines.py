"""One test for all engines: random shaders against the numpy engine, and that against plain definitions."""

import itertools
import math

import numpy as np
import pytest

from gpuspec import shaders
from gpuspec.filter_packing import FILTER_TRANSFORMS, PANEL, packed_shape
from grt.engine_build import build_library
from simgpu.engine import JobBuffer
from simgpu.engine.cpu import CpuEngine, JobBatch
from simgpu.engine.reference import NumpyEngine
from simgpu.engine.reference.elementwise import OPERATIONS
from simgpu.engine.reference.packing import pack
from support.engines import ENGINES, cpu_engine, cuda_engine
from support.random_shaders import FAMILIES, LARGE, ROUNDS, assert_close, cases, check, check_mutants, run
from support.random_shaders_c import IN_C, check_c
from support.random_shaders_main_ops import BASIC_OPS
from support.random_shaders_memory import array_of
from support.random_shaders_programs import every_operation

CASES = 60


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cpu_engine_agrees_and_uses_its_c(family):
    check_c(cpu_engine(), family, CASES)


@pytest.mark.parametrize("family", IN_C)
def test_the_number_of_threads_changes_no_bit(family):
    for case in cases(family, 10, LARGE):
        if isinstance(check(cpu_engine(5), case), JobBatch):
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


@pytest.mark.parametrize("budget", [300, 20_000])
def test_an_integer_product_runs_in_c_in_every_layout(budget):
    for case in cases("integer multiplication", 12, budget, alone=True):
        assert isinstance(check(cpu_engine(), case), JobBatch), case


def run_program(engine, main_op, operands, program, result):
    """All the arrays are dense, with their axes in any order."""
    arrays = (*operands, result)
    *views, output = (
        shaders.View(number, it.dtype.name, 0, it.shape, tuple(step // it.itemsize for step in it.strides))
        for number, it in enumerate(arrays)
    )
    code = tuple(shaders.Instruction(*each) for each in program)
    buffers = [JobBuffer(each.ravel("K").view("u1").data) for each in arrays]
    engine.prepare(shaders.Shader(0, 1, main_op, tuple(views), (), code, output), buffers)()
    return result


def convolved(engine, images, filters, tile=0, keeps_taps=False):
    """With a padding of 1. `images` have their channels last, and `filters` are packed if there is a tile."""
    geometry = shaders.Geometry((3, 3), (1, 1), (1, 1), (1, 1))
    main_op = shaders.Convolution(geometry, 1, bool(tile), tile, keeps_taps)
    count = filters.shape[1] * PANEL if tile else len(filters)
    result = np.empty((len(images), count, *images.shape[1:3]), np.float32)
    operands = (images.transpose(0, 3, 1, 2), np.ascontiguousarray(filters))
    return run_program(engine, main_op, operands, [("head", "float32")], result)


def images_and_filters():
    numbers = np.random.default_rng(0)
    images, filters = (numbers.standard_normal(it, np.float32) for it in ((2, 21, 21, 20), (48, 20, 3, 3)))
    return images, filters / 10


@pytest.mark.parametrize("tile", FILTER_TRANSFORMS)
@pytest.mark.parametrize("data", ["normal", "large", "tiny", "rectified", "sparse", "zero"])
def test_ordinary_data_stays_with_winograd(tile, data):
    """Only direct convolution reads the kept taps, so corrupting them shows wherever it is taken."""
    images, filters = images_and_filters()
    images = {
        "normal": images,
        "large": images * 1e6,
        "tiny": images * 1e-20,
        "rectified": np.maximum(images, 0) * 100,
        "sparse": np.where(images > 0.5, images, 0),
        "zero": images * 0,
    }[data]
    packed = pack(filters, 1, tile, keeps_taps=True)
    packed[:, :, -9:] = np.nan
    assert not np.isnan(convolved(cpu_engine(), images, packed, tile, keeps_taps=True)).any()


@pytest.mark.parametrize("tile", FILTER_TRANSFORMS)
def test_only_the_edge_of_a_region_of_zeros_leaves_winograd(tile):
    """Within a tile, data beside zeros looks like a marker beside zeros."""
    images, filters = images_and_filters()
    images[:, :, 10:] = 0
    packed = pack(filters, 1, tile, keeps_taps=True)
    packed[:, :, -9:] = np.nan
    direct = np.isnan(convolved(cpu_engine(), images, packed, tile, keeps_taps=True))
    assert np.flatnonzero(direct.any((0, 1, 2))).tolist() == list(range(12 - tile, 12))


@pytest.mark.parametrize("tile", FILTER_TRANSFORMS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e9])
def test_filters_packed_without_their_taps_still_contain_an_outlier(tile, value):
    """Recordings of release 0.1 pack them so."""
    images, filters = images_and_filters()
    images[1, 8, 9, 3] = value
    want = convolved(NumpyEngine(), images, filters)
    for start in ENGINES.values():
        np.testing.assert_allclose(convolved(start(), images, pack(filters, 1, tile), tile), want, 1e-3, 1e-3)


@pytest.mark.parametrize("tile", FILTER_TRANSFORMS)
def test_all_engines_mark_the_filters_that_hold_outliers(tile):
    images, filters = images_and_filters()
    filters[1:6, 4, 1, 2] = np.nan, -np.inf, 1e9, -9999, 30
    filters[6] *= 1e4
    filters[7] *= 1e20
    filters[8] = np.eye(20 * 9)[4].reshape(20, 3, 3) * 1000
    for start in ENGINES.values():
        packed = np.empty(packed_shape(filters.shape, 1, tile, keeps_taps=True), np.float32)
        run_program(
            start(), shaders.Pack(1, tile, keeps_taps=True), (filters,), [("head", "float32")], packed
        )
        assert np.flatnonzero(np.isnan(packed[0, :, 0, 0])).tolist() == [1, 2, 3, 4, 7]
    images[0, 5, 5, 5] = -1e9
    one, *others = (convolved(cpu_engine(threads), images, packed, tile, True) for threads in (1, 2, 5))
    assert all(np.array_equal(one, other, equal_nan=True) for other in others)


def test_a_scrub_erases_what_the_c_has_handed_to_numpy():
    engine, program = CpuEngine(bytes(build_library()), 1), [("head", "float32"), ("cast", "float64", (0,))]
    for side in (4, 8):
        ones = np.ones((side, side), np.float32)
        run_program(engine, shaders.MatrixProduct(), (ones, ones), program, np.empty(ones.shape))
    kept = list(engine._intermediates)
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


@pytest.mark.parametrize("family", [*BASIC_OPS, "cache update"])
def test_the_numpy_engine_does_what_the_definitions_say(family):
    """The other main ops are compared with onnxruntime, gguf or transformers, through whole models."""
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
                want[at] = as_type(element(shader.main_op, at, have, operands, bad), have.dtype)
        assert_close(case, have, want)
        if isinstance(shader.main_op, shaders.Indexing) and have.size:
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
        least, most = (-math.inf, math.inf) if "float" in dtype.name else (False, True)
    return max(numbers, default=least) if op == "max" else min(numbers, default=most)


def taps(geometry, positions, lengths):
    """Each tap inside the image, and its pixel."""
    for tap in np.ndindex(geometry.size):
        axes = zip(positions, tap, geometry.strides, geometry.dilations, geometry.pads_before, strict=True)
        pixel = tuple(at * stride + n * dilation - before for at, n, stride, dilation, before in axes)
        if all(0 <= at < length for at, length in zip(pixel, lengths, strict=True)):
            yield tap, pixel


def element(main_op, at, result, operands, bad):
    """One element of a main op's result. `bad` collects whether each index was."""
    data, second = operands[0], operands[1:] and operands[1]

    def along(axis, position):
        return (*at[:axis], position, *at[axis + 1 :])

    def clamped(index):
        size = data.shape[main_op.axis]
        bad.append(not -size <= index < size)
        return min(max(index + size * (index < 0), 0), size - 1)

    match main_op:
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
        case shaders.Pack(groups, tile, keeps_taps):
            (group, panel, *tap, channel, lane), each = at, len(data) // groups
            if panel * PANEL + lane >= each:
                return 0
            square = data[group * each + panel * PANEL + lane, channel, ...]
            if not tile:
                return square[*tap]
            if keeps_taps:
                if tap[0] >= (tile + 2) ** 2:
                    return square[divmod(tap[0] - (tile + 2) ** 2, 3)]
                tap = divmod(tap[0], tile + 2)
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
