"""Opens a signed recording, and checks that it is safe to replay on this device.

This is the only way from bytes to a recording, and nothing is parsed before its signature has been checked.
`open_recording` establishes who made it. `verify` then puts every action through `replayer.safety_rules`, so
that even a trusted recorder cannot make the GPU leave secure memory.
"""

import itertools
from collections.abc import Sequence

import msgspec

from gpuspec.hardware import Memory
from gpuspec.pagetables import PAGE_SIZE
from gpuspec.shaders import ITEM_SIZES, MAX_RANK, Shape
from gpuspec.size_table import CELL_SIZE, NO_LIMIT
from gpuspec.skus import Sku
from grt_trust.attestation.appraisal import Occasion
from grt_trust.attestation.policy import Policy
from grt_trust.boot.certificates import Role
from grt_trust.errors import Malformed, Refused
from grt_trust.signed_file import SignedFileKind, open_signed
from replayer.actions import Branch, Poll, Step
from replayer.page_table_rules import PageTableRules
from replayer.recording import STATUS_SIZE, RecordingBody, TensorBinding
from replayer.safety_rules import MAX_POLL_DEPTH, MAX_SLOTS, SafetyRules

RECORDING = SignedFileKind(
    b"GRT-REC\n", version=2, noun="recording", max_size=48 << 20, signer=Role.RECORDER_SIGNING
)


_MIB = 1 << 20
_decoder = msgspec.msgpack.Decoder(RecordingBody)
_map_decoder = msgspec.msgpack.Decoder(dict[str, msgspec.Raw])


def open_recording(data: bytes, policy: Policy, occasion: Occasion = Occasion.REPLAY) -> RecordingBody:
    """Returns the body of a recording file, if a recorder that `policy` trusts has signed it."""
    opened = open_signed(RECORDING, data, policy, occasion)
    recording = parse_verified(opened.body)
    if opened.version < recording.version:
        raise Malformed("the recording is of version 1, but has keys of version 2; record it again")
    if recording.stack_measurement != opened.signer.measurement:
        raise Refused(
            "the recording names another stack than its recorder attests; do not trust that recorder"
        )
    return recording


def parse_verified(body: bytes) -> RecordingBody:
    """Decodes a body whose signature the caller has checked. Raises `Malformed` if it is unreadable."""
    try:
        recording = _decoder.decode(body)
        if len(_map_decoder.decode(body)) != _count_keys(body):
            raise ValueError("it has a key twice")
        for binding in (*recording.weights, *recording.inputs, *recording.outputs):
            if binding.dtype not in ITEM_SIZES:
                raise ValueError(f"a tensor has the unknown type {binding.dtype}")
        if any(part.start > part.stop for part in recording.entry_layers):
            raise ValueError("its entry points are out of order")
        polls = (each for _, part in recording.segments() for each in part.actions if isinstance(each, Poll))
        if any(_depth(poll.body) > MAX_POLL_DEPTH for poll in polls):
            raise ValueError("a polling loop nests too deeply")
        if (table := recording.size_table) and not (
            table.layout.is_consistent()
            and _shapes_fit(table.layout.inputs, recording.inputs)
            and _shapes_fit(table.layout.outputs, recording.outputs)
        ):
            raise ValueError("its size table does not fit its tensors")
        return recording
    except (ValueError, RecursionError) as error:
        raise Malformed(f"the recording is signed but unreadable ({error}); record it again") from None


def _count_keys(body: bytes) -> int:
    """Returns the length in the head of a MessagePack map, which has one of three widths."""
    width = {0xDE: 2, 0xDF: 4}.get(body[0])
    return int.from_bytes(body[1 : 1 + width]) if width else body[0] & 0xF


def _depth(steps: Sequence[Step]) -> int:
    """Returns how deeply branches nest in these steps."""
    arms = (arm for step in steps if isinstance(step, Branch) for arm in (step.taken, step.otherwise))
    return max((1 + _depth(arm) for arm in arms), default=0)


def _shapes_fit(shapes: Sequence[Shape], bindings: Sequence[TensorBinding]) -> bool:
    """Returns whether a table's fixed shapes are the bindings' own. `Sizes` checks the others in each run."""
    return len(shapes) == len(bindings) and all(
        len(shape) <= MAX_RANK
        and max(shape, default=0) <= NO_LIMIT
        and (min(shape, default=0) < 0 or shape == binding.shape)
        for shape, binding in zip(shapes, bindings, strict=True)
    )


def verify(recording: RecordingBody, device: str, sku: Sku, memory: Memory) -> None:
    """Refuses, before any of it runs, a recording that is not for this GPU or could leave secure memory."""
    if recording.sku != sku.name:
        raise Refused(f"the recording is for a {recording.sku} GPU, not a {sku.name}; record it here")
    if recording.device != device:
        raise Refused(f"the recording is for device {recording.device}, not this one; record it here")
    if recording.memory_needed > memory.size:
        needed_mib = (recording.memory_needed + _MIB - 1) // _MIB
        raise Malformed(
            f"the recording needs {needed_mib} MiB of secure memory, and this "
            f"device has {memory.size // _MIB}; use a smaller model or context, or if the machine can hold "
            "all that a run touches, set GRT_SECURE_MEMORY to that"
        )
    rules = SafetyRules(sku, range(memory.base, memory.base + memory.size))
    where: tuple[str, int] | None = None
    try:
        spans = _check_bindings(recording, rules.tables)
        for name, segment in recording.segments():
            rules.tables.frozen = segment is not recording.setup
            rules.repeatable = rules.tables.frozen and segment is not recording.teardown
            for number, action in enumerate(segment.actions):
                where = name, number
                rules.check(action)
        if rules.count_slots() > MAX_SLOTS:
            raise Refused(f"it fills more than {MAX_SLOTS} slots")
        where = None
        ordered = sorted([*spans, *((page, page + PAGE_SIZE) for page in rules.tables)])
        for (_, end), (start, _) in itertools.pairwise(ordered):
            if start < end:
                raise Refused(f"the tensor at {start:#x} overlaps another, or a page table")
    except Refused as error:
        place = f"{where[0]}, action {where[1]}" if where else "its tensors"
        raise Refused(f"the recording is unsafe in {place}: {error}; do not trust its recorder") from None


def _check_bindings(recording: RecordingBody, tables: PageTableRules) -> list[tuple[int, int]]:
    """Checks the tensors that the host fills or reads, and returns the (start, end) address of each."""
    inputs = set(recording.inputs)  # An output may be one of these, updated in place.
    bindings = [
        *recording.weights,
        *recording.inputs,
        *(out for out in recording.outputs if out not in inputs),
    ]
    if recording.status_address is not None:
        bindings.append(TensorBinding(recording.status_address, "uint8", (STATUS_SIZE,)))
    if table := recording.size_table:
        if table.address % CELL_SIZE:
            raise Refused("the size table is not aligned")
        bindings.append(TensorBinding(table.address, "uint8", (table.size,)))
    for binding in bindings:
        bad_shape = len(binding.shape) > MAX_RANK or any(length < 0 for length in binding.shape)
        if binding.dtype not in ITEM_SIZES or bad_shape:
            raise Refused("a tensor has an unknown type or an impossible shape")
        tables.require_secure("a tensor", binding.address, binding.size)
    return [(binding.address, binding.address + binding.size) for binding in bindings if binding.size]
