"""The cpu engine: vectorised, threaded C for single precision, and the reference engine for the rest."""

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
from simgpu.engine.cpu.address_spans import Unplanned, require
from simgpu.engine.cpu.plan import HEAD_ALONE, JobPlan, plan
from simgpu.engine.reference import bind

_MAX_HANDOVER = 1 << 28  # elements


class _Threads:
    def __init__(self, path: bytes, count: int) -> None:
        try:
            self.library = library = ctypes.CDLL(os.fsdecode(path))
        except OSError as error:
            raise EngineUnavailable(
                f"the cpu engine cannot be loaded ({error}); use the numpy engine"
            ) from None
        library.engine_create.argtypes, library.engine_create.restype = [c_int64], c_void_p
        library.engine_run.argtypes, library.engine_run.restype = [c_void_p, c_void_p, c_int64], c_bool
        self.handle = c_void_p(library.engine_create(count))
        if not self.handle:
            raise MemoryError
        weakref.finalize(self, library.engine_destroy, self.handle)


class JobBatch:
    """Jobs that one call into the C runs."""

    def __init__(self, threads: _Threads, plans: Sequence[JobPlan]) -> None:
        self.plans = plans
        self._threads = threads
        self._jobs = (c_void_p * len(plans))(*(ctypes.addressof(each.job) for each in plans))

    def __call__(self) -> None:
        if not self._threads.library.engine_run(self._threads.handle, self._jobs, len(self.plans)):
            raise Fault(ExceptionCode.OUT_OF_MEMORY)


class CpuEngine(Engine):
    def __init__(self, library: bytes, threads: int) -> None:
        self._threads = _Threads(library, threads)
        self._handovers: list[NDArray[np.uint8]] = []  # each larger than the last

    def prepare(self, shader: Shader, buffers: Sequence[JobBuffer]) -> Kernel:
        memory = [buffer.data for buffer in buffers]
        check_views(shader, memory)
        with contextlib.suppress(Unplanned):
            return JobBatch(self._threads, [plan(shader, memory)])
        with contextlib.suppress(Unplanned):
            return self._head_then_reference(shader, memory)
        return bind(shader, memory)

    def join(self, kernels: Sequence[Kernel]) -> Kernel:
        joined: list[Kernel] = []
        for native, group in itertools.groupby(kernels, key=lambda kernel: isinstance(kernel, JobBatch)):
            if native:
                plans = [each for kernel in group if isinstance(kernel, JobBatch) for each in kernel.plans]
                joined.append(JobBatch(self._threads, plans))
            else:
                joined += group
        return joined[0] if len(joined) == 1 else super().join(joined)

    def scrub(self) -> None:
        self._threads.library.engine_scrub(self._threads.handle)
        while self._handovers:
            self._handovers.pop().fill(0)

    def _head_then_reference(self, shader: Shader, memory: list[memoryview]) -> Kernel:
        """For a costly head whose program works in other types, as a quantised model's do."""
        require(isinstance(shader.main_op, Convolution | MatrixProduct | Window))
        output = shader.output
        order = sorted(range(len(output.shape)), key=lambda axis: abs(output.strides[axis]))
        strides, count = [0] * len(order), 1
        for axis in order:
            strides[axis], count = count, count * output.shape[axis]
        require(0 < count <= _MAX_HANDOVER)
        if not self._handovers or len(self._handovers[-1]) < 4 * count:  # jobs run in turn, so they share it
            self._handovers.append(np.empty(4 * count, np.uint8))
        between, memory = (
            View(len(memory), "float32", 0, output.shape, tuple(strides)),
            [*memory, self._handovers[-1].data],
        )
        first = plan(replace(shader, inputs=(), program=HEAD_ALONE, output=between), memory)
        require(all(it.op != "load" or it.immediate in range(len(shader.inputs)) for it in shader.program))
        rest = tuple(
            Instruction("load", it.dtype, (), len(shader.inputs)) if it.op == "head" else it
            for it in shader.program
        )
        second = replace(shader, main_op=None, operands=(), inputs=(*shader.inputs, between), program=rest)
        return super().join([JobBatch(self._threads, [first]), bind(second, memory)])
