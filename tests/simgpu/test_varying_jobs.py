"""Jobs whose sizes vary, on every engine: no table and no formula takes one outside its buffers."""

import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from gpuspec import shader_code, shaders, size_table
from gpuspec.faults import Fault
from gpuspec.shaders import Instruction, Shader, SizeCheck, UpdateTable, View
from gpuspec.sizes import Cell, size_in
from simgpu.engine import JobBuffer
from simgpu.engine.cpu import epilogue
from simgpu.engine.varying_job import prepare_job
from support.engines import ENGINES, cpu_engine
from support.random_shaders import FAMILIES, ROUNDS, SEED
from support.random_shaders_c import IN_C
from support.random_shaders_memory import DTYPES, Draft
from support.varying_shaders import ABSURD, check_formulas, check_tables, fenced

N, M = size_in(Cell(6)), size_in(Cell(7))
LOAD = (Instruction("load", "float32"),)
HEAD = (Instruction("head", "float32"),)

every_engine = pytest.mark.parametrize("start", ENGINES.values(), ids=ENGINES)


def fences():
    ends = itertools.cycle((True, True, False))
    return lambda array: fenced(array, next(ends))


@pytest.mark.parametrize("family", [name for name in IN_C if name != "packing"])
def test_a_template_is_right_for_good_tables_and_safe_for_any(family):
    fates = check_tables(cpu_engine(), family, 16, fences())
    assert min(fates[fate] for fate in ("template", "agreed", "faulted")) > 0


@every_engine
def test_a_hostile_table_faults_or_runs(start):
    fates = sum((check_tables(start(), family, 2, fences()) for family in FAMILIES), Counter())
    assert min(fates[fate] for fate in ("agreed", "ran", "skipped", "faulted")) > 10


@every_engine
def test_hostile_formulas_fault_or_run(start):
    assert sum(check_formulas(start(), family, 3, fences()) for family in FAMILIES) > 30


class Jobs:
    """Fenced arrays that jobs share. The table is their last buffer."""

    def __init__(self, engine, *arrays, cells=(0, 0)):
        engine.scrub()
        self.engine = engine
        arrays = (*arrays, np.array([0] * size_table.FIRST_SIZE + list(cells), np.int64))
        self.arrays = [fenced(each.reshape(-1).view("u1"), at_end=True).view(each.dtype) for each in arrays]
        self.table = self.arrays[-1]
        self.buffers = [JobBuffer(each.view("u1").data, (n + 1) << 32) for n, each in enumerate(self.arrays)]

    def prepare(self, main_op, operands, inputs, program, output, uses_table=True):
        table = len(self.buffers) - 1 if uses_table else None
        shader = Shader(0, 1, main_op, operands, inputs, program, output, table)
        return prepare_job(self.engine, shader_code.decode(shader_code.encode(shader)), self.buffers)

    def update(self, **fields):
        return self.prepare(
            UpdateTable(**fields), (), (), (), View(len(self.buffers) - 1, "int64", 0, (), ())
        )

    def run(self, kernel):
        try:
            kernel()
        finally:
            self.engine.release(0, 1 << 40)


def vector(buffer, length, dtype="float32", offset=0):
    return View(buffer, dtype, offset, (length,), (1,))


@every_engine
@pytest.mark.parametrize("writer", ["honest", "another buffer", "without a table"])
def test_a_job_may_overwrite_the_table_in_the_middle_of_a_chain(start, writer):
    """The hostile writers hide what they do, so a later job may find either size. Both are checked."""
    source, blank = np.arange(1, 9, dtype="f4"), np.zeros(8, "f4")
    jobs = Jobs(start(), source, blank, blank, np.array([3]), np.zeros(8, np.int64))
    _, before, after, wanted, _, table = jobs.arrays
    jobs.buffers[4] = jobs.buffers[5]
    target = vector(5 if writer == "honest" else 4, 1, "int64", 6)
    write = (vector(3, 1, "int64"),), (Instruction("load", "int64"),), target, writer != "without a table"
    kernels = [
        jobs.prepare(None, (), (vector(0, N),), LOAD, vector(1, N)),
        jobs.prepare(None, (), *write),
        jobs.prepare(None, (), (vector(0, N),), LOAD, vector(2, N)),
    ]
    for kernel in kernels:
        jobs.run(kernel)
    chain = jobs.engine.join(kernels)
    for first, second in itertools.product((2, 8, 0), (5, 8, 0, 9, -1, *ABSURD)):
        table[6], wanted[0], before[:], after[:] = first, second, 0, 0
        try:
            jobs.run(chain)
        except Fault:
            assert not 0 <= second <= 8
            continue
        assert np.count_nonzero(before) == first
        assert np.count_nonzero(after) in ((second,) if writer == "honest" else (first, second))


