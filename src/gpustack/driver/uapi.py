"""The driver's requests, as uapi.h defines them."""

from ctypes import Structure, c_uint32, c_uint64, sizeof
from enum import IntFlag


class MemoryFlag(IntFlag):
    DATA = 0
    CODE = 1
    COMMANDS = 2


class Properties(Structure):
    _fields_ = (("shader_present", c_uint64), ("gpu_id", c_uint32), ("mmu_features", c_uint32))


class AllocateRequest(Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint64), ("gpu_address", c_uint64), ("dma_address", c_uint64))


class ReleaseRequest(Structure):
    _fields_ = (("gpu_address", c_uint64),)


class SubmitRequest(Structure):
    _fields_ = (
        ("first_job", c_uint64),
        ("fault_address", c_uint64),
        ("fault_status", c_uint32),
        ("status", c_uint32),
    )


_WRITE, _READ = 1, 2


def _request(direction: int, number: int, argument: type[Structure]) -> int:
    return direction << 30 | sizeof(argument) << 16 | ord("M") << 8 | number


GET_PROPS = _request(_READ, 0, Properties)
MEM_ALLOC = _request(_READ | _WRITE, 1, AllocateRequest)
MEM_FREE = _request(_WRITE, 2, ReleaseRequest)
SUBMIT = _request(_READ | _WRITE, 3, SubmitRequest)
