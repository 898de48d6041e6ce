"""The cpu engine, which is the default: it runs shaders in vectorised, threaded C.

`plan` describes a shader to the C in `kernels/`, which the host has built into a library. The C computes in
single precision and 64-bit integers. A shader that it does not support runs on the numpy engine, in whole or
in part.
"""

import contextlib
import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from gpuspec.shaders import Convolution, Instruction, MatrixProduct, Shader, View, Window
from gpuspec.sizes import SizeVaries
from simgpu.engine import Engine, JobBuffer, Kernel, check_views, describe_fallback, in_turn
from simgpu.engine.cpu.address_spans import UnsupportedInC, require
from simgpu.engine.cpu.batches import JobBatch, TemplateJob, ThreadPool, VaryingBatch, join_batches
from simgpu.engine.cpu.epilogue import forget_programs
from simgpu.engine.cpu.fallbacks import explain_epilogue, explain_job
from simgpu.engine.cpu.plan import MAIN_OP_ONLY, plan, plan_template
from simgpu.engine.reference import bind
from simgpu.engine.varying_job import VaryingJob, writes_table

_MAX_INTERMEDIATE = 1 << 28  # elements


class CpuEngine(Engine):
    """An engine that runs shaders in the C library at the path `library`, on this many threads."""

    def __init__(self, library: bytes, threads: int) -> None:
        self._pool = ThreadPool(library, threads)
        self._intermediates: list[NDArray[np.uint8]] = []  # buffers from the C to numpy, in order of size

    def prepare(self, shader: Shader, buffers: Sequence[JobBuffer]) -> Kernel:
        memory = [buffer.data for buffer in buffers]
        check_views(shader, memory)
        with contextlib.suppress(UnsupportedInC):
            return JobBatch(self._pool, [plan(shader, memory)])
        with contextlib.suppress(UnsupportedInC):
            in_part = self._split_between_c_and_numpy(shader, memory)
            return self._as_fallback(in_part, shader, f"its epilogue only, since {explain_epilogue(shader)}")
        return self._as_fallback(bind(shader, memory), shader, explain_job(shader))

    def _as_fallback(self, kernel: Kernel, shader: Shader, reason: str) -> Kernel:
        return in_turn([kernel, partial(self.note_fallback, describe_fallback(shader, reason))])

    def prepare_varying(self, shader: Shader, buffers: Sequence[JobBuffer]) -> Kernel | None:
        memory = [buffer.data for buffer in buffers]
        fallback = VaryingJob(self, shader, buffers)
        if fallback.writes_table:
            return None
        try:
            template, job_plan = plan_template(shader, memory)
        except (UnsupportedInC, SizeVaries):
            return None
        job = TemplateJob(template, JobBatch(self._pool, [job_plan]), shader.when, fallback)
        return VaryingBatch(self._pool, fallback.table, [job])

    def join(self, kernels: Sequence[Kernel]) -> Kernel:
        """Returns one kernel for a chain. Consecutive jobs in C become one batch."""
        joined: list[Kernel] = []
        for writes, group in itertools.groupby(kernels, key=writes_table):
            listed = list(group)
            joined += listed if writes else self._join_between_updates(listed)
        return in_turn(joined)

    def _join_between_updates(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        """Joins kernels of which none writes the size table, so that all of them find the same sizes."""
        tables = [kernel.table for kernel in kernels if isinstance(kernel, VaryingBatch)]
        if len({table.buffer.address for table in tables}) != 1 or tables[0].buffer.address is None:
            return [join_batches(self._pool, kernels)]
        jobs: list[TemplateJob | Kernel] = []
        for kernel in kernels:
            jobs += kernel.jobs if isinstance(kernel, VaryingBatch) else [kernel]
        longest = max(tables, key=lambda table: len(table.buffer.data))
        return [VaryingBatch(self._pool, longest, jobs)]

    def scrub(self) -> None:
        self._pool.library.engine_scrub(self._pool.handle)
        while self._intermediates:
            self._intermediates.pop().fill(0)
        forget_programs()

    def _split_between_c_and_numpy(self, shader: Shader, memory: list[memoryview]) -> Kernel:
        """Returns a kernel that runs a costly main op in C, and its epilogue in numpy.

        This serves epilogues that work in types that the C lacks, as a quantised model's do.
        """
        require(isinstance(shader.main_op, Convolution | MatrixProduct | Window))
        output = shader.output
        order = sorted(range(len(output.shape)), key=lambda axis: abs(output.strides[axis]))
        strides = [0] * len(order)
        count = 1
        for axis in order:
            strides[axis] = count
            count *= output.shape[axis]
        require(0 < count <= _MAX_INTERMEDIATE)
        # Jobs run one at a time, so they can share a buffer. Kernels keep the earlier ones, so rounding up
        # keeps a size that grows in each run from leaving a buffer behind each time.
        if not self._intermediates or len(self._intermediates[-1]) < 4 * count:
            self._intermediates.append(np.empty(4 << (count - 1).bit_length(), np.uint8))
        intermediate = View(len(memory), "float32", 0, output.shape, tuple(strides))
        memory = [*memory, self._intermediates[-1].data]
        in_c = plan(replace(shader, inputs=(), program=MAIN_OP_ONLY, output=intermediate), memory)

        # The epilogue loads the main op's result as one more input, which no other load may name.
        input_count = len(shader.inputs)
        require(all(step.op != "load" or step.immediate in range(input_count) for step in shader.program))
        program = tuple(
            Instruction("load", step.dtype, (), input_count) if step.op == "head" else step
            for step in shader.program
        )
        in_numpy = replace(
            shader, main_op=None, operands=(), inputs=(*shader.inputs, intermediate), program=program
        )
        return in_turn([JobBatch(self._pool, [in_c]), bind(in_numpy, memory)])