@pytest.mark.parametrize(
    "output",
    [
        View(0, "float32", 0, (N, 1 << 62), (1, 0)),
        View(0, "float32", 0, (N, 1 << 31, (1 << 31) + 1), (1, 0, 0)),
        View(0, "float32", 1 << 60, (N,), (1,)),
    ],
    ids=["size", "product", "offset"],
)
def test_no_number_is_taken_for_a_placeholder(output):
    jobs = Jobs(cpu_engine(), np.zeros(8, "f4"), cells=(-1, 0))
    kernel = jobs.prepare(None, (), (), (Instruction("constant", "float32"),), output)
    with pytest.raises(Fault):
        jobs.run(kernel)


def test_a_clamped_formula_cannot_hide_panels():
    """The formula for the number of panels gives 1, where 1,000 columns need 63."""
    columns, cells = 1000 + N * M - 32 * size_in(Cell(8)), (32, (1 << 62) + 31, (1 << 62) + 31)
    jobs = Jobs(cpu_engine(), np.ones(4, "f4"), np.ones(4 * 16, "f4"), np.zeros(1000, "f4"), cells=cells)
    panels = (columns + 15) // 16
    operands = (
        View(0, "float32", 0, (1, 4), (4, 1)),
        View(1, "float32", 0, (1, panels, 4, 16), (0, 64, 16, 1)),
    )
    output = View(2, "float32", 0, (1, columns), (0, 1))
    with pytest.raises(Fault):
        jobs.run(jobs.prepare(shaders.MatrixProduct(packed=True), operands, (), HEAD, output))


@every_engine
def test_the_first_failed_check_is_reported_and_stops_all_later_jobs(start):
    jobs = Jobs(start(), np.zeros(4, "f4"), cells=(3, 0, 0))
    checks = (SizeCheck(1, N, 9, 9, when=7), SizeCheck(2, N, 0, 4), SizeCheck(3, N * N * N, 0, 27))
    fill = (Instruction("constant", "float32", (), N),)
    kernels = [
        jobs.update(checks=checks, stores=((8, N + 1),)),
        jobs.prepare(None, (), (), fill, vector(0, N)),
    ]
    for kernel in kernels:
        jobs.run(kernel)
    chain = jobs.engine.join(kernels)
    for size, branch, failed in (
        (4, 0, [3, 64, 0, 27]),
        (1 << 62, 0, [2, 1 << 62, 0, 4]),
        (2, 1, [1, 2, 9, 9]),
    ):
        jobs.table[:] = 0, 0, 0, 0, 0, 0, size, branch, 0
        jobs.run(chain)
        assert (jobs.table.tolist(), jobs.arrays[0].tolist()) == (
            [*failed, 0, 0, size, branch, 0],
            [3, 3, 3, 0],
        )
    jobs.table[:] = 0, 0, 0, 0, 0, 0, 2, 0, 0
    jobs.run(chain)
    assert (jobs.table[8], jobs.arrays[0].tolist()) == (3, [2, 2, 3, 0])


@pytest.mark.parametrize(
    "fields",
    [
        *({"stores": ((cell, 1),)} for cell in (-1, 0, 5, 8, N)),
        {"stores": ((6, size_in(Cell(8))),)},
        *({"checks": (SizeCheck(number, 1, 0, 0),)} for number in (0, -1, 1 << 63)),
        *({"checks": (SizeCheck(1, 1, 0, 0, when),)} for when in (-1, 4, 8)),
    ],
    ids=str,
)
def test_a_malformed_update_faults(fields):
    jobs = Jobs(cpu_engine())
    with pytest.raises(Fault):
        jobs.run(jobs.update(**fields))
    assert not jobs.table.any()


def test_the_seed_is_no_size():
    with pytest.raises(ValueError, match="not defined"):
        Jobs(cpu_engine()).update(stores=((6, size_in(Cell(size_table.SEED))),))


def test_a_scrub_drops_the_programs_that_hold_sizes():
    jobs = Jobs(cpu_engine(), np.zeros(4, "f4"), cells=(3, 0))
    jobs.run(jobs.prepare(None, (), (), (Instruction("constant", "float32", (), N),), vector(0, 4)))
    assert epilogue._translate.cache_info().currsize
    jobs.engine.scrub()
    assert not epilogue._translate.cache_info().currsize


def test_a_size_that_grows_leaves_few_buffers_behind():
    """The C hands this product to numpy for its epilogue."""
    jobs = Jobs(cpu_engine(), np.ones(200, "f4"), np.zeros(200, "f8"))
    operands = (View(0, "float32", 0, (N, 1), (1, 1)), View(0, "float32", 0, (1, 1), (1, 1)))
    program = (*HEAD, Instruction("cast", "float64", (0,)))
    kernel = jobs.prepare(
        shaders.MatrixProduct(), operands, (), program, View(1, "float64", 0, (N, 1), (1, 1))
    )
    for jobs.table[6] in range(1, 201):
        jobs.run(kernel)
    assert jobs.arrays[1].all() and 0 < sum(map(len, jobs.engine._intermediates)) < 4 * 200 * 4


