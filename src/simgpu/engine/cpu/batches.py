"""The cpu engine's kernels, which hand planned jobs to the C, many in one call.

A `JobBatch` holds jobs of fixed sizes. A `VaryingBatch` first completes its jobs' templates from the size
table, which takes far less time than planning them anew.
"""

import ctypes
import itertools
import os
import weakref
from array import array
from collections.abc import Sequence
from ctypes import c_bool, c_int64, c_void_p
from typing import NamedTuple

from gpuspec import size_table
from gpuspec.faults import ExceptionCode, Fault
from simgpu.engine import EngineUnavailable, Kernel, in_turn
from simgpu.engine.cpu.plan import JobPlan
from simgpu.engine.cpu.template import Template
from simgpu.engine.varying_job import SizeTable, evaluate_all, is_skipped

_ROUTES_KEPT = 16


class ThreadPool:
    """The loaded library, and the worker threads that it has started."""

    def __init__(self, path: bytes, count: int) -> None:
        try:
            library = ctypes.CDLL(os.fsdecode(path))
        except OSError as error:
            raise EngineUnavailable(
                f"the cpu engine cannot be loaded ({error}); use the numpy engine"
            ) from None
        library.engine_create.argtypes = [c_int64]
        library.engine_create.restype = c_void_p
        library.engine_run.argtypes = [c_void_p, c_void_p, c_int64]
        library.engine_run.restype = c_bool
        library.engine_fill.argtypes = [c_void_p, c_int64, c_void_p]
        library.engine_fill.restype = None
        self.library = library
        self.handle = c_void_p(library.engine_create(count))
        if not self.handle:
            raise MemoryError
        weakref.finalize(self, library.engine_destroy, self.handle)


class JobBatch:
    """A kernel that runs one or more planned jobs in a single call into the C."""

    def __init__(self, pool: ThreadPool, plans: Sequence[JobPlan]) -> None:
        self.plans = plans
        self._pool = pool
        self._jobs = (c_void_p * len(plans))(*(ctypes.addressof(job_plan.job) for job_plan in plans))

    def __call__(self) -> None:
        if not self._pool.library.engine_run(self._pool.handle, self._jobs, len(self.plans)):
            raise Fault(ExceptionCode.OUT_OF_MEMORY)


def join_batches(pool: ThreadPool, kernels: Sequence[Kernel]) -> Kernel:
    """Returns one kernel that runs these in turn. Consecutive `JobBatch`es become one."""
    joined: list[Kernel] = []
    for native, group in itertools.groupby(kernels, key=lambda kernel: isinstance(kernel, JobBatch)):
        if native:
            plans = [plan for kernel in group if isinstance(kernel, JobBatch) for plan in kernel.plans]
            joined.append(JobBatch(pool, plans))
        else:
            joined += group
    return in_turn(joined)


class TemplateJob(NamedTuple):
    """A job whose sizes vary, planned as a template."""

    template: Template
    planned: Kernel  # may run only once the template's guards hold and its blanks are filled
    when: int  # as in its shader
    fallback: Kernel  # runs if a guard fails, as it does for an empty tensor


class VaryingBatch:
    """A kernel for jobs that read one size table, and for any other kernels that come between them.

    It reads the table once in a run, so no job can change the sizes that the guards have seen.
    """

    def __init__(self, pool: ThreadPool, table: SizeTable, jobs: Sequence[TemplateJob | Kernel]) -> None:
        self.table = table
        self.jobs = jobs
        self._pool = pool
        templated = [job for job in jobs if isinstance(job, TemplateJob)]
        templates = [job.template for job in templated]
        self._branches = sorted({job.when for job in templated if job.when})
        self._guards = list(dict.fromkeys(guard for template in templates for guard in template.guards))
        blanks = [blank for template in templates for blank in template.blanks]
        self._constants = [constant for template in templates for constant in template.constants]
        self._sizes = list(dict.fromkeys(size for _, size in (*blanks, *self._constants)))
        self._position = {size: position for position, size in enumerate(self._sizes)}
        self._blanks = array("q")  # as `struct blank` in the C
        for address, size in blanks:
            self._blanks.extend((address, self._position[size]))
        self._routes: dict[tuple[bool, ...], Kernel] = {}
        self._last_cells: list[int] | None = None
        self._last_route: Kernel = in_turn(())
        self._last_values = array("q")

    def __call__(self) -> None:
        cells = self.table.cells().tolist()
        cells[size_table.SEED] = cells[size_table.RUN] = 0  # These change in every run, and are no sizes.
        if cells != self._last_cells:
            self._adapt(cells)
        # Another batch may share these jobs, so the blanks are filled even if the table has not changed.
        values = self._last_values
        blanks, length = self._blanks.buffer_info()
        self._pool.library.engine_fill(blanks, length // 2, values.buffer_info()[0])
        for instruction, size in self._constants:
            instruction.constant = values[self._position[size]]
        self._last_route()

    def _adapt(self, cells: list[int]) -> None:
        if self._branches and self._branches[-1] >= len(cells):
            raise Fault(ExceptionCode.BAD_OPERAND)
        values = evaluate_all(cells, self._guards + self._sizes)
        holds = [value >= 0 for value in values[: len(self._guards)]]
        outcome = (*holds, *(is_skipped(cells, when) for when in (0, *self._branches)))
        if outcome not in self._routes:
            if len(self._routes) == _ROUTES_KEPT:
                self._routes.clear()
            self._routes[outcome] = self._route(cells, set(itertools.compress(self._guards, holds)))
        # A value that is clamped fails a guard of every job that would use it as a size.
        self._last_values = array("q", map(size_table.clamp_to_cell, values[len(holds) :]))
        self._last_route = self._routes[outcome]
        self._last_cells = cells

    def _route(self, cells: list[int], satisfied: set[int]) -> Kernel:
        """Returns the kernel for tables that satisfy these guards, and take the same branches as `cells`."""
        kernels: list[Kernel] = []
        for job in self.jobs:
            if not isinstance(job, TemplateJob):
                kernels.append(job)
            elif not is_skipped(cells, job.when):
                kernels.append(job.planned if satisfied.issuperset(job.template.guards) else job.fallback)
        return join_batches(self._pool, kernels)
