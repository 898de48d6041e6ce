"""Runs a model through the whole GPU stack on a local simulated GPU, with no TEE and no recording.

This is `grt native`, the baseline against which the speed of replay is measured.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuspec.shaders import ITEM_SIZES, Shape
from gpuspec.skus import Sku
from gpustack import skeleton
from gpustack.compiler import compile_skeleton
from gpustack.driver.sources import device_tree, native_library
from gpustack.kernel.local import LocalMemory
from gpustack.kernel.machine import KernelPanic, MiniKernel, ProbeError
from gpustack.program import Place, PlacedTensor, Program, Region
from gpustack.runtime import JobFault, OutOfMemory, Runtime
from gpustack.toolchain import ToolchainError
from grt import engine_build
from grt.errors import GpuError, InputError
from grt.model import Split
from grt.tee import environment
from grt.tee.free_memory import require_room_for
from grt_trust.os.process_limits import fitting_mapping_size, out_of_memory
from replayer.recording import STATUS_SIZE
from replayer.replay import BAD_INDEX
from replayer.sizes import CheckFailed, Sizes
from simgpu.engine import EngineFailure, EngineUnavailable
from simgpu.engine.config import EngineConfig
from simgpu.gpu import SimulatedGpu
from simgpu.settings import default_memory_mib
from simgpu.shader_cores import ShaderCores


class NativeRun:
    """A compiled model with its weights in the GPU's memory, ready to run through the driver."""

    def __init__(
        self,
        split: Split,
        program: Program,
        runtime: Runtime,
        memory: LocalMemory,
        cores: ShaderCores,
        engine: EngineConfig,
        seed: int | None,
    ) -> None:
        self.kernel_seconds = 0.0  # The time that the last run spent in the engine's kernels.
        self.fallbacks: Sequence[str] = ()  # The jobs that the cuda engine has left to numpy, and why.
        self.engine = engine
        self._cores = cores
        self._split = split
        self._program = program
        self._runtime = runtime
        self._memory = memory
        self._sizes = None
        if table := program.size_table:
            capacities = [math.prod(tensor.shape) for tensor in (*program.inputs, *program.outputs)]
            view = partial(memory.view, runtime.address(table.place), table.place.size)
            self._sizes = Sizes(table.layout, view, capacities)
            if seed is not None:
                self._sizes.seed(seed, 0)
        self._write(program.weights, split.weights())
        runtime.pack_weights()

    def run(self, inputs: Sequence[NDArray[Any]]) -> dict[str, NDArray[Any]]:
        status = Place(Region.STATUS, 0, STATUS_SIZE)
        self._memory.zero(self._runtime.address(status), status.size)
        self._write(self._program.inputs, inputs)
        if self._sizes:
            self._sizes.set_input_shapes(dict(enumerate(tensor.shape for tensor in inputs)))
            self._sizes.begin_run()
        busy = self._cores.busy_seconds
        for index in range(len(self._runtime.submissions)):
            self._runtime.submit(index)
        self.kernel_seconds = self._cores.busy_seconds - busy
        self.fallbacks = self._cores.fallbacks
        shapes = [tensor.shape for tensor in self._program.outputs]
        if self._sizes:
            try:
                self._sizes.end_run()
            except CheckFailed as failure:
                raise self._split.explain(failure.check) from None
            shapes = self._sizes.output_shapes
        if any(self._read(status)):
            raise InputError(BAD_INDEX)
        return {
            info.name: self._read_tensor(tensor, shape)
            for info, tensor, shape in zip(self._split.outputs, self._program.outputs, shapes, strict=True)
        }

    def _read_tensor(self, tensor: PlacedTensor, shape: Shape) -> NDArray[Any]:
        filled = tensor.place._replace(size=math.prod(shape) * ITEM_SIZES[tensor.dtype])
        return np.frombuffer(self._read(filled), tensor.dtype).reshape(shape)

    def _read(self, place: Place) -> bytes:
        return self._memory.read(self._runtime.address(place), place.size)

    def _write(self, tensors: Sequence[PlacedTensor], values: Iterable[NDArray[Any]]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            self._memory.write(self._runtime.address(tensor.place), value.reshape(-1).view("u1").data)


@contextlib.contextmanager
def native(
    split: Split, sku: Sku, chain: int = 1, engine: str | None = None, seed: int | None = None
) -> Iterator[NativeRun]:
    """Compiles the model and loads the driver. `chain` is the number of jobs in each submission."""
    config = engine_build.choose(engine)
    timing, gpu_seed = environment.gpu_timing(), environment.gpu_seed()
    require_room_for(split.weight_bytes)
    size = max(default_memory_mib(), environment.secure_memory_mib() or 0) << 20
    try:
        gpu = SimulatedGpu(sku, fitting_mapping_size(size), gpu_seed, config.start(), timing=timing)
    except EngineUnavailable as error:
        raise InputError(str(error)) from None
    memory = LocalMemory(gpu.memory)
    kernel_log: list[str] = []
    try:
        program = compile_skeleton(skeleton.decode(split.skeleton), sku.gpu_id, sku.cores)
        with MiniKernel(native_library(), device_tree(sku), gpu, memory, kernel_log.append) as kernel:
            runtime = Runtime(kernel, memory, program, chain)
            runtime.set_up()
            yield NativeRun(split, program, runtime, memory, gpu.cores, config, seed)
            runtime.tear_down()
    except OutOfMemory as error:
        raise InputError(str(error) if memory.size == size else out_of_memory()) from None
    except (ToolchainError, skeleton.SkeletonError) as error:
        raise InputError(str(error)) from None
    except EngineFailure as error:
        raise GpuError(str(error)) from None
    except (JobFault, KernelPanic, ProbeError) as error:
        detail = f" (the driver's last message: {kernel_log[-1]})" if kernel_log else ""
        raise GpuError(f"{error}{detail}") from None