def job_on_awkward_data(draft):
    """Returns a well-formed job of a main op that only numpy has, whose data is as bad as data can be."""
    real = draft.choice(("float32", "float32", "float16", "float64"))
    count, channels, boxes = (draft.randint(1, 4) for _ in range(3))
    kind = draft.choice(("random", "suppress", "align", "align"))
    if kind == "random":
        main_op = shaders.Random(draft.chance(0.5), draft.choice(ABSURD), draft.choice((None, *ABSURD)))
        return main_op, [("int64", (2,))], "float64", (count, boxes)
    if kind == "suppress":
        operands = [("float32", (count, boxes, 4)), ("float32", (count, channels, boxes)), ("int64", ())]
        operands += [("float32", ())] * 2
        return shaders.SuppressBoxes(draft.chance(0.5)), operands, "int64", (count, channels, boxes)
    scale = draft.choice((1.0, 0.25, 30.0, -1.0, 0.0, np.inf, np.nan))
    main_op = shaders.AlignRegions(
        draft.choice(("avg", "max")), draft.randint(0, 2), scale, draft.chance(0.5)
    )
    images = (count, channels, draft.randint(1, 9), draft.randint(1, 9))
    operands = [(real, images), ("int64", (boxes,)), ("uint32", ()), (real, (boxes, 4))]
    shape = (boxes, channels, draft.randint(1, 3), draft.randint(1, 3))
    return main_op, operands, "float64" if real == "float64" else "float32", shape


def drafted_jobs(count):
    for number in range(count * ROUNDS):
        draft = Draft(f"{SEED}#{number}")
        main_op, operands, dtype, shape = job_on_awkward_data(draft)
        views = tuple(draft.view(*operand, draft.choice(("special", "whole"))) for operand in operands)
        yield (
            draft,
            (main_op, views, (), (Instruction("head", dtype),), draft.view(dtype, shape, "real", "dense")),
        )


@every_engine
def test_no_data_makes_a_detector_or_a_random_draw_fault(start):
    for draft, job in drafted_jobs(80):
        results = []
        for engine in (start(), ENGINES["numpy"]()):
            jobs = Jobs(engine, *draft.buffers)
            jobs.run(jobs.prepare(*job))
            results.append(jobs.arrays)
        assert all(map(np.array_equal, *results)), job


def test_a_malformed_detector_or_random_draw_faults_or_runs():
    faults = 0
    for draft, (main_op, operands, *rest, output) in drafted_jobs(300):
        views = [*operands, output]
        at = draft.randrange(len(views))
        view, size = views[at], draft.choice((0, 1, 2, 1 << 62))
        views[at : at + 1] = draft.choice(
            (
                [view, view],
                [replace(view, dtype=draft.choice(DTYPES))],
                [replace(view, shape=view.shape[1:], strides=view.strides[1:])],
                [replace(view, shape=(size, *view.shape), strides=(0, *view.strides))],
                [replace(view, shape=(*view.shape[:-1], size), strides=(*view.strides[:-1], 0))],
            )
        )
        jobs = Jobs(cpu_engine(), *draft.buffers)
        try:
            jobs.run(jobs.prepare(main_op, tuple(views[:-1]), *rest, views[-1]))
        except Fault:
            faults += 1
    assert 100 * ROUNDS < faults < 300 * ROUNDS


@pytest.mark.parametrize("op", ["avg", "max"])
def test_a_huge_region_takes_little_memory(op):
    """It has 4 million samples, of which a hundred fall on the image."""
    image, region = np.ones((1, 1, 8, 8), "f4"), np.array([[-1000, -1000, 1000, 1000]], "f4")
    jobs = Jobs(cpu_engine(), image, np.zeros(1, "i8"), np.zeros(1, "u4"), region, np.zeros(4, "f4"))
    operands = (
        View(0, "float32", 0, image.shape, (64, 64, 8, 1)),
        vector(1, 1, "int64"),
        View(2, "uint32", 0, (), ()),
        View(3, "float32", 0, (1, 4), (4, 1)),
    )
    output = View(4, "float32", 0, (1, 1, 2, 2), (4, 4, 2, 1))
    kernel = jobs.prepare(shaders.AlignRegions(op, 0, 1.0, half_pixel=False), operands, (), HEAD, output)
    tracemalloc.start()
    jobs.run(kernel)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 << 20
    np.testing.assert_allclose(jobs.arrays[4], [1] * 4 if op == "max" else np.array([1, 8, 8, 64]) / 1e6)
