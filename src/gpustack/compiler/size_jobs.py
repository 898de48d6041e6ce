"""Makes the jobs that keep the size table: they store sizes that depend on data, and check sizes.

Each check runs as soon as the last cell that it reads has been written, so before any job that relies on it.
A last job stores the outputs' sizes in cells, where the TEE finds them. Of several entry points, each writes
and checks only the cells that it reads.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from gpuspec import size_table
from gpuspec.polynomials import Atom
from gpuspec.shaders import Shape, SizeCheck, UpdateTable
from gpuspec.size_formulas import map_sizes, varying_sizes
from gpuspec.sizes import Cell, Derived, atoms_of, last_cell, only_atom, size_in, varies
from gpustack.compiler.emit import UnplacedJob
from gpustack.compiler.ir import Buffer, Kernel, Tensor, Value, main_op
from gpustack.compiler.lowering import Lowerer
from gpustack.compiler.topological_order import dependencies_first
from gpustack.skeleton import MAX_NODES, NeedsFixedSize, SkeletonError

_PER_JOB = 32  # checks or stores, so that a shader stays within its limit
_INPUT_CHECK = MAX_NODES + 1  # the number of a check that belongs to no node

_Item = TypeVar("_Item")


class SizeJobs:
    """The buffers that stand for a program's jobs on the size table. All of them are the table itself.

    `before` must be filled first and in this order, and `after` last.
    """

    def __init__(self, lowerer: Lowerer, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        cells = lowerer.next_cell
        cell_of: dict[int, int] = {}
        stores = []
        for size in (size for tensor in (*inputs, *outputs) for size in tensor.shape if varies(size)):
            if isinstance(cell := only_atom(size), Cell):
                cell_of[size] = cell.number
            elif size not in cell_of:
                cell_of[size] = cells
                stores.append((cells, size))
                cells += 1
        if cells > size_table.MAX_CELLS:
            raise SkeletonError(f"the model has over {size_table.MAX_CELLS:,} sizes that vary")

        def shapes(tensors: Sequence[Tensor]) -> tuple[Shape, ...]:
            return tuple(
                map_sizes(tensor.shape, lambda size: -cell_of.get(size, -size)) for tensor in tensors
            )

        written = lowerer.written_cells
        input_cells = [cell for cell in lowerer.cells if cell.number not in written]
        ranges = tuple((cell.low, cell.high) for cell in input_cells)
        self.layout = size_table.TableLayout(cells, ranges, shapes(inputs), shapes(outputs))

        checks: defaultdict[int, list[SizeCheck]] = defaultdict(list)
        # The TEE checks the inputs' ranges, but a dry run's table holds zeros, on which no job may run.
        checks[0] = [
            SizeCheck(_INPUT_CHECK, size_in(cell), cell.low, cell.high) for cell in input_cells if cell.low
        ]
        for check in lowerer.assumptions.checks:
            last = max(check.when, last_cell(check.value, check.low, check.high))
            checks[last if last in written else 0].append(check)
        self._by_cell = {0: [_update(UpdateTable(checks=part)) for part in _parts(checks[0])]}
        for number, value in written.items():
            self._by_cell[number] = [
                _table_job(value, number, lowerer.assumptions.outer_branch[number]),
                *(_update(UpdateTable(checks=part)) for part in _parts(checks[number])),
            ]
        self.before = [buffer for buffers in self._by_cell.values() for buffer in buffers]
        self.after = [_update(UpdateTable(stores=part)) for part in _parts(stores)]

    def schedule_entry(
        self, results: Sequence[Buffer], schedule: Callable[[Sequence[Buffer]], list[UnplacedJob]]
    ) -> list[UnplacedJob]:
        """Returns the jobs of one of several entry points, after those that write the cells they read."""
        cells = {0}
        while True:
            before = [buffer for cell in sorted(cells) for buffer in self._by_cell.get(cell, ())]
            jobs = schedule([*before, *results])
            if (read := _cells_read(jobs)) <= cells:
                return jobs
            cells |= read


def require_fixed_interface(tensors: Iterable[Tensor]) -> None:
    """Refuses inputs or outputs whose shapes vary, in a model with several entry points."""
    if any(varies(*tensor.shape) for tensor in tensors):
        raise NeedsFixedSize(
            "a model with stages cannot have inputs or outputs with sizes that vary; give it fixed shapes, "
            "and pin any input that decides such a size, or export it as one stage"
        )


def _cells_read(jobs: Sequence[UnplacedJob]) -> set[int]:
    def inner(atom: Atom) -> list[Atom]:
        operands = atom.operands if isinstance(atom, Derived) else ()
        return [each for operand in operands for each in atoms_of(operand)]

    shaders = [job.shader for job in jobs]
    updates = [shader.main_op for shader in shaders if isinstance(shader.main_op, UpdateTable)]
    outer = {
        atom
        for shader in shaders
        if shader.table is not None
        for size in varying_sizes(shader)
        for atom in atoms_of(size)
    }
    return {
        *(atom.number for atom in dependencies_first(outer, inner) if isinstance(atom, Cell)),
        *(shader.when for shader in shaders),
        *(check.when for update in updates for check in update.checks),
    }


def _parts(items: Sequence[_Item]) -> list[tuple[_Item, ...]]:
    return [tuple(items[start : start + _PER_JOB]) for start in range(0, len(items), _PER_JOB)]


def _update(update: UpdateTable) -> Buffer:
    return _table_job(main_op(update, (), "int64", ()), size_table.FAILED_CHECK)


def _table_job(value: Value, cell: int, branch: int = 0) -> Buffer:
    buffer = Buffer(0, [Kernel(value, (), cell, branch)], known=False)
    buffer.label = "Sizes"
    buffer.is_table = True
    return buffer
