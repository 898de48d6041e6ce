"""The only way from bytes to a recording: nothing is parsed before its signature has been checked."""

import msgspec

from gpuspec.hardware import Memory
from replayer.actions import WriteMemory
from replayer.recording import STATUS_SIZE, Recording
from trust.container import Kind, open_signed
from trust.errors import Malformed, Refused
from trust.roots import Roots

RECORDING = Kind(magic=b"GRT-REC\n", version=1, noun="recording", max_size=48 << 20)

_decoder = msgspec.msgpack.Decoder(Recording)


def open_recording(data: bytes, roots: Roots) -> Recording:
    body = open_signed(RECORDING, data, roots).body
    try:
        return _decoder.decode(body)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Malformed(f"the recording is signed but unreadable ({error}); record it again") from None


def check_fit(recording: Recording, device: str, sku: str, memory: Memory) -> None:
    """Refuses a recording that was not made for this GPU, before any of it runs."""
    if recording.sku != sku:
        raise Refused(f"the recording is for a {recording.sku} GPU, and this is a {sku}; record it here")
    if recording.device != device:
        raise Refused(f"the recording is for device {recording.device}, not this one; record it here")
    try:
        for binding in (*recording.weights, *recording.inputs, *recording.outputs):
            memory.view(binding.address, binding.size)
        if recording.status_address is not None:
            memory.view(recording.status_address, STATUS_SIZE)
        for _, segment in recording.segments():
            for action in segment.actions:
                if isinstance(action, WriteMemory):
                    memory.view(action.address, len(action.data))
    except KeyError as error:
        raise Refused(f"the recording names an unknown tensor type, {error}") from None
    except ValueError as error:
        raise Refused(f"the recording does not fit this device: {error}") from None
