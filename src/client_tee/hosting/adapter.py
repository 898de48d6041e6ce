"""Decrypts a sealed adapter into the input that its base has for one."""

from client_tee.jobs.base import Events
from client_tee.protocol.job_events import NeedsAdapter
from gpuspec.hardware import Memory
from grt_trust.errors import Refused
from grt_trust.jobs.hosting import padded_adapter_size
from grt_trust.jobs.sealed_streams import Purpose, StreamReader
from replayer.recording import TensorBinding

_MISFIT = "the sealed adapter does not fit its model; have it sealed again"


class AdapterInput:
    """An adapter's weights in the GPU's memory. It keeps a copy, since inputs may be zeroed between users."""

    def __init__(self, key: bytes, place: TensorBinding, memory: Memory) -> None:
        self._key = key
        self._place = place
        self._memory = memory
        self._vector = bytearray()

    def load(self) -> Events:
        reader = StreamReader(self._key, Purpose.ADAPTER, "the sealed adapter")
        size, padded_size = self._place.size, padded_adapter_size(self._place.size)
        while reader.closing_message is None:
            for piece in reader.frames((yield NeedsAdapter())):
                self._vector += piece
                if len(self._vector) > padded_size:
                    raise Refused(_MISFIT)
        if len(self._vector) not in (size, padded_size):
            raise Refused(_MISFIT)
        del self._vector[size:]
        self.put()

    def put(self) -> None:
        self._memory.view(self._place.address, self._place.size)[:] = self._vector
