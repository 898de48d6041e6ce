"""Random shaders whose sizes vary, hostile size tables, and the checks that every engine must pass on them.

A random shader of fixed sizes becomes one that varies when its numbers move into cells. With the cells'
first values it computes what it did, and any other table is as hostile as a mutant of it.
"""

import contextlib
import ctypes
import itertools
import math
import mmap
from collections import Counter
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpuspec import shader_code, shaders
from gpuspec.faults import Fault
from gpuspec.size_formulas import Evaluator, map_sizes
from gpuspec.size_table import FIRST_SIZE, NO_LIMIT
from gpuspec.sizes import MAX_MAGNITUDE, Cell, SizeVaries, if_positive, maximum, minimum, size_in
from simgpu.engine import EngineFailure, JobBuffer
from simgpu.engine.cpu.batches import VaryingBatch
from simgpu.engine.reference import NumpyEngine
from simgpu.engine.varying_job import prepare_job
from support.random_shaders import Case, assert_as_reference, cases, run
from support.random_shaders_memory import Draft, array_of

# Sizes change a little or absurdly: one in between could be well formed, and take hours.
ABSURD = (1 << 40, 1 << 61, 1 << 62, (1 << 62) + 1, NO_LIMIT, -NO_LIMIT - 1, -(1 << 62))

