"""Runs jobs whose sizes vary, on any engine.

Such a job reads the size table in each run, and puts the values into its shader. The engine then checks and
compiles that shader like any other, so no table can make it reach outside the job's buffers. An engine may
offer a faster way, through `Engine.prepare_varying`.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuspec import size_table
from gpuspec.faults import ExceptionCode, Fault
from gpuspec.shaders import Shader, UpdateTable
from gpuspec.size_formulas import Evaluator, map_sizes, varying_sizes
from gpuspec.sizes import varies
from simgpu.engine import Engine, JobBuffer, Kernel

_KERNELS_KEPT = 8  # for each job


class SizeTable:
    """A job's access to the size table."""

    def __init__(self, engine: Engine, shader: Shader, buffers: Sequence[JobBuffer]) -> None:
        if shader.table is None or not 0 <= shader.table < len(buffers):
            raise Fault(ExceptionCode.BAD_OPERAND)
        self.buffer = buffers[shader.table]
        count, extra = divmod(len(self.buffer.data), size_table.CELL_SIZE)
        if extra or not size_table.FIRST_SIZE <= count <= size_table.MAX_CELLS:
            raise Fault(ExceptionCode.BAD_OPERAND)
        self._release = engine.release
        self._cells = self.buffer.data.cast("q")
        if shader.when:
            self.require_size_cell(shader.when)

    def require_size_cell(self, number: int) -> None:
        """Faults unless this is the number of one of the table's cells for sizes."""
        if varies(number) or not size_table.FIRST_SIZE <= number < len(self._cells):
            raise Fault(ExceptionCode.BAD_OPERAND)

    def cells(self) -> memoryview:
        """Returns the cells, once the engine has given up any copy of them."""
        data, address = self.buffer
        if address is not None:
            self._release(address, len(data))
        return self._cells


def is_skipped(cells: Sequence[int], when: int) -> bool:
    """Returns whether a check has failed, or the branch that cell `when` stands for is not taken."""
    return bool(cells[size_table.FAILED_CHECK] or (when and not cells[when]))


def evaluate_all(cells: Sequence[int], sizes: Sequence[int]) -> list[int]:
    try:
        return list(map(Evaluator(cells), sizes))
    except LookupError:
        raise Fault(ExceptionCode.BAD_OPERAND) from None


class VaryingJob:
    """A kernel that has its engine compile the shader for each set of sizes, and keeps the latest few."""

    def __init__(self, engine: Engine, shader: Shader, buffers: Sequence[JobBuffer]) -> None:
        self.table = SizeTable(engine, shader, buffers)
        self.writes_table = shader.output.buffer == shader.table
        self._engine = engine
        self._shader = replace(shader, table=None, when=0)
        self._when = shader.when
        self._buffers = buffers
        self._sizes = varying_sizes(shader)
        self._kernels: dict[tuple[int, ...], Kernel] = {}  # the most recently used comes last

    def __call__(self) -> None:
        cells = self.table.cells()
        if is_skipped(cells, self._when):
            return
        values = tuple(evaluate_all(cells, self._sizes))
        kernel = self._kernels.pop(values, None) or self._compile(values)
        self._kernels[values] = kernel
        if len(self._kernels) > _KERNELS_KEPT:
            del self._kernels[next(iter(self._kernels))]
        kernel()

    def _compile(self, values: Sequence[int]) -> Kernel:
        if any(abs(value) > size_table.NO_LIMIT for value in values):
            raise Fault(ExceptionCode.BAD_OPERAND)
        by_size = dict(zip(self._sizes, values, strict=True))
        shader = map_sizes(self._shader, lambda size: by_size.get(size, size))
        if 0 in shader.output.shape:
            return lambda: None
        return self._engine.prepare(shader, self._buffers)


class TableUpdate:
    """The kernel of an `UpdateTable` job, which is the same on every engine."""

    def __init__(self, table: SizeTable, update: UpdateTable) -> None:
        branches = [check.when for check in update.checks if check.when]
        for number in (*branches, *(cell for cell, _ in update.stores)):
            table.require_size_cell(number)
        numbered = all(0 < check.number <= size_table.NO_LIMIT for check in update.checks)
        if table.buffer.data.readonly or not numbered:
            raise Fault(ExceptionCode.BAD_OPERAND)
        self._table = table
        self._update = update

    def __call__(self) -> None:
        cells = self._table.cells()
        if cells[size_table.FAILED_CHECK]:
            return
        evaluate = Evaluator(cells)
        try:
            for check in self._update.checks:
                if is_skipped(cells, check.when):
                    continue
                value, low, high = evaluate(check.value), evaluate(check.low), evaluate(check.high)
                if not low <= value <= high:
                    cells[size_table.FAILED_CHECK] = check.number
                    cells[size_table.FAILED_VALUE] = size_table.clamp_to_cell(value)
                    cells[size_table.FAILED_LOW] = size_table.clamp_to_cell(low)
                    cells[size_table.FAILED_HIGH] = size_table.clamp_to_cell(high)
                    return
            results = [(cell, evaluate(size)) for cell, size in self._update.stores]
        except LookupError:
            raise Fault(ExceptionCode.BAD_OPERAND) from None
        for cell, value in results:
            cells[cell] = size_table.clamp_to_cell(value)


def writes_table(kernel: Kernel) -> bool:
    """Returns whether the kernels after this one may find other sizes than those before it."""
    return isinstance(kernel, TableUpdate) or (isinstance(kernel, VaryingJob) and kernel.writes_table)


def prepare_job(engine: Engine, shader: Shader, buffers: Sequence[JobBuffer]) -> Kernel:
    """Compiles any shader for its buffers, whether or not it uses the size table."""
    if shader.table is None:
        return engine.prepare(shader, buffers)
    if isinstance(shader.main_op, UpdateTable):
        return TableUpdate(SizeTable(engine, shader, buffers), shader.main_op)
    return engine.prepare_varying(shader, buffers) or VaryingJob(engine, shader, buffers)
