"""Runs one job. Descriptors, code and tensors are all fetched through the MMU."""

from typing import NamedTuple

from gpuspec import jobs, shaders
from gpuspec.faults import AccessType, ExceptionCode, Fault
from gpuspec.jobs import JobType, ValueKind
from gpuspec.shaders import Indexing, Shader
from simgpu.chain_cache import ChainTrace
from simgpu.engine import JobBuffer, operations
from simgpu.mmu import AddressSpace, PageFault
from simgpu.shader_cores import ShaderCores

_OPERATIONS_PER_CORE_US = 10_000
_IMMEDIATE_SIZES = {
    ValueKind.IMMEDIATE_8: 1,
    ValueKind.IMMEDIATE_16: 2,
    ValueKind.IMMEDIATE_32: 4,
    ValueKind.IMMEDIATE_64: 8,
}


class Dispatch(NamedTuple):
    """What a slot's registers say about the chain that it runs."""

    space: AddressSpace
    gpu_id: int
    core_count: int
    accepted_types: int
    write_back: bool
    now: int
    cores: ShaderCores
    trace: ChainTrace


def run_job(dispatch: Dispatch, address: int) -> tuple[int, float]:
    """Returns the next job's address, and how many microseconds this one takes."""
    if address % jobs.ALIGNMENT:
        raise Fault(ExceptionCode.BAD_CONFIGURATION, address)
    header = jobs.unpack_header(_fetch(dispatch, address, jobs.HEADER.size))
    if dispatch.write_back:
        # Before any effect, since it may stall.
        dispatch.trace.outcomes += dispatch.space.translate(address, jobs.OUTCOME.size, AccessType.WRITE)
    try:
        duration = _run_body(dispatch, address, header)
    except PageFault:
        raise
    except Fault as fault:
        _write_outcome(dispatch, address, fault.code, fault.address)
        raise
    _write_outcome(dispatch, address, ExceptionCode.DONE, 0)
    dispatch.trace.microseconds += duration
    return header.next_job, duration


def _fetch(dispatch: Dispatch, virtual: int, size: int, access: AccessType = AccessType.READ) -> bytes:
    space = dispatch.space
    extents = space.translate(virtual, size, access)
    pieces = [(address, bytes(space.memory.gpu_view(address, length))) for address, length in extents]
    dispatch.trace.fetched += pieces
    return b"".join(data for _, data in pieces)


def _write_outcome(dispatch: Dispatch, descriptor: int, code: int, fault_address: int) -> None:
    if dispatch.write_back:
        dispatch.space.write(descriptor, jobs.OUTCOME.pack(code, 0, fault_address))


def _run_body(dispatch: Dispatch, address: int, header: jobs.Header) -> float:
    if header.status:
        raise Fault(ExceptionCode.INVALID_DATA, address)
    if not dispatch.accepted_types >> header.job_type & 1 or header.job_type > JobType.COMPUTE:
        raise Fault(ExceptionCode.BAD_CONFIGURATION, address)
    if header.job_type == JobType.COMPUTE:
        return _compute(dispatch, jobs.unpack_compute(_fetch(dispatch, address, jobs.COMPUTE_SIZE)))
    dispatch.trace.repeatable = False
    if header.job_type == JobType.WRITE_VALUE:
        payload = dispatch.space.read(address + jobs.HEADER.size, jobs.WRITE_VALUE.size)
        _write_value(dispatch, *jobs.WRITE_VALUE.unpack(payload))
    return 1.0


def _write_value(dispatch: Dispatch, target: int, kind: ValueKind, immediate: int) -> None:
    if not ValueKind.CYCLE_COUNT <= kind <= ValueKind.IMMEDIATE_64:
        raise Fault(ExceptionCode.INVALID_DATA, target)
    value = immediate if kind in _IMMEDIATE_SIZES else 0 if kind == ValueKind.ZERO else dispatch.now
    dispatch.space.write(target, value.to_bytes(8, "little")[: _IMMEDIATE_SIZES.get(kind, 8)])


def _compute(dispatch: Dispatch, job: jobs.Compute) -> float:
    space, trace = dispatch.space, dispatch.trace
    shader = _fetch_shader(dispatch, job.shader_state)
    if shader.gpu_id != dispatch.gpu_id:
        raise Fault(ExceptionCode.BAD_ENCODING, job.shader_state)
    if not shader.cores == job.groups == dispatch.core_count:
        raise Fault(ExceptionCode.AFFINITY_FAULT, job.shader_state)

    written = {shader.output.buffer}
    if isinstance(shader.main_op, Indexing):
        written |= {flag.buffer for flag in shader.operands[2:3]}
    buffers: list[JobBuffer] = []
    scattered: list[tuple[int, bytearray]] = []
    for index, (virtual, size) in enumerate(_fetch_buffer_table(dispatch, job.buffer_table)):
        extents = space.translate(virtual, size, AccessType.WRITE if index in written else AccessType.READ)
        (trace.written if index in written else trace.read).update(extents)
        if len(extents) == 1:
            buffers.append(space.memory.kernel_buffer(*extents[0], writing=index in written))
        else:
            copy = bytearray(space.read(virtual, size))
            buffers.append(JobBuffer(memoryview(copy)))
            trace.repeatable &= not size
            if index in written:
                scattered.append((virtual, copy))

    kernel = dispatch.cores.engine.prepare(shader, buffers)
    dispatch.cores.run(kernel)
    if trace.repeatable:
        trace.kernels.append(kernel)
    for virtual, copy in scattered:
        space.write(virtual, copy)
    return 1 + operations(shader) / (_OPERATIONS_PER_CORE_US * dispatch.core_count)


def _fetch_shader(dispatch: Dispatch, state: int) -> Shader:
    code, size = jobs.SHADER_STATE.unpack(_fetch(dispatch, state, jobs.SHADER_STATE.size))
    if size > shaders.MAX_SIZE:
        raise Fault(ExceptionCode.BAD_ENCODING, code)
    try:
        return shaders.decode(_fetch(dispatch, code, size, AccessType.EXECUTE))
    except ValueError:
        raise Fault(ExceptionCode.BAD_ENCODING, code) from None


def _fetch_buffer_table(dispatch: Dispatch, table: int) -> list[tuple[int, int]]:
    entries: list[tuple[int, int]] = []
    for index in range(jobs.MAX_BUFFERS + 1):
        entry = _fetch(dispatch, table + index * jobs.BUFFER.size, jobs.BUFFER.size)
        virtual, size = jobs.BUFFER.unpack(entry)
        if not virtual:
            return entries
        entries.append((virtual, size))
    raise Fault(ExceptionCode.INVALID_DATA, table)
