"""Describes a recording in words, and finds where two recordings differ.

`grt inspect` and `grt diff` print these descriptions. Nothing is run on a GPU. In a listing, `s3` is slot 3:
a variable on the device that holds the result of a read.
"""

import contextlib
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpuspec.registers import register_name
from gpuspec.shaders import MAX_RANK
from grt.debug.memory_contents import MemoryContents
from grt.debug.memory_image import ImageTooLarge
from grt.debug.varying_sizes import CellRanges, axes_text
from grt.errors import InputError, as_user_errors
from grt.files import StrPath, read_file
from grt.home.folder import Home
from grt_trust.attestation.appraisal import Claims, Occasion
from grt_trust.attestation.policy import load_policy
from grt_trust.signed_file import open_signed
from replayer import actions
from replayer.actions import Action, Step
from replayer.expressions import Expr, Slot
from replayer.recording import RecordingBody, Segment, TensorBinding
from replayer.verify import RECORDING, open_recording

_BYTES_SHOWN = 16


class InspectedRecording(NamedTuple):
    """A recording, the recorder that signed it, and the SHA-256 of its file."""

    recording: RecordingBody
    signer: Claims
    sha256: str


def read_recording(home: Home, path: StrPath) -> InspectedRecording:
    """Reads a recording for any device, provided that a recorder which this home trusts has signed it.

    The safety rules are not applied, so the result may be unsafe to run.
    """
    data = read_file(path, RECORDING.max_file_size, "recording")
    home.ensure()
    with home.reporting():
        policy = load_policy(home.folder)
    with as_user_errors(f"{path}: "):
        recording = open_recording(data, policy)
        signer = open_signed(RECORDING, data, policy, Occasion.REPLAY).signer
    bindings = (*recording.weights, *recording.inputs, *recording.outputs)
    if any(len(binding.shape) > MAX_RANK for binding in bindings):
        raise InputError(f"{path}: a tensor in it has more than {MAX_RANK} axes; record it again")
    return InspectedRecording(recording, signer, hashlib.sha256(data).hexdigest())


@contextlib.contextmanager
def refusing_oversized() -> Iterator[None]:
    """Raises `InputError` if the block finds a recording too large or too deeply nested to describe."""
    try:
        yield
    except (ImageTooLarge, RecursionError) as error:
        cause = error if isinstance(error, ImageTooLarge) else "its actions are nested too deeply"
        raise InputError(f"the recording cannot be described: {cause}; do not trust its recorder") from None


def summary(recording: RecordingBody, signer: Claims) -> dict[str, Any]:
    """Returns the facts that `grt inspect --json` always prints. It may raise `ImageTooLarge`."""
    everything = [action for _, segment in recording.segments() for action in segment.actions]
    facts: dict[str, Any] = {
        "device": recording.device,
        "sku": recording.sku,
        "driver": recording.driver,
        "recorder": signer.id,
        "authority": signer.authority,
        "development": signer.development,
        "stack_measurement": recording.stack_measurement,
        "skeleton_hash": recording.skeleton_hash,
        "inputs": [_tensor(binding) for binding in recording.inputs],
        "outputs": [_tensor(binding) for binding in recording.outputs],
        "weights": len(recording.weights),
        "weight_bytes": sum(binding.size for binding in recording.weights),
        "jobs": recording.jobs,
        "layers": [layer.label for layer in recording.layers],
        "actions": dict(Counter(type(action).__name__ for action in everything)),
        "memory_bytes": sum(
            len(action.data) for action in everything if isinstance(action, actions.WriteMemory)
        ),
        "size_table": None,
        "settled": recording.settled,
    }
    if (table := recording.size_table) and (ranges := MemoryContents(recording).cell_ranges):
        facts["size_table"] = {"address": table.address, "cells": table.layout.cells}
        shapes = table.layout.inputs + table.layout.outputs
        for tensor, shape in zip(facts["inputs"] + facts["outputs"], shapes, strict=True):
            tensor["axes"] = ranges.axes(shape)
    return facts


def listing(recording: RecordingBody) -> Iterator[str]:
    """Yields a line for each segment and each action, with the driver function that made the action."""
    width = max(
        (len(function) + 2 for _, segment in recording.segments() for function in segment.functions),
        default=0,
    )
    for name, segment in recording.segments():
        yield f"{name}:"
        for number, action in enumerate(segment.actions):
            yield f"{number:6}  {_function_name(segment, number):{width}}{show(action)}"


def accesses_by_function(recording: RecordingBody) -> Counter[str]:
    """Counts the register accesses of each driver function.

    A polling loop counts once, since its length differs from run to run.
    """
    return Counter(
        function
        for _, segment in recording.segments()
        for number, action in enumerate(segment.actions)
        if isinstance(action, actions.Read | actions.Write | actions.Poll)
        and (function := _function_name(segment, number))
    )


