"""Decodes what a recording puts into the GPU's memory: its jobs, its shaders and its page tables.

`grt inspect --jobs --page-tables` lists them, and `grt diff` uses them to say what lies at an address.
Nothing is run: the recording's actions are applied to a `MemoryImage`, and each job chain is read from that
when it is submitted.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gpuspec import jobs, shader_code, work_limit
from gpuspec.faults import Fault
from gpuspec.jobs import JobType
from gpuspec.pagetables import ENTRY, LEVEL_SHIFTS, PAGE_SIZE
from gpuspec.shaders import Instruction, Shader, UpdateTable, View
from grt.debug.memory_image import ImageTooLarge, MemoryImage, Space, SubmittedChain
from grt.debug.varying_sizes import CellRanges, spelled_out
from replayer.recording import STATUS_SIZE, RecordingBody

MAX_FETCHED = 256 << 20  # the bytes that may be read to decode all of a recording's jobs

_MAX_WORK_ON_SIZES = 40_000_000  # see `gpuspec.work_limit`
_FETCH_COST = 128  # the least that a fetch counts for, so that many small ones are bounded too
_SHADER_LABELS = {"head": "main op", "program": "epilogue"}  # the JSON keys are those of release 0.1
_TYPE_NAMES = {int(job_type): job_type.name for job_type in JobType}


@dataclass
class DecodedJob:
    """One GPU job of a recording, as far as it could be decoded. Its fields are the keys in JSON output."""

    segment: str
    action: int  # the number of the action that submits its chain
    slot: int
    space: int
    address: int | None
    type: str = "unknown"
    next_job: int = 0
    groups: int | None = None
    shader: dict[str, Any] | None = None
    buffers: list[dict[str, Any]] = field(default_factory=list)
    problem: str | None = None  # why it could not be decoded any further


class MemoryContents:
    """The jobs and page tables of one recording.

    Whatever the recording holds, the only exception raised is `ImageTooLarge`.
    """

    def __init__(self, recording: RecordingBody) -> None:
        self.jobs: list[DecodedJob] = []
        # For mapped physical (address, size) that was decoded: what it is part of, and its offset in that.
        self._parts: dict[tuple[int, int], tuple[str, int]] = {}
        self._tensors = _tensors(recording)
        self._tensor_starts = {start: name for name, start, size in self._tensors if size}
        self._fetched = 0
        self._image = MemoryImage()
        self._updates: list[UpdateTable] = []
        try:
            with work_limit.limited_to(_MAX_WORK_ON_SIZES):
                self._read(recording)
                table = recording.size_table
                self.cell_ranges = CellRanges(table.layout, self._updates) if table else None
        except work_limit.TooMuchWork as error:
            raise ImageTooLarge(str(error)) from None

    def _read(self, recording: RecordingBody) -> None:
        for name, segment in recording.segments():
            if segment is recording.teardown:
                break
            for number, action in enumerate(segment.actions):
                if submission := self._image.apply(action):
                    self._follow_chain(name, number, submission)

    def page_tables(self) -> list[dict[str, Any]]:
        """Returns each address space's format and mapped ranges, as they stand before the teardown."""
        return [
            {
                "space": number,
                "format": space.form.value,
                "root": space.root,
                "tables": len(space.tables()),
                "ranges": [mapped._asdict() for mapped in space.ranges()],
            }
            for number, space in sorted(self._image.spaces.items())
        ]

    def what_lies_at(self, address: int) -> str:
        """Returns words for what lies at a physical address, such as "byte 0x10 of input 0"."""
        for (start, size), (name, offset) in self._parts.items():
            if 0 <= address - start < size:
                return f"byte {offset + address - start:#x} of {name}"
        for name, start, size in self._tensors:
            if 0 <= address - start < size:
                return f"byte {address - start:#x} of {name}"
        for number, space in self._image.spaces.items():
            for table in space.tables():
                offset = address - table.physical
                if 0 <= offset < PAGE_SIZE:
                    virtual = table.virtual + ((offset // ENTRY.size) << LEVEL_SHIFTS[table.level])
                    return f"the level-{table.level} page-table entry for {virtual:#x} in AS{number}"
            for mapped in space.ranges():
                offset = address - mapped.physical
                if 0 <= offset < mapped.size:
                    where = f"{mapped.virtual + offset:#x} in AS{number}"
                    return f"{mapped.permissions} memory at {where} that no job names"
        return "memory that is not mapped"

    def _follow_chain(self, segment: str, action: int, submission: SubmittedChain) -> None:
        address = submission.first_job
        seen = set()
        space = self._image.spaces.get(submission.space)
        while True:
            job = DecodedJob(segment, action, submission.slot, submission.space, address)
            self.jobs.append(job)
            if address is None:
                job.problem = "where it lies depends on a register's value"
            elif space is None:
                job.problem = "its address space has no page tables"
            elif address in seen:
                job.problem = "the chain loops back to it"
            else:
                seen.add(address)
                try:
                    self._decode(job, space, address)
                except Fault as fault:
                    job.problem = f"{fault} at {fault.address:#x}"
                except ValueError as error:
                    job.problem = _printable(str(error))
            if not job.next_job:
                return
            address = job.next_job

    def _decode(self, job: DecodedJob, space: Space, address: int) -> None:
        whose = f"of job {len(self.jobs) - 1} in {job.segment}"
        header = jobs.unpack_header(self._fetch(space, address, jobs.HEADER.size, f"the descriptor {whose}"))
        job.type = _TYPE_NAMES.get(header.job_type, f"type {header.job_type}")
        job.next_job = header.next_job
        if header.job_type != JobType.COMPUTE:
            return
        compute = jobs.unpack_compute(
            self._fetch(space, address, jobs.COMPUTE_SIZE, f"the descriptor {whose}")
        )
        job.groups = compute.groups
        for index in range(jobs.MAX_BUFFERS):
            at = compute.buffer_table + index * jobs.BUFFER.size
            name = f"buffer entry {index} {whose}"
            virtual, size = jobs.BUFFER.unpack(self._fetch(space, at, jobs.BUFFER.size, name))
            if not virtual:
                break
            physical = None
            with contextlib.suppress(Fault):
                physical = space.physical(virtual)
            tensor = None if physical is None else self._tensor_starts.get(physical)
            job.buffers.append({"address": virtual, "size": size, "physical": physical, "tensor": tensor})
        state = self._fetch(space, compute.shader_state, jobs.SHADER_STATE.size, f"the shader state {whose}")
        code, size = jobs.SHADER_STATE.unpack(state)
        if size > shader_code.MAX_SIZE:
            raise ValueError(f"its shader has {size} bytes")
        shader = shader_code.decode(self._fetch(space, code, size, f"the shader {whose}"))
        job.shader = {"address": code, "size": size, **_shader_facts(spelled_out(shader))}
        if isinstance(shader.main_op, UpdateTable):
            self._updates.append(shader.main_op)

    def _fetch(self, space: Space, virtual: int, size: int, name: str) -> bytes:
        """Reads from virtual memory, and remembers that those bytes belong to `name`."""
        self._fetched += max(size, _FETCH_COST)
        if self._fetched > MAX_FETCHED:
            raise ImageTooLarge(f"its jobs fetch more than {MAX_FETCHED >> 20} MiB of commands")
        offset = 0
        for extent in space.extents(virtual, size):
            self._parts.setdefault(extent, (name, offset))
            offset += extent[1]
        return space.read(virtual, size)


def job_lines(decoded: list[DecodedJob]) -> Iterator[str]:
    """Yields the text of `grt inspect --jobs`."""
    for number, job in enumerate(decoded):
        place = "" if job.address is None else f" at {job.address:#x}"
        groups = f", {job.groups} groups" if job.groups else ""
        following = f", next {job.next_job:#x}" if job.next_job else ""
        yield (
            f"job {number}, {job.segment}, action {job.action}: "
            f"{job.type}{place} on slot {job.slot} in AS{job.space}{groups}{following}"
        )
        for index, buffer in enumerate(job.buffers):
            label = "not mapped" if buffer["physical"] is None else buffer["tensor"]
            suffix = f" ({label})" if label else ""
            yield f"  b{index:<8} {buffer['size']} bytes at {buffer['address']:#x}{suffix}"
        if shader := job.shader:
            yield f"  {'shader':9} {shader['size']} bytes at {shader['address']:#x}"
            if shader["when"]:
                yield f"  {'only if':9} c{shader['when']}"
            for part in ("head", "operands", "inputs", "program", "output"):
                if text := shader[part]:
                    label = _SHADER_LABELS.get(part, part)
                    yield f"  {label:9} {text if isinstance(text, str) else '; '.join(text)}"
        if job.problem:
            yield f"  cannot be decoded: {job.problem}"


def table_lines(spaces: list[dict[str, Any]]) -> Iterator[str]:
    """Yields the text of `grt inspect --page-tables`, from the result of `MemoryContents.page_tables`."""
    for space in spaces:
        yield f"AS{space['space']}: {space['tables']} {space['format']} tables, root at {space['root']:#x}"
        for mapped in space["ranges"]:
            virtual = f"{mapped['virtual']:#014x}-{mapped['virtual'] + mapped['size']:#014x}"
            kib = mapped["size"] >> 10
            yield f"  {virtual} {mapped['permissions']} {kib:8} KiB at {mapped['physical']:#x}"


def _tensors(recording: RecordingBody) -> list[tuple[str, int, int]]:
    """Returns the name, physical address and size of each tensor that the recording binds."""
    kinds = {"weight": recording.weights, "input": recording.inputs, "output": recording.outputs}
    tensors = [
        (f"{kind} {number}", binding.address, binding.size)
        for kind, bindings in kinds.items()
        for number, binding in enumerate(bindings)
    ]
    if recording.status_address is not None:
        tensors.append(("the status flag", recording.status_address, STATUS_SIZE))
    if table := recording.size_table:
        tensors.append(("the size table", table.address, table.size))
    return tensors


def _shader_facts(shader: Shader) -> dict[str, Any]:
    return {
        "head": shader.main_op and repr(shader.main_op),
        "operands": list(map(_view, shader.operands)),
        "inputs": list(map(_view, shader.inputs)),
        "program": [f"v{number} = {_instruction(step)}" for number, step in enumerate(shader.program)],
        "output": _view(shader.output),
        "table": shader.table,
        "when": shader.when or None,
    }


def _view(view: View) -> str:
    offset = view.offset if isinstance(view.offset, int) else f"({view.offset})"
    return _printable(f"{view.dtype}{list(view.shape)} at b{view.buffer}+{offset} by {list(view.strides)}")


def _instruction(instruction: Instruction) -> str:
    arguments = [f"v{number}" for number in instruction.args]
    if instruction.immediate or instruction.op in ("load", "constant", "index"):
        arguments.append(str(instruction.immediate))
    return _printable(f"{instruction.op}.{instruction.dtype}({', '.join(arguments)})")


def _printable(text: str) -> str:
    """Escapes control characters, since a shader's strings are the recorder's and will reach a terminal."""
    return text.encode("unicode_escape").decode()
