"""The cpu engine, which is the default: it runs shaders in vectorised, threaded C.

`plan` describes a shader to the C in `kernels/`, which the host has built into a library. The C computes in
single precision. A shader that it does not support runs on the numpy engine, in whole or in part.
"""

import contextlib
import ctypes
import itertools
import os
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_int64, c_void_p

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from gpuspec.faults import ExceptionCode, Fault
from gpuspec.shaders import Convolution, Instruction, MatrixProduct, Shader, View, Window
from simgpu.engine import Engine, EngineUnavailable, JobBuffer, Kernel, check_views
from simgpu.engine.cpu.address_spans import UnsupportedInC, require
from simgpu.engine.cpu.plan import MAIN_OP_ONLY, JobPlan, plan
from simgpu.engine.reference import bind

_MAX_INTERMEDIATE = 1 << 28  # elements


class _ThreadPool:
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
        self.library = library
        self.handle = c_void_p(library.engine_create(count))
        if not self.handle:
            raise MemoryError
        weakref.finalize(self, library.engine_destroy, self.handle)


class JobBatch:
    """A kernel that runs one or more planned jobs in a single call into the C."""

    def __init__(self, pool: _ThreadPool, plans: Sequence[JobPlan]) -> None:
        self.plans = plans
        self._pool = pool
        self._jobs = (c_void_p * len(plans))(*(ctypes.addressof(job_plan.job) for job_plan in plans))

    def __call__(self) -> None:
        if not self._pool.library.engine_run(self._pool.handle, self._jobs, len(self.plans)):
            raise Fault(ExceptionCode.OUT_OF_MEMORY)


class CpuEngine(Engine):
    """An engine that runs shaders in the C library at the path `library`, on this many threads."""

    def __init__(self, library: bytes, threads: int) -> None:
        self._pool = _ThreadPool(library, threads)
        self._intermediates: list[NDArray[np.uint8]] = []  # buffers from the C to numpy, in order of size

    def prepare(self, shader: Shader, buffers: Sequence[JobBuffer]) -> Kernel:
        memory = [buffer.data for buffer in buffers]
        check_views(shader, memory)
        with contextlib.suppress(UnsupportedInC):
            return JobBatch(self._pool, [plan(shader, memory)])
        with contextlib.suppress(UnsupportedInC):
            return self._split_between_c_and_numpy(shader, memory)
        return bind(shader, memory)

    def join(self, kernels: Sequence[Kernel]) -> Kernel:
        """Returns one kernel for a chain. Consecutive jobs in C become one batch."""
        joined: list[Kernel] = []
        for native, group in itertools.groupby(kernels, key=lambda kernel: isinstance(kernel, JobBatch)):
            if native:
                plans = [
                    job_plan for kernel in group if isinstance(kernel, JobBatch) for job_plan in kernel.plans
                ]
                joined.append(JobBatch(self._pool, plans))
            else:
                joined += group
        return joined[0] if len(joined) == 1 else super().join(joined)

    def scrub(self) -> None:
        self._pool.library.engine_scrub(self._pool.handle)
        while self._intermediates:
            self._intermediates.pop().fill(0)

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
        # Jobs run one at a time, so they can share a buffer.
        if not self._intermediates or len(self._intermediates[-1]) < 4 * count:
            self._intermediates.append(np.empty(4 * count, np.uint8))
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
        return super().join([JobBatch(self._pool, [in_c]), bind(in_numpy, memory)])
