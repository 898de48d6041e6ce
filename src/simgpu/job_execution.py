"""Decodes and runs one GPU job, for a job slot.

A compute job's descriptor points to a shader and to a table of buffers. The descriptor, the table, the shader
and the buffers are all reached through the MMU, and the engine then does the arithmetic. A malformed job
raises `Fault`. An unmapped or forbidden page raises `PageFault`, which only stalls the job.
"""

from typing import NamedTuple

from gpuspec import jobs, shader_code
from gpuspec.faults import AccessType, ExceptionCode, Fault
from gpuspec.jobs import JobType, ValueKind
from gpuspec.shaders import Indexing, Shader
from simgpu.chain_cache import ChainTrace
from simgpu.engine import JobBuffer, operations
from simgpu.engine.varying_job import prepare_job
from simgpu.mmu import AddressSpace, PageFault
from simgpu.shader_cores import ShaderCores

_OPERATIONS_PER_CORE_US = 10_000
_MAX_OPERATIONS = 1 << 62
_IMMEDIATE_SIZES = {
    ValueKind.IMMEDIATE_8: 1,
    ValueKind.IMMEDIATE_16: 2,
    ValueKind.IMMEDIATE_32: 4,
    ValueKind.IMMEDIATE_64: 8,
}


class Dispatch(NamedTuple):
    """The settings and the parts of the GPU with which a job slot runs a job of its chain."""

    space: AddressSpace
    gpu_id: int
    core_count: int
    accepted_types: int  # a bit for each job type that the slot can run
    write_back: bool  # whether each job's status is written to its descriptor
    now: int  # in virtual microseconds
    cores: ShaderCores
    trace: ChainTrace


def run_job(dispatch: Dispatch, address: int) -> tuple[int, float]:
    """Runs the job at `address`. Returns the next job's address, or 0, and this one's microseconds."""
    if address % jobs.ALIGNMENT:
        raise Fault(ExceptionCode.BAD_CONFIGURATION, address)
    header = jobs.unpack_header(_fetch(dispatch, address, jobs.HEADER.size))
    if dispatch.write_back:
        # This translation may stall the job, which is then run again, so it comes before any effect.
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
    """Reads a descriptor, a table or code, and logs the bytes for the chain cache."""
    space = dispatch.space
    extents = space.translate(virtual, size, access)
    pieces = [(address, bytes(space.memory.gpu_view(address, length))) for address, length in extents]
    dispatch.trace.fetched += pieces
    return b"".join(data for _, data in pieces)


def _write_outcome(dispatch: Dispatch, descriptor: int, code: int, fault_address: int) -> None:
    if dispatch.write_back:
        dispatch.space.write(descriptor, jobs.OUTCOME.pack(code, 0, fault_address))


def _run_body(dispatch: Dispatch, address: int, header: jobs.Header) -> float:
    """Does what the job's type asks for, and returns how many microseconds that takes."""
    if header.status:
        raise Fault(ExceptionCode.INVALID_DATA, address)
    accepted = (dispatch.accepted_types >> header.job_type) & 1
    if not accepted or header.job_type > JobType.COMPUTE:
        raise Fault(ExceptionCode.BAD_CONFIGURATION, address)
    if header.job_type == JobType.COMPUTE:
        return _run_compute_job(dispatch, jobs.unpack_compute(_fetch(dispatch, address, jobs.COMPUTE_SIZE)))
    dispatch.trace.repeatable = False
    if header.job_type == JobType.WRITE_VALUE:
        payload = dispatch.space.read(address + jobs.HEADER.size, jobs.WRITE_VALUE.size)
        _write_value(dispatch, *jobs.WRITE_VALUE.unpack(payload))
    return 1.0


def _write_value(dispatch: Dispatch, target: int, kind: ValueKind, immediate: int) -> None:
    if not ValueKind.CYCLE_COUNT <= kind <= ValueKind.IMMEDIATE_64:
        raise Fault(ExceptionCode.INVALID_DATA, target)
    if kind in _IMMEDIATE_SIZES:
        value = immediate
    elif kind == ValueKind.ZERO:
        value = 0
    else:
        value = dispatch.now
    dispatch.space.write(target, value.to_bytes(8, "little")[: _IMMEDIATE_SIZES.get(kind, 8)])


def _run_compute_job(dispatch: Dispatch, job: jobs.Compute) -> float:
    """Runs the job's shader on its buffers, and returns how many microseconds that takes."""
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
        accessed = trace.written if index in written else trace.read
        accessed.update(extents)
        if len(extents) == 1:
            buffers.append(space.memory.kernel_buffer(*extents[0], writing=index in written))
        else:  # an engine needs contiguous memory, so it works on a copy
            copy = bytearray(space.read(virtual, size))
            buffers.append(JobBuffer(memoryview(copy)))
            if size:
                trace.repeatable = False
            if index in written:
                scattered.append((virtual, copy))

    kernel = prepare_job(dispatch.cores.engine, shader, buffers)
    dispatch.cores.run(kernel)
    if trace.repeatable:
        trace.kernels.append(kernel)
    for virtual, copy in scattered:
        space.write(virtual, copy)
    try:
        work = min(max(operations(shader), 0), _MAX_OPERATIONS)
    except (LookupError, ArithmeticError):  # An engine has not seen a job that the size table skipped.
        raise Fault(ExceptionCode.BAD_OPERAND) from None
    return 1 + work / (_OPERATIONS_PER_CORE_US * dispatch.core_count)


def _fetch_shader(dispatch: Dispatch, state: int) -> Shader:
    code, size = jobs.SHADER_STATE.unpack(_fetch(dispatch, state, jobs.SHADER_STATE.size))
    if size > shader_code.MAX_SIZE:
        raise Fault(ExceptionCode.BAD_ENCODING, code)
    encoded, known = _fetch(dispatch, code, size, AccessType.EXECUTE), dispatch.trace.shaders
    if encoded not in known:
        try:
            known[encoded] = shader_code.decode(encoded)
        except ValueError:
            raise Fault(ExceptionCode.BAD_ENCODING, code) from None
    return known[encoded]


def _fetch_buffer_table(dispatch: Dispatch, table: int) -> list[tuple[int, int]]:
    """Returns each buffer's virtual address and size. An address of 0 ends the table."""
    entries: list[tuple[int, int]] = []
    for index in range(jobs.MAX_BUFFERS + 1):
        entry = _fetch(dispatch, table + index * jobs.BUFFER.size, jobs.BUFFER.size)
        virtual, size = jobs.BUFFER.unpack(entry)
        if not virtual:
            return entries
        entries.append((virtual, size))
    raise Fault(ExceptionCode.INVALID_DATA, table)
