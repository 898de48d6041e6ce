"""The user-space half of the GPU stack, which puts a program into GPU memory and submits its jobs.

It reaches the driver through ioctls. The recorder uses it for a dry run, and `grt native` for a real one.
"""

import errno
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuspec import faults, jobs
from gpuspec.faults import AccessType, ExceptionCode
from gpuspec.pagetables import PAGE_SIZE
from gpustack.command_buffers import NULL_JOB_OFFSET, CommandLayout
from gpustack.driver import uapi
from gpustack.driver.uapi import AllocateRequest, MemoryFlag
from gpustack.kernel.allocator import BLOCK_SIZE
from gpustack.kernel.dma import DmaMemory
from gpustack.kernel.machine import MiniKernel
from gpustack.program import Place, Program, Region

_TABLE_ALLOWANCE = 16 * PAGE_SIZE  # for a region's page tables; blocks map the bulk of a large one
_BLOCKS_IN_TABLE = 512
_LARGEST_REQUEST = (1 << 64) - 1
_ACCESS_VERBS = {
    int(AccessType.EXECUTE): "executing",
    int(AccessType.READ): "reading",
    int(AccessType.WRITE): "writing",
}


class WrongGpu(Exception):
    """The program was compiled for another GPU."""


class IoctlFailed(OSError):
    """The driver has failed one of the requests that every driver must serve."""

    def __init__(self, request: str, cause: OSError) -> None:
        super().__init__(f"the driver answered {request} with the error {cause.strerror!r}")
        self.errno = cause.errno


class OutOfMemory(Exception):
    """The program does not fit into the GPU's memory. `needed` bytes are sure to be enough."""

    def __init__(self, message: str, needed: int) -> None:
        super().__init__(message)
        self.needed = needed


class JobFault(Exception):
    """A job did not finish. `code` is the GPU's exception code, and `address` 0 if none is known."""

    def __init__(self, label: str, cause: str, code: int, address: int = 0) -> None:
        super().__init__(f"the GPU failed in {label}: {cause}")
        self.label = label
        self.code = code
        self.address = address


class Submission(NamedTuple):
    """One start of a job chain, with the operators that it computes and its number of jobs."""

    label: str
    jobs: int


