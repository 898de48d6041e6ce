"""An engine that plans jobs as the cpu engine does, and has another process run them.

That process, `run_jobs.c`, may be for any little-endian processor with 64-bit pointers.
"""

import ctypes
from functools import cache

import numpy as np

from simgpu.engine import Engine, check_views
from simgpu.engine.cpu.address_spans import UnsupportedInC
from simgpu.engine.cpu.batches import JobBatch
from simgpu.engine.cpu.epilogue import _UNBOUNDED
from simgpu.engine.cpu.plan import plan
from simgpu.engine.reference import bind

BASE = 1 << 36
_LINE = 64


class RemoteEngine(Engine):
    def __init__(self, process):
        self._process = process

    def prepare(self, shader, buffers):
        memory = [buffer.data for buffer in buffers]
        check_views(shader, memory)
        try:
            return RemoteJob(self._process, plan(shader, memory))
        except UnsupportedInC:
            return bind(shader, memory)


class RemoteJob(JobBatch):
    def __init__(self, process, job_plan):
        self.plans = [job_plan]
        self._process = process

    def __call__(self):
        job, structures, program, buffers = self.plans[0]
        structures = list(_with_pointees([job, *structures, program and program.code, _UNBOUNDED]))
        parts = [np.frombuffer(each, np.uint8) for each in (*structures, *buffers)]
        image, starts = _image(parts, structures)
        self._process.stdin.write(len(image).to_bytes(8, "little") + image.tobytes())
        self._process.stdin.flush()
        reply = np.frombuffer(self._process.stdout.read(len(image)), np.uint8)
        assert len(reply) == len(image), f"the runner has ended with status {self._process.wait()}"
        for part, start in list(zip(parts, starts, strict=True))[len(structures) :]:
            if part.flags.writeable:
                part[:] = image[start : start + len(part)] = reply[start : start + len(part)]
        assert np.array_equal(reply, image), "the job has written outside its writable buffers"


def _with_pointees(objects):
    """Yields the ctypes structures and arrays among `objects`, and those that they keep alive."""
    for each in objects:
        if isinstance(each, ctypes.Structure | ctypes.Array):
            yield each
            each = each._objects
        if isinstance(each, dict | tuple):
            yield from _with_pointees(each.values() if isinstance(each, dict) else each)


def _image(parts, structures):
    """Returns the parts laid out from BASE, and where each starts. The first parts are the structures."""
    starts, end = [], 0
    spans = [(part.ctypes.data, len(part)) for part in parts]
    for address, size in spans:
        starts.append(end and end + address % _LINE)  # The job comes first, and the rest stay as aligned.
        end = ((starts[-1] + size) // _LINE + 2) * _LINE
    image = np.full(end, 0xA5, np.uint8)
    for part, start in zip(parts, starts, strict=True):
        image[start : start + len(part)] = part

    def moved(pointer):
        places = [
            (pointer == address + size, BASE + start + pointer - address)
            for (address, size), start in zip(spans, starts, strict=True)
            if address <= pointer <= address + size
        ]
        assert places, "the job points at memory that its plan does not hold"
        return min(places)[1]  # One part's end may be another's start.

    words = image.view(np.uint64)
    for structure, start in zip(structures, starts, strict=False):
        for offset in _pointer_offsets(type(structure)):
            if pointer := int(words[(start + offset) // 8]):
                words[(start + offset) // 8] = moved(pointer)
    return image, starts


@cache
def _pointer_offsets(ctype):
    if issubclass(ctype, ctypes.Structure):
        members = [(getattr(ctype, name).offset, member) for name, member in ctype._fields_]
    elif issubclass(ctype, ctypes.Array):
        members = [(n * ctypes.sizeof(ctype._type_), ctype._type_) for n in range(ctype._length_)]
    else:
        return [0] if issubclass(ctype, ctypes.c_void_p | ctypes._Pointer) else []
    return [start + offset for start, member in members for offset in _pointer_offsets(member)]
