"""Computes, on the host, the tensors that do not depend on the model's inputs.

Such a *known* tensor is lowered to GPU jobs like any other, and the jobs' shaders run here, on the simulated
GPU's reference engine. The builder asks at once for a value that decides a shape or a branch. The others
become weights, which are computed when `Split.weights` is read.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from gpuspec.faults import ExceptionCode, Fault
from gpustack.compiler.emit import UnplacedJob, schedule
from gpustack.compiler.ir import BAD_INDEX, Buffer, Tensor, copy, placeholder
from gpustack.compiler.topological_order import dependencies_first
from gpustack.skeleton import MODEST_MEMORY, SkeletonTooLarge
from grt.errors import InputError
from grt.model.load.initializers import Constant
from grt.tensors.arrays import Array, little_endian
from simgpu import engine
from simgpu.engine import reference

MAX_OPERATIONS = 50 * 10**9  # for a model's shapes, and again for its weights
# Results of up to this many bytes are cached, since shapes and counters build on one another in long chains.
_MAX_CACHED_SIZE = 1024


class ConstantFolder:
    """Holds a model's stored tensors, and computes known tensors from them.

    Wherever a method takes a `title`, that names the tensor in errors.
    """

    def __init__(self) -> None:
        self._constants: dict[Buffer, Constant] = {}
        self._operations = 0  # spent so far by `evaluate_now`

    def add(self, constant: Constant) -> Tensor:
        """Returns a known tensor that stands for a stored one, without reading it."""
        tensor = placeholder(constant.dtype, constant.shape, known=True)
        self._constants[tensor.buffer] = constant
        return tensor

    def check_cost(self, weights: Iterable[Tensor]) -> None:
        """Refuses weights that would take too long or too much memory to compute, and computes none."""
        jobs = schedule([tensor.buffer for tensor in weights if tensor.count], gpu_id=0, cores=1)
        _check_cost("the model's weights", _operations(jobs), jobs)

    def check_indices(self, weights: Iterable[tuple[Tensor, str]]) -> None:
        """Computes the weights that involve a lookup by index, to refuse an index that is out of range.

        That happens when, for example, an input is longer than the model's table of positions.
        """
        indexed = {BAD_INDEX.buffer}  # every lookup has this flag among its sources
        titled = list(weights)
        for buffer in dependencies_first((tensor.buffer for tensor, _ in titled), Buffer.sources):
            if not indexed.isdisjoint(buffer.sources()):
                indexed.add(buffer)
        for tensor, title in titled:
            if tensor.buffer in indexed:
                self.evaluate(tensor, title)

    def evaluate_now(self, tensor: Tensor, title: str) -> Array:
        """Computes a tensor that flattening needs in order to go on. All such calls share one budget."""
        if not tensor.count:
            return self.evaluate(tensor, title)
        result, jobs = _plan(tensor)
        self._operations += _operations(jobs)
        _check_cost(title, self._operations, jobs)
        return self._read(tensor, result, jobs, title)

    def evaluate(self, tensor: Tensor, title: str) -> Array:
        """Returns the contents of a known tensor, little-endian and in C order."""
        if not tensor.count:
            return np.empty(tensor.shape, little_endian(tensor.dtype))
        result, jobs = _plan(tensor)
        return self._read(tensor, result, jobs, title)

    def _read(self, tensor: Tensor, result: Buffer, jobs: Sequence[UnplacedJob], title: str) -> Array:
        try:
            contents = self._compute(result, jobs, title) if jobs else self._fetch(result)
        except (Fault, MemoryError) as error:
            if isinstance(error, Fault) and error.code != ExceptionCode.OUT_OF_MEMORY:
                raise
            raise InputError(f"there is not enough memory to compute {title}") from None
        return np.frombuffer(contents, little_endian(tensor.dtype)).reshape(tensor.shape)

    def _compute(self, result: Buffer, jobs: Sequence[UnplacedJob], title: str) -> memoryview:
        """Runs the jobs and returns the result's bytes. Each large buffer is freed after its last use."""
        last_job = {buffer: job for job in jobs for buffer in job.buffers}
        bad_index = memoryview(bytearray(BAD_INDEX.buffer.size))
        memory = {BAD_INDEX.buffer: bad_index}
        for job in jobs:
            memory |= {buffer: self._fetch(buffer) for buffer in job.buffers if buffer not in memory}
            reference.bind(job.shader, [memory[buffer] for buffer in job.buffers])()
            for buffer in job.buffers:
                if last_job[buffer] is job and buffer is not result and buffer.size > _MAX_CACHED_SIZE:
                    del memory[buffer]
        if any(bad_index):
            raise InputError(
                f"an index is out of range in the constants that make {title}; "
                "check that no input is longer than the model allows"
            )
        for buffer in filter(_should_cache, memory):
            self._cache(buffer, np.frombuffer(memory[buffer], np.uint8))
        return memory[result]

    def _cache(self, buffer: Buffer, contents: Array) -> None:
        """Turns a computed buffer into a stored one, so that it is never computed again."""
        self._constants[buffer] = Constant("uint8", contents.shape, lambda: contents)
        buffer.kernels = ()

    def _fetch(self, buffer: Buffer) -> memoryview:
        """Returns a stored tensor's bytes, or room for a computed one."""
        if buffer.kernels:
            return np.empty(buffer.size, np.uint8).data
        return self._constants[buffer].read().reshape(-1).view(np.uint8).data


def _should_cache(buffer: Buffer) -> bool:
    return bool(buffer.kernels) and buffer.size <= _MAX_CACHED_SIZE


def _plan(tensor: Tensor) -> tuple[Buffer, list[UnplacedJob]]:
    """Returns a buffer that holds exactly the tensor, and the jobs that fill it."""
    result = tensor.buffer if tensor.whole else copy(tensor).buffer
    if not result.kernels:
        return result, []
    to_cache = filter(_should_cache, dependencies_first(result.sources(), Buffer.sources))
    return result, schedule([*to_cache, result], gpu_id=0, cores=1)


def _operations(jobs: Sequence[UnplacedJob]) -> int:
    return sum(engine.operations(job.shader) for job in jobs)


def _check_cost(title: str, operations: int, jobs: Sequence[UnplacedJob]) -> None:
    """Refuses too many operations, or jobs that need too much memory at any one time."""
    advice = "store the result in the model instead"
    if operations > MAX_OPERATIONS:
        raise SkeletonTooLarge(
            f"computing {title} from constants takes {operations:.1e} operations, "
            f"and the limit is {MAX_OPERATIONS:.0e}; {advice}"
        )
    last_job = {buffer: job for job in jobs for buffer in job.buffers}
    live: set[Buffer] = set()
    size = 0
    # Each stored tensor has room for itself, and for a copy in another layout.
    limit = MODEST_MEMORY + 2 * sum(buffer.size for buffer in last_job if not buffer.kernels)
    for job in jobs:
        size += sum(buffer.size for buffer in job.buffers if buffer not in live)
        if size > limit:
            raise SkeletonTooLarge(
                f"computing {title} from constants takes over {limit / 2**30:.1f} GiB of memory, "
                f"which is the limit; {advice}"
            )
        live.update(job.buffers)
        size -= sum(buffer.size for buffer in job.buffers if last_job[buffer] is job)
