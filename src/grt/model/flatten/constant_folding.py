"""Computes, on the host, the tensors that do not depend on the model's inputs.

They are lowered like any others, and their shaders run on the GPU's reference engine.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from gpuspec.faults import ExceptionCode, Fault
from gpustack.compiler.emit import UnplacedJob, schedule
from gpustack.compiler.ir import BAD_INDEX, Buffer, Tensor, copy, dependencies_first, placeholder
from gpustack.skeleton import MAX_MEMORY, SkeletonTooLarge
from grt.errors import InputError
from grt.model.load.initializers import Constant
from grt.tensors.arrays import Array
from simgpu import engine
from simgpu.engine import reference

MAX_OPERATIONS = 50 * 10**9  # for a model's shapes, and again for its weights
_REMEMBERED_SIZE = 1024  # in bytes: shapes and counters, which build on one another in long chains


class ConstantFolder:
    def __init__(self) -> None:
        self._constants: dict[Buffer, Constant] = {}
        self._operations = 0

    def add(self, constant: Constant) -> Tensor:
        tensor = placeholder(constant.dtype, constant.shape, known=True)
        self._constants[tensor.buffer] = constant
        return tensor

    def check_cost(self, weights: Iterable[Tensor]) -> None:
        """Refuses weights that would take too long or too much memory to compute, and computes none."""
        steps = schedule([tensor.buffer for tensor in weights if tensor.count], gpu_id=0, cores=1)
        _check_cost("the model's weights", _operations(steps), steps)

    def check_indices(self, weights: Iterable[tuple[Tensor, str]]) -> None:
        """Computes those that are looked up, as positions are in a table, since a shape may not fit it."""
        looked_up = {BAD_INDEX.buffer}
        titled = list(weights)
        for buffer in dependencies_first((tensor.buffer for tensor, _ in titled), Buffer.sources):
            if not looked_up.isdisjoint(buffer.sources()):
                looked_up.add(buffer)
        for tensor, title in titled:
            if tensor.buffer in looked_up:
                self.evaluate(tensor, title)

    def evaluate_now(self, tensor: Tensor, title: str) -> Array:
        """For a value that the split cannot go on without. All of those share one budget."""
        if not tensor.count:
            return self.evaluate(tensor, title)
        result, steps = _plan(tensor)
        self._operations += _operations(steps)
        _check_cost(title, self._operations, steps)
        return self._read(tensor, result, steps, title)

    def evaluate(self, tensor: Tensor, title: str) -> Array:
        """The contents of a known tensor, little-endian and in C order. `title` names it in errors."""
        if not tensor.count:
            return np.empty(tensor.shape, np.dtype(tensor.dtype).newbyteorder("<"))
        return self._read(tensor, *_plan(tensor), title)

    def _read(self, tensor: Tensor, result: Buffer, steps: Sequence[UnplacedJob], title: str) -> Array:
        try:
            contents = self._compute(result, steps, title) if steps else self._fetch(result)
        except (Fault, MemoryError) as error:
            if isinstance(error, Fault) and error.code != ExceptionCode.OUT_OF_MEMORY:
                raise
            raise InputError(f"there is not enough memory to compute {title}") from None
        return np.frombuffer(contents, np.dtype(tensor.dtype).newbyteorder("<")).reshape(tensor.shape)

    def _compute(self, result: Buffer, steps: Sequence[UnplacedJob], title: str) -> memoryview:
        last_step = {buffer: step for step in steps for buffer in step.buffers}
        flag = memoryview(bytearray(BAD_INDEX.buffer.size))
        memory = {BAD_INDEX.buffer: flag}
        for step in steps:
            memory |= {buffer: self._fetch(buffer) for buffer in step.buffers if buffer not in memory}
            reference.bind(step.shader, [memory[buffer] for buffer in step.buffers])()
            for buffer in step.buffers:
                if last_step[buffer] is step and buffer is not result and buffer.size > _REMEMBERED_SIZE:
                    del memory[buffer]
        if any(flag):
            raise InputError(
                f"an index is out of range in the constants that make {title}; "
                "check that no input is longer than the model allows"
            )
        for buffer in filter(_is_remembered, memory):
            self._remember(buffer, np.frombuffer(memory[buffer], np.uint8))
        return memory[result]

    def _remember(self, buffer: Buffer, contents: Array) -> None:
        """From now on the buffer is stored, and no longer computed."""
        self._constants[buffer] = Constant("uint8", contents.shape, lambda: contents)
        buffer.kernels = ()

    def _fetch(self, buffer: Buffer) -> memoryview:
        """A stored tensor's bytes, or room for a computed one."""
        if buffer.kernels:
            return np.empty(buffer.size, np.uint8).data
        return self._constants[buffer].read().reshape(-1).view(np.uint8).data


def _is_remembered(buffer: Buffer) -> bool:
    return bool(buffer.kernels) and buffer.size <= _REMEMBERED_SIZE


def _plan(tensor: Tensor) -> tuple[Buffer, list[UnplacedJob]]:
    """A buffer that is exactly the tensor, and the steps that fill it."""
    result = tensor.buffer if tensor.whole else copy(tensor).buffer
    if not result.kernels:
        return result, []
    remembered = filter(_is_remembered, dependencies_first(result.sources(), Buffer.sources))
    return result, schedule([*remembered, result], gpu_id=0, cores=1)


def _operations(steps: Sequence[UnplacedJob]) -> int:
    return sum(engine.operations(step.shader) for step in steps)


def _check_cost(title: str, operations: int, steps: Sequence[UnplacedJob]) -> None:
    way_out = "store the result in the model instead"
    if operations > MAX_OPERATIONS:
        raise SkeletonTooLarge(
            f"computing {title} from constants takes {operations:.1e} operations, "
            f"and the limit is {MAX_OPERATIONS:.0e}; {way_out}"
        )
    last_step = {buffer: step for step in steps for buffer in step.buffers}
    live: set[Buffer] = set()
    size = 0
    for step in steps:
        size += sum(buffer.size for buffer in step.buffers if buffer not in live)
        if size > MAX_MEMORY:
            raise SkeletonTooLarge(
                f"computing {title} from constants takes over {MAX_MEMORY / 2**30} GiB of memory, "
                f"which is the limit; {way_out}"
            )
        live.update(step.buffers)
        size -= sum(buffer.size for buffer in step.buffers if last_step[buffer] is step)
