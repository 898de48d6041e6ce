"""Encodes and decodes job descriptors, the structures in memory that tell the GPU what to run.

The stack's runtime writes them; the simulator and the debugging tools read them. Each descriptor points to
the next one of its job chain. The header and the offsets of the pointers are Mali's. The buffer table, which
lists the memory that a job's shader uses, is grt's own.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

ALIGNMENT = 64
HEADER = struct.Struct("<IIQBBHHHQ")
OUTCOME = struct.Struct("<IIQ")  # what the GPU writes over a header's start: status, task, fault address
WRITE_VALUE = struct.Struct("<QI4xQ")  # after the header: target, kind, immediate
POINTER = struct.Struct("<Q")
BUFFER = struct.Struct("<QQ")  # an entry of the buffer table: address, size. A null address ends the table.
SHADER_STATE = struct.Struct("<QI52x")  # the code's address and size
COMPUTE_SIZE = 0xC0
MAX_BUFFERS = 256

# Offsets in a compute job's descriptor.
_INVOCATION = 0x20
_FLAGS = 0x40
_BUFFER_TABLE = 0x58
_SHADER_STATE = 0x78

# Flags in the header.
_WIDE_POINTERS = 1
_BARRIER = 1


class JobType(IntEnum):
    """The kind of job that a descriptor describes."""

    NULL = 1
    WRITE_VALUE = 2
    CACHE_FLUSH = 3
    COMPUTE = 4


class ValueKind(IntEnum):
    """What a `WRITE_VALUE` job writes to its target."""

    CYCLE_COUNT = 1
    TIMESTAMP = 2
    ZERO = 3
    IMMEDIATE_8 = 4
    IMMEDIATE_16 = 5
    IMMEDIATE_32 = 6
    IMMEDIATE_64 = 7


class Header(NamedTuple):
    """The fields of a descriptor's header that grt reads. `next_job` is 0 at the end of a job chain."""

    status: int
    job_type: int
    next_job: int


class Compute(NamedTuple):
    """A compute job's number of work groups, and the addresses of its buffer table and shader state."""

    groups: int
    buffer_table: int
    shader_state: int


def pack_header(job_type: JobType, index: int = 1, next_job: int = 0) -> bytes:
    """Returns the header of job number `index` of a chain. The job waits for all those before it."""
    return HEADER.pack(0, 0, 0, (job_type << 1) | _WIDE_POINTERS, _BARRIER, index, 0, 0, next_job)


def unpack_header(data: bytes) -> Header:
    status, _, _, type_byte, *_, next_job = HEADER.unpack(data)
    return Header(status, type_byte >> 1, next_job)


def pack_compute(index: int, next_job: int, job: Compute) -> bytes:
    """Returns the descriptor of a compute job with `job.groups` x 1 x 1 work groups of one thread each."""
    data = bytearray(pack_header(JobType.COMPUTE, index, next_job).ljust(COMPUTE_SIZE, b"\0"))
    width = (job.groups - 1).bit_length()
    struct.pack_into("<II", data, _INVOCATION, job.groups - 1, (width << 16) | (width << 22))
    struct.pack_into("<I", data, _FLAGS, 2)
    POINTER.pack_into(data, _BUFFER_TABLE, job.buffer_table)
    POINTER.pack_into(data, _SHADER_STATE, job.shader_state)
    return bytes(data)


def unpack_compute(data: bytes) -> Compute:
    sizes, shifts = struct.unpack_from("<II", data, _INVOCATION)
    # `sizes` packs several counts, each less 1, and `shifts` says at which bit each one starts.
    first = (shifts >> 10) & 0x3F
    end = (shifts >> 16) & 0x3F
    groups = ((sizes & ((1 << end) - 1)) >> first) + 1
    (buffer_table,) = POINTER.unpack_from(data, _BUFFER_TABLE)
    (shader_state,) = POINTER.unpack_from(data, _SHADER_STATE)
    return Compute(groups, buffer_table, shader_state)


def pack_buffer_table(buffers: Sequence[tuple[int, int]]) -> bytes:
    """Returns the table for these (address, size) pairs, with the null entry that ends it."""
    return b"".join(BUFFER.pack(*entry) for entry in (*buffers, (0, 0)))
