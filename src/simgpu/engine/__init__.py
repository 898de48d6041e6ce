"""The interface of an engine, which computes the simulated GPU's shaders on the buffers of their jobs.

There are three engines: `cpu` in C, `reference` in numpy, and `cuda` in PyTorch. An engine raises `Fault` for
a malformed shader, but never because of the data, since a dry run computes on zeros.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuspec.faults import ExceptionCode, Fault
from gpuspec.hardware import HardwareFailure
from gpuspec.shaders import (
    ITEM_SIZES,
    MAX_RANK,
    BlockProduct,
    Convolution,
    IntegerProduct,
    MatrixProduct,
    Recurrence,
    Reduction,
    Shader,
    TransposedBlockProduct,
    View,
    Window,
)
from gpuspec.size_formulas import Evaluator, map_sizes

Kernel = Callable[[], None]


class EngineUnavailable(Exception):
    """The engine cannot start on this machine."""


class EngineFailure(HardwareFailure):
    """The CUDA card behind the engine has failed, or has run out of memory."""


class JobBuffer(NamedTuple):
    """One of a job's buffers.

    If it has an `address` in secure memory, the engine may keep a copy until `Engine.release`. Otherwise the
    engine reads `data` in every run, and writes it before the run returns.
    """

    data: memoryview
    address: int | None = None


class Engine(ABC):
    """An engine serves one GPU, from one thread at a time."""

    watched_fallbacks: list[str] | None = None  # While this is a list, `note_fallback` adds to it.

    @property
    def fallbacks(self) -> list[str]:
        """The jobs since the last scrub that were meant for a card and ran on numpy, each with the reason."""
        return []

    def note_fallback(self, description: str) -> None:
        """Notes that a job has just run on numpy, in whole or in part, though this is another engine."""
        if self.watched_fallbacks is not None:
            self.watched_fallbacks.append(description)

    @abstractmethod
    def prepare(self, shader: Shader, buffers: Sequence[JobBuffer]) -> Kernel:
        """Compiles a shader for its buffers. The kernel may then run any number of times, until `scrub`."""

    def prepare_varying(self, shader: Shader, buffers: Sequence[JobBuffer]) -> Kernel | None:
        """Compiles a shader whose sizes vary once for all sizes, or returns None if the engine cannot.

        `prepare` is then called for each set of sizes that occurs. See `varying_job`.
        """
        return None

    def join(self, kernels: Sequence[Kernel]) -> Kernel:
        """Returns one kernel that runs a whole job chain. Each of these kernels has run once already."""
        return in_turn(kernels)

    def release(self, address: int, size: int) -> None:  # noqa: B027 (most engines work in place)
        """Writes back and drops any copy of this range, since something else is about to access it."""

    def scrub(self) -> None:  # noqa: B027
        """Erases every copy of data that the engine holds."""


def describe_fallback(shader: Shader, reason: str) -> str:
    """Returns the line that reports a job which is left to numpy."""
    kind = type(shader.main_op).__name__ if shader.main_op else "Elementwise"
    return f"{kind} to {shader.output.dtype} {list(shader.output.shape)}: {reason}"


def in_turn(kernels: Sequence[Kernel]) -> Kernel:
    """Returns a kernel that runs these kernels, one after another."""

    def run_all() -> None:
        for kernel in kernels:
            kernel()

    return kernels[0] if len(kernels) == 1 else run_all


def byte_range(view: View) -> tuple[int, int]:
    """Returns the offsets of a view's first byte and of the end of its last. It must not be empty."""
    steps = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    first = view.offset + sum(step for step in steps if step < 0)
    last = view.offset + sum(step for step in steps if step > 0)
    return first * ITEM_SIZES[view.dtype], (last + 1) * ITEM_SIZES[view.dtype]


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
        start, end = byte_range(view)
        if start < 0 or end > len(buffers[view.buffer]):
            raise Fault(ExceptionCode.ADDRESS_RANGE)


def operations(shader: Shader) -> int:
    """Estimates how many arithmetic operations a valid shader does, for the GPU's virtual clock.

    Every cell of the size table counts as 1, so that a job takes as long in a replay as in the dry run.
    """
    if shader.table is not None:
        shader = map_sizes(shader, Evaluator(defaultdict(lambda: 1)))
    per_output = len(shader.program)
    match shader.main_op:
        case Convolution(geometry=geometry, groups=groups):
            per_output += 2 * math.prod(geometry.size) * shader.operands[0].shape[1] // groups
        case MatrixProduct() | IntegerProduct() | BlockProduct() | TransposedBlockProduct() | Recurrence():
            per_output += 2 * shader.operands[0].shape[-1]
        case Reduction(axes=axes):
            per_output += math.prod(shader.operands[0].shape[axis] for axis in axes)
        case Window(geometry=geometry):
            per_output += math.prod(geometry.size)
    return per_output * math.prod(shader.output.shape)
