"""Seals a model's weights to this device, and opens them only into the GPU's locked memory.

The weights are cut into chunks, and each is device-bound data whose purpose names the skeleton, the sealing
and the chunk's offset. The TEE draws the seal id and counts the offsets itself. So the host can neither load
the weights under a skeleton that would output them, nor reorder them, nor mix chunks of its own with them.
"""

import os
import re

from client_tee.protocol.commands import MAX_WEIGHT_CHUNK, SEAL_ID_SIZE
from client_tee.tensor_group import TensorGroup
from gpuspec.hardware import Memory
from grt_trust.device_bound import Withheld
from grt_trust.errors import Malformed, Refused
from grt_trust.identity import DeviceIdentity
from replayer.replay import Replayer


class WeightSealing:
    """One sealing of a skeleton's weights, which arrive from the host in order."""

    def __init__(self, identity: DeviceIdentity, skeleton_hash: str) -> None:
        if not re.fullmatch("[0-9a-f]{64}", skeleton_hash):
            raise Malformed("a skeleton's hash must be 64 lower-case hex digits")
        _keep_freed_buffers()
        self.seal_id = os.urandom(SEAL_ID_SIZE)
        self._identity = identity
        self._skeleton_hash = skeleton_hash
        self._offset = 0

    def seal_next(self, chunk: bytes) -> bytes:
        if not 1 <= len(chunk) <= MAX_WEIGHT_CHUNK:
            raise Malformed(f"a chunk of weights must have 1 to {MAX_WEIGHT_CHUNK:,} bytes")
        purpose = _purpose(self._skeleton_hash, self.seal_id, self._offset)
        self._offset += len(chunk)
        return self._identity.encrypt_for_device(purpose, chunk)


class LoadingSealedModel:
    """A verified recording whose sealed weights are still arriving from the host."""

    def __init__(self, identity: DeviceIdentity, replayer: Replayer, memory: Memory, seal_id: bytes) -> None:
        if len(seal_id) != SEAL_ID_SIZE:
            raise Malformed(f"a seal id must have {SEAL_ID_SIZE} bytes")
        _keep_freed_buffers()
        self.replayer = replayer
        self._identity = identity
        self._weights = TensorGroup(replayer.recording.weights, memory)
        self._seal_id = seal_id
        self._offset = 0

    def open_next(self, encrypted: bytes) -> None:
        purpose = _purpose(self.replayer.recording.skeleton_hash, self._seal_id, self._offset)
        try:
            chunk = self._identity.decrypt_for_device(purpose, encrypted)
        except Withheld:
            raise
        except Refused:
            raise Refused(
                "the sealed weights were altered, or sealed on another device, in another mode or for "
                "another model; if grt was upgraded here, give its update certificate to `grt trust add`"
            ) from None
        if self._offset + len(chunk) > self._weights.size:
            raise Refused("there are more sealed weights than the model has; seal them again")
        self._weights.put(self._offset, memoryview(chunk))
        self._offset += len(chunk)

    def require_complete(self) -> None:
        """Refuses missing weights. With zeros for the later layers, a run could give the earlier away."""
        if self._offset < self._weights.size:
            raise Refused("some of the sealed weights are missing; get a whole copy, or seal them again")


def _keep_freed_buffers() -> None:
    """Stops glibc from giving each chunk's buffers back to the kernel, whose page faults double the time.

    Its threshold for that rises to the size of the largest block that has been freed, so this frees one.
    """
    bytes(8 * MAX_WEIGHT_CHUNK)


def _purpose(skeleton_hash: str, seal_id: bytes, offset: int) -> str:
    return f"weights {skeleton_hash} {seal_id.hex()} {offset}"
