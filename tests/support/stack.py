"""Hand-built programs, and the native stack to run them on."""

import struct
from contextlib import contextmanager
from dataclasses import dataclass

from gpuspec import shader_code
from gpuspec.registers import register_name
from gpuspec.shaders import Instruction, Shader, View
from gpuspec.skus import Sku
from gpustack.driver.sources import device_tree, native_library
from gpustack.kernel.local import LocalMemory
from gpustack.kernel.machine import MiniKernel
from gpustack.program import GpuJob, Place, PlacedTensor, Program, Region
from simgpu.gpu import SimulatedGpu

TINY_LENGTH = 16


def add_shader(sku: Sku, length: int) -> bytes:
    """Buffer 2 = buffer 0 + buffer 1, as vectors of float32."""
    left, right, result = (View(buffer, "float32", 0, (length,), (1,)) for buffer in range(3))
    program = (
        Instruction("load", "float32", immediate=0),
        Instruction("load", "float32", immediate=1),
        Instruction("add", "float32", (0, 1)),
    )
    return shader_code.encode(Shader(sku.gpu_id, sku.cores, None, (), (left, right), program, result))


def tiny_program(sku: Sku, jobs: int, length: int = TINY_LENGTH) -> Program:
    """Computes output = input + jobs * weight on float32 vectors, with one addition per job."""
    size = 4 * length
    weight, first, last = (Place(each, 0, size) for each in (Region.WEIGHTS, Region.INPUTS, Region.OUTPUTS))
    values = [first, *(Place(Region.ARENA, step % 2 * size, size) for step in range(jobs - 1)), last]
    sizes = {Region.WEIGHTS: size, Region.INPUTS: size, Region.OUTPUTS: size, Region.STATUS: 4}
    sizes[Region.ARENA] = min(jobs - 1, 2) * size
    code = add_shader(sku, length)
    return Program(
        sku.gpu_id,
        sku.cores,
        sizes,
        *((PlacedTensor(place, "float32", (length,)),) for place in (weight, first, last)),
        tuple(GpuJob(f"Add{step}", code, (values[step], weight, values[step + 1])) for step in range(jobs)),
    )


def floats(values) -> bytes:
    return struct.pack(f"<{len(values)}f", *values)


class Tracer:
    """A GPU's registers, with a list of ("R" or "W", name, value) for every access."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.trace = []

    def read(self, register):
        value = self.gpu.read(register)
        self.trace.append(("R", register_name(register), value))
        return value

    def write(self, register, value):
        self.trace.append(("W", register_name(register), value))
        self.gpu.write(register, value)

    def delay(self, microseconds):
        self.gpu.delay(microseconds)

    def wait_for_interrupt(self, timeout_us):
        return self.gpu.wait_for_interrupt(timeout_us)

    def take(self):
        trace, self.trace = self.trace, []
        return trace


@dataclass
class Stack:
    gpu: SimulatedGpu
    registers: Tracer
    memory: LocalMemory
    kernel: MiniKernel
    log: list[str]


@contextmanager
def native_stack(
    sku, *, library=None, tree=None, seed=0, memory_size=64 << 20, registers=Tracer, memory=LocalMemory
):
    """A kernel on a new GPU, not yet probed. `tree` adds to the SKU's device tree."""
    gpu = SimulatedGpu(sku, memory_size, seed)
    tracer, dma, log = registers(gpu), memory(gpu.memory), []
    with MiniKernel(
        library or native_library(), device_tree(sku) | (tree or {}), tracer, dma, log.append
    ) as kernel:
        yield Stack(gpu, tracer, dma, kernel, log)