_SPACING = 1 << 32
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(array, at_end):
    """Returns a copy of some bytes, beside a page that ends the process if it is touched."""
    pages = -(-len(array) // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + pages):
        assert not _mprotect(whole.ctypes.data + start, mmap.PAGESIZE, 0)
    copy = whole[mmap.PAGESIZE + (pages - len(array)) * at_end :][: len(array)]
    copy[:] = array
    return copy


class VaryingCase(NamedTuple):
    case: Case  # with fixed sizes
    shader: shaders.Shader
    cells: list  # with which `shader` is the case's


def varied(case, draft):
    """Equal numbers mostly become one formula, since the planner must see which sizes are the same."""
    cells = [0] * FIRST_SIZE + [1]

    def formula(number):
        cell = size_in(Cell(len(cells)))
        size, value = draft.choice(
            (
                *[(cell, number)] * 4,
                (3 - cell, 3 - number),
                (cell // 2, 2 * number),
                (cell * size_in(Cell(FIRST_SIZE)), number),
                (minimum(maximum(cell, -9), number + 2), number) if number > -9 else (cell, number),
                (if_positive(cell, number, 1), 1),
            )
        )
        cells.append(value)
        return size

    shader = case.shader
    # Templates need fixed channels and filters, so most cases keep those.
    kept = ()
    if isinstance(shader.main_op, shaders.Convolution | shaders.Window):
        kept = (shader.operands[0].shape[1], shader.output.shape[1])
    if isinstance(shader.main_op, shaders.Convolution) or getattr(shader.main_op, "packed", False):
        kept += (*shader.operands[1].shape, shader.output.shape[-1] * (not kept))
    if isinstance(shader.main_op, shaders.BlockProduct | shaders.TransposedBlockProduct | shaders.Recurrence):
        kept = (*shader.operands[1].shape, *shader.operands[2].shape, *shader.output.shape[-1:])
        kept += shader.operands[0].shape[-1:]
    if isinstance(shader.main_op, shaders.Attention):
        kept = (*shader.operands[0].shape[1:], *shader.operands[2].shape)
    formulas = {number: number for number in kept if draft.chance(0.95)}

    def convert(number, chance):
        if number not in formulas:
            formulas[number] = (
                formula(number) if draft.chance(chance / 4 if number < 2 else chance) else number
            )
        return formulas[number]

    def vary(view):
        shape = map_sizes(view.shape, lambda size: convert(size, 0.5))
        offset, strides = map_sizes(
            (view.offset, view.strides), lambda n: formula(n) if draft.chance(0.1) else n
        )
        return replace(view, offset=offset, shape=shape, strides=strides)

    shader = replace(
        shader,
        main_op=map_sizes(shader.main_op, lambda size: formula(size) if draft.chance(0.3) else size),
        operands=tuple(map(vary, shader.operands)),
        inputs=tuple(map(vary, shader.inputs)),
        output=vary(shader.output),
        table=len(case.buffers),
        when=FIRST_SIZE * draft.chance(0.3),
    )
    return VaryingCase(case, shader_code.decode(shader_code.encode(shader)), cells)


def hostile_cells(cells, draft):
    changed = list(cells)
    for _ in range(draft.choice((1, 1, 1, 2, 4))):
        at = draft.randrange(len(cells)) if draft.chance(0.1) else draft.randrange(FIRST_SIZE, len(cells))
        old = cells[at]
        near = (0, 1, 1, 2, -1, old - 1, old - 1, old // 2, old + 1, old + 1, 2 * old, -old)
        changed[at] = draft.choice(ABSURD if draft.chance(0.2) else near)
    return changed


def takes_hours(shader, cells):
    """Returns whether a view repeats its elements so often that a well-formed job would never end."""
    try:
        views = map_sizes((*shader.operands, *shader.inputs, shader.output), Evaluator(cells))
    except LookupError:
        return False
    return any(_repeats(view) and 1 << 30 < math.prod(view.shape) <= NO_LIMIT for view in views)


def hostile_shader(shader, cell_count, draft):
    """Changes one size, fixed or not, either in one place or wherever it occurs."""
    found = []
    map_sizes(shader, lambda size: found.append(size) or size)
    place, places, everywhere = draft.randrange(len(found)), itertools.count(), draft.chance(0.6)
    old, cell = found[place], size_in(Cell(draft.randrange(FIRST_SIZE, cell_count + 1)))
    clamped = (cell * cell * (1 << 62) + 1) // 3 - (MAX_MAGNITUDE - 1) - 1
    new = draft.choice(
        (old + 1, old - 1, -old, old * cell, old + clamped, old - clamped, cell, draft.choice(ABSURD[:-2]))
    )
    if draft.chance(0.1):
        shader = replace(shader, **{draft.choice(("table", "when")): draft.randint(-1, cell_count)})
    changed = map_sizes(
        shader, lambda size: new if next(places) == place or (everywhere and size == old) else size
    )
    return shader_code.decode(shader_code.encode(changed))


class Bench:
    """A varying case's buffers and table, on one engine."""

    def __init__(self, engine, varying, allocate):
        engine.scrub()
        self.engine, self.case = engine, varying.case
        arrays = (*self.case.buffers, np.array(varying.cells, np.int64).view(np.uint8))
        self.memory = list(map(allocate, arrays))
        fixed = self.case.shader
        flags = fixed.operands[2:3] if isinstance(fixed.main_op, shaders.Indexing) else ()
        self.written = {view.buffer for view in (fixed.output, *flags)}
        self.buffers = [
            JobBuffer(each.data if n in self.written else each.data.toreadonly(), (n + 1) * _SPACING)
            for n, each in enumerate(self.memory)
        ]

    def run(self, kernel, cells):
        """Returns the buffers after a run on their first contents, or None after a fault."""
        *memory, table = self.memory
        for buffer, contents in zip(memory, self.case.buffers, strict=True):
            buffer[:] = contents
        table.view(np.int64)[:] = cells
        try:
            kernel()
        except Fault:
            return None
        except EngineFailure as failure:  # The cuda engine's way to say what is a fault on the others.
            assert "ran out of memory" in str(failure)
            return None
        finally:
            self.engine.release(_SPACING, len(self.memory) * _SPACING)
            for number in set(range(len(memory))) - self.written:
                assert np.array_equal(memory[number], self.case.buffers[number]), (
                    "it wrote a read-only buffer"
                )
        return memory


def _assert_as_fixed(bench, shader, cells, memory):
    """If the numpy engine runs the shader of these sizes, no other byte than that one's may change."""
    case = bench.case._replace(shader=replace(map_sizes(shader, Evaluator(cells)), table=None, when=0))
    if cells[0] or (shader.when and not cells[shader.when]):
        assert memory and all(map(np.array_equal, memory, case.buffers)), "a skipped job has run"
        return "skipped"
    if memory is None:
        return "faulted"
    if 0 in case.shader.output.shape:
        assert all(map(np.array_equal, memory, case.buffers)), "a job with no results has written something"
        return "skipped"
    try:
        _, wanted = run(NumpyEngine(), case)
    except Fault:  # numpy refuses a huge stride even along an axis of size 1.
        return "ran"
    output, first = case.shader.output, bench.case.shader
    if _is_smaller(case.shader, first) and not isinstance(first.main_op, shaders.Pack):
        assert_as_reference(case, memory)
        return "agreed"
    if not _repeats(output):
        array_of(output, wanted)[...] = array_of(output, memory)
        assert np.array_equal(memory[output.buffer], wanted[output.buffer]), "it wrote beside its output"
    return "ran"


def _repeats(view):
    return any(size > 1 and not stride for size, stride in zip(view.shape, view.strides, strict=True))


def _is_smaller(shader, first):
    """Returns whether only shapes have changed, and shrunk. The case's tolerances hold only then."""
    views, firsts = ((*each.operands, *each.inputs, each.output) for each in (shader, first))
    return shader.main_op == first.main_op and all(
        (a.offset, a.strides) == (b.offset, b.strides) and all(map(int.__le__, a.shape, b.shape))
        for a, b in zip(views, firsts, strict=True)
    )


def check_tables(engine, family, count, allocate=np.copy):
    """Runs each kernel on a series of tables, alone and joined. Returns what became of the runs."""
    fates = Counter()
    for case in cases(family, count, budget=300):
        draft = Draft(case.name)
        varying = varied(case, draft)
        bench = Bench(engine, varying, allocate)
        kernel = prepare_job(engine, varying.shader, bench.buffers)
        fates["template"] += isinstance(kernel, VaryingBatch)
        cells = varying.cells
        try:
            assert_as_reference(case, bench.run(kernel, cells))
            kernels = kernel, engine.join([kernel])
            for _ in range(6):
                cells = hostile_cells(varying.cells, draft)
                if takes_hours(varying.shader, cells):
                    continue
                memory = bench.run(draft.choice(kernels), cells)
                fates[_assert_as_fixed(bench, varying.shader, cells, memory)] += 1
            assert_as_reference(case, bench.run(draft.choice(kernels), cells := varying.cells))
        except Exception as error:
            error.add_note(f"{case.name}: {map_sizes(varying.shader, Evaluator(cells))}")
            raise
    return fates


def check_formulas(engine, family, count, allocate=np.copy):
    """Returns how many runs of shaders with hostile formulas ended. The rest faulted."""
    ran = 0
    for case in cases(family, count, budget=200):
        draft = Draft(case.name)
        varying = varied(case, draft)
        bench = Bench(engine, varying, allocate)
        for _ in range(3):
            try:
                shader = hostile_shader(varying.shader, len(varying.cells), draft)
            except (ValueError, OverflowError, SizeVaries):  # It cannot be stored, or is no shader.
                continue
            with contextlib.suppress(Fault):
                try:
                    kernel = prepare_job(engine, shader, bench.buffers)
                    for cells in (varying.cells, hostile_cells(varying.cells, draft)):
                        ran += not takes_hours(shader, cells) and bench.run(kernel, cells) is not None
                except Exception as error:
                    error.add_note(f"{case.name}: {shader}")
                    raise
    return ran