def first_difference(first: RecordingBody, second: RecordingBody) -> str | None:
    """Describes the first difference in what two recordings do on replay, or returns None if there is none.

    Who signed them, and for which device, plays no part.
    """
    if first.size_table or second.size_table:
        shapes = list(map(_input_shapes, (first, second)))
        if shapes[0] != shapes[1]:
            return f"the shapes of the inputs: {' against '.join(shapes)}"
    for (name, ours), (_, theirs) in zip(first.segments(), second.segments(), strict=False):
        for number, (a, b) in enumerate(itertools.zip_longest(ours.actions, theirs.actions)):
            if a != b:
                functions = dict.fromkeys(
                    filter(None, (_function_name(ours, number), _function_name(theirs, number)))
                )
                where = f" in {' against '.join(functions)}" if functions else ""
                return f"{name}, action {number}{where}: {_contrast(a, b, first, second)}"
    if len(first.layers) != len(second.layers):
        return f"{len(first.layers)} layers against {len(second.layers)}"
    for part in ("weights", "inputs", "outputs", "status_address", "size_table"):
        if getattr(first, part) != getattr(second, part):
            return f"the same actions, but another layout of the {part.replace('_', ' ')}"
    if first.settled != second.settled:
        return "the same actions, but only one recording settles the GPU"
    return None


def show(action: Action | Step) -> str:
    """Returns an action as one line of text."""
    match action:
        case actions.Read(register=register, slot=slot, expect=expect):
            return f"read {register_name(register)}{_outcome(slot, expect)}"
        case actions.Write(register=register, value=value):
            return f"write {register_name(register)} = {_expression(value)}"
        case actions.Delay(microseconds=microseconds):
            return f"delay {microseconds} us"
        case actions.WaitForInterrupt(timeout_us=timeout_us, slot=slot, expect=expect):
            return f"wait up to {timeout_us} us for an interrupt{_outcome(slot, expect)}"
        case actions.Expect(expr=expr, value=value):
            return f"expect {_expression(expr)} to be {value:#x}"
        case actions.Assign(slots=slots, values=values):
            return ", ".join(f"s{s} = {_expression(v)}" for s, v in zip(slots, values, strict=False))
        case actions.Leave():
            return "leave"
        case actions.Branch(condition=condition, taken=taken, otherwise=otherwise):
            return f"if {_expression(condition)} {_block(taken)} else {_block(otherwise)}"
        case actions.Poll(start=start, body=body):
            return f"poll from {show(start)} {_block(body)}"
        case actions.WriteMemory(address=address, data=data):
            more = "..." if len(data) > _BYTES_SHOWN else ""
            return f"write {len(data)} bytes at {address:#x}: {data[:_BYTES_SHOWN].hex()}{more}"


def _input_shapes(recording: RecordingBody) -> str:
    if table := recording.size_table:
        return ", ".join(map(axes_text, map(CellRanges(table.layout).axes, table.layout.inputs)))
    return ", ".join(str(list(binding.shape)) for binding in recording.inputs)


def _function_name(segment: Segment, action: int) -> str:
    """Returns the driver function that made an action, or "" if none did or the recording does not say."""
    number = segment.function_numbers[action] if action < len(segment.function_numbers) else 0
    return segment.functions[number - 1] if 0 < number <= len(segment.functions) else ""


def _contrast(a: Action | None, b: Action | None, first: RecordingBody, second: RecordingBody) -> str:
    """Describes how two actions differ. For writes to the same address, it names the first byte that does."""
    if isinstance(a, actions.WriteMemory) and isinstance(b, actions.WriteMemory) and a.address == b.address:
        pairs = enumerate(itertools.zip_longest(a.data, b.data))
        offset, pair = next((offset, pair) for offset, pair in pairs if pair[0] != pair[1])
        values = ["not written" if byte is None else f"{byte:#04x}" for byte in pair]
        places = dict.fromkeys(
            MemoryContents(recording).what_lies_at(a.address + offset) for recording in (first, second)
        )
        there = " against ".join(places)
        return f"the memory at {a.address + offset:#x} is {' against '.join(values)}; it is {there}"
    return f"{_in_context(a, first)} against {_in_context(b, second)}"


def _in_context(action: Action | None, recording: RecordingBody) -> str:
    if isinstance(action, actions.WriteMemory):
        return f"`{show(action)}` (from {MemoryContents(recording).what_lies_at(action.address)})"
    return f"`{show(action)}`" if action else "nothing"


def _outcome(slot: int | None, expect: int | None) -> str:
    return ("" if slot is None else f" into s{slot}") + ("" if expect is None else f", expect {expect:#x}")


def _block(steps: Sequence[Step]) -> str:
    return "{" + "; ".join(map(show, steps)) + "}"


def _expression(expr: Expr) -> str:
    if isinstance(expr, int):
        return f"{expr:#x}"
    if isinstance(expr, Slot):
        return f"s{expr.number}"
    return f"{expr.operator}({_expression(expr.left)}, {_expression(expr.right)})"


def _tensor(binding: TensorBinding) -> dict[str, Any]:
    return {"dtype": binding.dtype, "shape": list(binding.shape), "address": binding.address}
