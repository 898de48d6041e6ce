"""Lays out a program's shader code and job descriptors as the GPU fetches them from memory.

A job chain is the linked list of descriptors that one submission starts. `gpustack.runtime` copies the
results into GPU memory.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from gpuspec import jobs
from gpuspec.jobs import JobType
from gpustack.kernel.allocator import round_up
from gpustack.program import Place, Program

MAX_CHAIN = 0xFFFF  # a job's index has 16 bits, and 0 means none
NULL_JOB_OFFSET = 0
_CODE_ALIGNMENT = 128


class Chains(NamedTuple):
    """A program's jobs, divided into job chains.

    Each chain is a range of job numbers. The set-up jobs are numbered first, and then the inference jobs.
    """

    setup: list[range]
    inference: list[range]
    # The index in `inference` at which each entry point starts. Entry point 0 starts at 0 and is omitted.
    entries: tuple[int, ...]

    @classmethod
    def of(cls, program: Program, chain: int) -> "Chains":
        """Divides the jobs into chains of at most `chain` jobs, or of `MAX_CHAIN` if that is 0.

        No chain spans two entry points.
        """
        length = min(chain or MAX_CHAIN, MAX_CHAIN)
        first = len(program.setup_jobs)
        bounds = itertools.pairwise((0, *program.entries, len(program.jobs)))
        parts = [_split_range(range(first + start, first + stop), length) for start, stop in bounds]
        entries = tuple(itertools.accumulate(map(len, parts[:-1])))
        return cls(_split_range(range(first), length), list(itertools.chain.from_iterable(parts)), entries)


class CommandLayout:
    """The layout of a program's shader code and of its command buffer.

    The command buffer holds a NULL job, and then each job's descriptor, shader state and buffer table.
    `offsets` gives each descriptor's position in it. `code` holds each distinct shader once.
    """

    def __init__(self, program: Program, chain: int) -> None:
        self.jobs = (*program.setup_jobs, *program.jobs)
        self.chains = Chains.of(program, chain)
        self._cores = program.cores
        self.code = bytearray()
        self._code_offsets: dict[bytes, int] = {}
        self.offsets: list[int] = []
        self.size = NULL_JOB_OFFSET + jobs.ALIGNMENT
        for job in self.jobs:
            if job.code not in self._code_offsets:
                self._code_offsets[job.code] = len(self.code)
                self.code += job.code.ljust(round_up(len(job.code), _CODE_ALIGNMENT), b"\0")
            self.offsets.append(self.size)
            table_size = (len(job.buffers) + 1) * jobs.BUFFER.size
            self.size += round_up(jobs.COMPUTE_SIZE + jobs.SHADER_STATE.size + table_size, jobs.ALIGNMENT)

    def image(self, base: int, code_base: int, locate: Callable[[Place], int]) -> bytes:
        """Returns the command buffer's bytes, for the GPU address `base`.

        `code_base` is the GPU address of `code`, and `locate` returns the GPU address of a tensor's place.
        """
        image = bytearray(self.size)

        def put(offset: int, data: bytes) -> None:
            image[offset : offset + len(data)] = data

        put(NULL_JOB_OFFSET, jobs.pack_header(JobType.NULL))
        for chain in (*self.chains.setup, *self.chains.inference):
            for index, number in enumerate(chain, 1):
                job = self.jobs[number]
                descriptor = self.offsets[number]
                state = descriptor + jobs.COMPUTE_SIZE
                table = state + jobs.SHADER_STATE.size
                following = base + self.offsets[number + 1] if number + 1 in chain else 0
                compute = jobs.Compute(self._cores, base + table, base + state)
                put(descriptor, jobs.pack_compute(index, following, compute))
                put(state, jobs.SHADER_STATE.pack(code_base + self._code_offsets[job.code], len(job.code)))
                put(table, jobs.pack_buffer_table([(locate(place), place.size) for place in job.buffers]))
        return bytes(image)


def _split_range(numbers: range, length: int) -> list[range]:
    return [numbers[first : first + length] for first in range(0, len(numbers), length)]