class Runtime:
    """Runs one compiled program on a kernel's driver.

    `chain` is the number of jobs per submission; 0 means as many as the hardware takes. The caller writes the
    weights and inputs, at the locations that `address` gives. After `set_up` and `pack_weights`, submissions
    may run any number of times: each leaves the GPU as it found it.
    """

    def __init__(self, kernel: MiniKernel, memory: DmaMemory, program: Program, chain: int = 1) -> None:
        if chain < 0:
            raise ValueError(f"a submission cannot have {chain} jobs: give a positive number, or 0 for all")
        self._kernel = kernel
        self._memory = memory
        self._program = program
        self._commands = CommandLayout(program, chain)
        self._allocations: list[AllocateRequest] = []
        self._regions: dict[Region, AllocateRequest] = {}
        self._command_memory = AllocateRequest()
        self._command_image = b""  # as it was before any job wrote its outcome
        # The submission at which each entry point starts. Entry point 0 starts at 0 and is omitted.
        self.entries = self._commands.chains.entries
        self.submissions: Sequence[Submission] = [
            Submission(self._label(numbers), len(numbers)) for numbers in self._commands.chains.inference
        ]

    def set_up(self) -> None:
        """Loads the driver and maps all memory, and then runs a NULL job to activate the address space."""
        self._kernel.probe()
        self._check_gpu()
        for region in Region:
            if size := self._program.region_sizes[region]:
                self._regions[region] = self._allocate(region.value, size, MemoryFlag.DATA)
        code = AllocateRequest()
        if self._commands.code:
            code = self._allocate("shader code", len(self._commands.code), MemoryFlag.CODE)
            self._memory.write(code.dma_address, bytes(self._commands.code))
        commands = self._allocate("commands", self._commands.size, MemoryFlag.COMMANDS)
        self._command_memory = commands
        self._command_image = self._commands.image(commands.gpu_address, code.gpu_address, self._gpu_address)
        self._memory.write(commands.dma_address, self._command_image)
        self._run_chain([("the set-up job", NULL_JOB_OFFSET)], "the set-up job")

    def address(self, place: Place) -> int:
        """Returns the physical address of a place."""
        allocation, offset = self._locate(place)
        return int(allocation.dma_address + offset)

    def pack_weights(self, on_progress: Callable[[], object] | None = None) -> None:
        """Runs the program's set-up jobs, and calls `on_progress` after each submission.

        The weights must be in place beforehand, and may be overwritten.
        """
        for numbers in self._commands.chains.setup:
            self._submit(numbers, self._label(numbers))
            if on_progress:
                on_progress()

    def submit(self, index: int) -> None:
        """Runs `submissions[index]`, and blocks until its jobs are done. Raises JobFault if one fails."""
        self._submit(self._commands.chains.inference[index], self.submissions[index].label)

    def tear_down(self) -> None:
        """Frees everything and unloads the driver. It may follow a `set_up` that failed."""
        self._regions.clear()
        self._command_memory = AllocateRequest()
        while self._allocations:
            try:
                self._kernel.ioctl(uapi.MEM_FREE, uapi.ReleaseRequest(self._allocations.pop().gpu_address))
            except OSError as error:
                raise IoctlFailed("MEM_FREE", error) from None
        self._kernel.remove()

    def _submit(self, numbers: range, label: str) -> None:
        self._check_set_up()
        commands = self._commands
        self._run_chain(
            [(commands.jobs[number].label, commands.offsets[number]) for number in numbers], label
        )

    def _label(self, numbers: range) -> str:
        first = self._commands.jobs[numbers[0]].label
        last = self._commands.jobs[numbers[-1]].label
        return first if len(numbers) == 1 else f"{first} to {last}"

    def _check_gpu(self) -> None:
        gpu = uapi.Properties()
        program = self._program
        try:
            self._kernel.ioctl(uapi.GET_PROPS, gpu)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise IoctlFailed("GET_PROPS", error) from None
            raise self._out_of_memory("page tables") from None
        cores = gpu.shader_present.bit_count()
        if (gpu.gpu_id, cores) != (program.gpu_id, program.cores):
            raise WrongGpu(
                f"the program was compiled for GPU {program.gpu_id:#x} with {program.cores} cores, "
                f"but this is GPU {gpu.gpu_id:#x} with {cores}: compile it again"
            )

    def _check_set_up(self) -> None:
        if not self._command_memory.size:
            raise ValueError("the runtime is not set up")

    def _allocate(self, purpose: str, size: int, flags: MemoryFlag) -> AllocateRequest:
        allocation = AllocateRequest(min(size, _LARGEST_REQUEST), flags)
        try:
            self._kernel.ioctl(uapi.MEM_ALLOC, allocation)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise IoctlFailed("MEM_ALLOC", error) from None
            raise self._out_of_memory(f"{purpose} ({size:,} bytes)") from None
        self._allocations.append(allocation)
        return allocation

    def _out_of_memory(self, what: str) -> OutOfMemory:
        sizes = (*self._program.region_sizes.values(), len(self._commands.code), self._commands.size)
        # Aligning a large allocation can waste up to a block.
        alignment = sum(BLOCK_SIZE for size in sizes if size > BLOCK_SIZE - PAGE_SIZE)
        tables = len(sizes) * _TABLE_ALLOWANCE + sum(sizes) // (_BLOCKS_IN_TABLE * BLOCK_SIZE) * PAGE_SIZE
        needed = sum(sizes) + tables + alignment
        return OutOfMemory(
            f"the GPU's {self._memory.size:,} bytes of memory have no room for the {what}; the program "
            f"needs {needed:,}: use a smaller model or smaller inputs",
            needed,
        )

    def _locate(self, place: Place) -> tuple[AllocateRequest, int]:
        self._check_set_up()
        if not place.size:
            return self._command_memory, 0  # its own region may not exist
        if not 0 <= place.offset < place.offset + place.size <= self._program.region_sizes[place.region]:
            raise ValueError(f"{place.size} bytes at {place.offset} lie outside the {place.region.value}")
        return self._regions[place.region], place.offset

    def _gpu_address(self, place: Place) -> int:
        allocation, offset = self._locate(place)
        return int(allocation.gpu_address + offset)

    def _run_chain(self, chain: Sequence[tuple[str, int]], label: str) -> None:
        """Submits a job chain and waits for it. `chain` has each job's label and its descriptor's offset."""
        # One write clears all the jobs' outcomes, since a replay pays for each write and hardly for its size.
        start, end = chain[0][1], chain[-1][1] + jobs.OUTCOME.size
        self._memory.write(self._command_memory.dma_address + start, self._command_image[start:end])
        request = uapi.SubmitRequest(self._command_memory.gpu_address + chain[0][1])
        try:
            self._kernel.ioctl(uapi.SUBMIT, request)
        except TimeoutError:
            advice = "; a smaller --chain gives each job more time" if len(chain) > 1 else ""
            cause = f"it timed out, and the GPU was reset{advice}"
            raise JobFault(label, cause, ExceptionCode.HARD_STOPPED) from None
        except OSError as error:
            raise JobFault(
                label, f"the driver cannot run it ({error.strerror})", ExceptionCode.IDLE
            ) from None
        if request.status != ExceptionCode.DONE:
            raise self._diagnose(chain, label, request)

    def _diagnose(
        self, chain: Sequence[tuple[str, int]], label: str, request: uapi.SubmitRequest
    ) -> JobFault:
        """Returns the error for a failed job chain, which names its first unfinished job."""
        address = 0
        for job_label, offset in chain:
            outcome = self._memory.read(self._command_memory.dma_address + offset, jobs.OUTCOME.size)
            status, _, address = jobs.OUTCOME.unpack(outcome)
            if status != ExceptionCode.DONE:
                label = job_label
                break
        code = request.status
        place = f" at {address:#x}" if address else ""
        if request.fault_status:
            code = request.fault_status & 0xFF
            access_type = (request.fault_status >> 8) & 3
            address = request.fault_address
            place = f" {_ACCESS_VERBS.get(access_type, 'at')} {address:#x}"
        return JobFault(label, faults.describe(code) + place, code, address)
