"""Lays out what the GPU fetches besides tensors: shader code, and the descriptors that lead to it."""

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
    """The jobs of each submission, by number. The set-up's are numbered first."""

    setup: list[range]
    inference: list[range]
    entries: tuple[int, ...]  # the first of `inference` in each entry but the first

    @classmethod
    def of(cls, program: Program, chain: int) -> "Chains":
        length = min(chain or MAX_CHAIN, MAX_CHAIN)
        first = len(program.setup_jobs)
        bounds = itertools.pairwise((0, *program.entries, len(program.jobs)))
        parts = [_cut(range(first + start, first + stop), length) for start, stop in bounds]
        entries = tuple(itertools.accumulate(map(len, parts[:-1])))
        return cls(_cut(range(first), length), [each for part in parts for each in part], entries)


class Commands:
    """The command image holds a NULL job, then each job's descriptor, shader state and buffer table."""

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
        """The commands for when the GPU sees them at `base`. `locate` gives a place's GPU address."""
        image = bytearray(self.size)

        def put(offset: int, data: bytes) -> None:
            image[offset : offset + len(data)] = data

        put(NULL_JOB_OFFSET, jobs.pack_header(JobType.NULL))
        for chain in (*self.chains.setup, *self.chains.inference):
            for index, number in enumerate(chain, 1):
                job, descriptor = self.jobs[number], self.offsets[number]
                state = descriptor + jobs.COMPUTE_SIZE
                table = state + jobs.SHADER_STATE.size
                following = base + self.offsets[number + 1] if number + 1 in chain else 0
                compute = jobs.Compute(self._cores, base + table, base + state)
                put(descriptor, jobs.pack_compute(index, following, compute))
                put(state, jobs.SHADER_STATE.pack(code_base + self._code_offsets[job.code], len(job.code)))
                put(table, jobs.pack_buffer_table([(locate(place), place.size) for place in job.buffers]))
        return bytes(image)


def _cut(numbers: range, length: int) -> list[range]:
    return [numbers[first : first + length] for first in range(0, len(numbers), length)]
