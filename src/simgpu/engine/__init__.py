"""What stands for the shader cores: an engine runs shaders on the buffers that their jobs name.

An engine raises `Fault` for a malformed shader, but never for data: a dry run computes on zeros.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuspec.faults import ExceptionCode, Fault
from gpuspec.shaders import ITEM_SIZES, MAX_RANK, Convolution, MatrixProduct, Reduction, Shader, Window

Kernel = Callable[[], None]


class EngineUnavailable(Exception):
    """The engine cannot start on this machine."""


class EngineFailure(Exception):
    """The hardware behind the engine has failed. Unlike a `Fault`, it is nothing that a driver could mend."""


class JobBuffer(NamedTuple):
    """Without an address in secure memory, `data` is read at every run, and written before that returns."""

    data: memoryview
    address: int | None = None


class Engine(ABC):
    """It serves one GPU, from one thread at a time."""

    @property
    def fallbacks(self) -> list[str]:
        """The jobs since the last scrub that were meant for a card and ran on numpy, each with the reason."""
        return []

    @abstractmethod
    def prepare(self, shader: Shader, buffers: Sequence[JobBuffer]) -> Kernel:
        """Does all that need not be repeated. The kernel may run any number of times, until `scrub`."""

    def join(self, kernels: Sequence[Kernel]) -> Kernel:
        """One kernel for a whole chain, whose kernels have each run once."""

        def run_all() -> None:
            for kernel in kernels:
                kernel()

        return run_all

    def release(self, address: int, size: int) -> None:  # noqa: B027 (most engines work in place)
        """Something else is about to read or write this memory, so no copy of it may stay ahead or behind."""

    def scrub(self) -> None:  # noqa: B027
        """Erases whatever it keeps of the data that it has worked on."""


def check_views(shader: Shader, buffers: Sequence[memoryview]) -> None:
    """Faults unless every element of every view lies inside its buffer."""
    for view in (*shader.operands, *shader.inputs, shader.output):
        shaped = len(view.shape) == len(view.strides) <= 2 * MAX_RANK and min(view.shape, default=0) >= 0
        if not shaped or view.dtype not in ITEM_SIZES:
            raise Fault(ExceptionCode.BAD_OPERAND)
        if 0 in view.shape:
            continue
        if not 0 <= view.buffer < len(buffers):
            raise Fault(ExceptionCode.BAD_OPERAND)
        reach = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
        first = view.offset + sum(step for step in reach if step < 0)
        last = view.offset + sum(step for step in reach if step > 0)
        if first < 0 or (last + 1) * ITEM_SIZES[view.dtype] > len(buffers[view.buffer]):
            raise Fault(ExceptionCode.ADDRESS_RANGE)


def operations(shader: Shader) -> int:
    """Roughly how much arithmetic a shader that has run does, for the GPU's virtual clock."""
    per_output = len(shader.program)
    match shader.main_op:
        case Convolution(geometry=geometry, groups=groups):
            per_output += 2 * math.prod(geometry.size) * shader.operands[0].shape[1] // groups
        case MatrixProduct():
            per_output += 2 * shader.operands[0].shape[-1]
        case Reduction(axes=axes):
            per_output += math.prod(shader.operands[0].shape[axis] for axis in axes)
        case Window(geometry=geometry):
            per_output += math.prod(geometry.size)
    return per_output * math.prod(shader.output.shape)
