"""A recording in progress: the TEE's end of the TLS channel, with the GPU shim behind it."""

import hashlib

from client_tee.protocol.commands import Exchange, Recorded
from gpushim import messages
from gpushim.batch_timing import Stopwatch
from gpushim.messages import Batch, Blame, Failed, Finished, Hello, RecordingPlan, Request
from gpushim.shim import GpuShim
from gpuspec.hardware import Gpu
from gpuspec.skus import SKUS
from grt_trust.errors import Refused
from grt_trust.identity import DeviceIdentity
from replayer.verify import open_recording, verify

_MAX_REASON = 1000
_MAX_ANSWER = 16 << 20


class RecorderFailed(Exception):
    def __init__(self, blame: Blame, reason: str, retry_after: int | None) -> None:
        # The words are a remote party's, and will reach a terminal.
        super().__init__("".join(each if each.isprintable() else " " for each in reason[:_MAX_REASON]))
        self.blame = blame
        self.retry_after = retry_after


class RecordingSession:
    def __init__(self, device: DeviceIdentity, gpu: Gpu, request: Request) -> None:
        self.channel = device.channel()
        self._device = device
        self._memory = gpu.memory
        self._shim = GpuShim(gpu, SKUS[device.sku])
        self._stopwatch = Stopwatch(self._shim) if request.timed else None
        self._skeleton_hash = hashlib.sha256(request.skeleton).hexdigest()
        self._submissions = 0
        self._unsent = bytearray()
        hello = Hello(messages.PROTOCOL_VERSION, device.sku, gpu.memory.base, gpu.memory.size, request)
        self.channel.send(messages.encode(hello))

    def deliver(self, ciphertext: bytes) -> Exchange:
        recorded = None
        for data in self.channel.feed(ciphertext):
            match messages.decode_from_cloud(data):
                case Batch() as batch:
                    for reply in (self._stopwatch or self._shim).execute(batch):
                        self.channel.send(messages.encode(reply, compress=isinstance(reply, messages.Report)))
                case RecordingPlan(submissions=submissions):
                    self._submissions = submissions
                case Finished() as finished:
                    recorded = self._accept(finished)
                    break
                case Failed(blame=blame, reason=reason, retry_after=retry_after):
                    raise RecorderFailed(blame, reason, retry_after)
        done = max(self._shim.stats.submissions - 1, 0)  # the first is the NULL job
        self._unsent += self.channel.drain()
        ciphertext = bytes(self._unsent[:_MAX_ANSWER])
        del self._unsent[:_MAX_ANSWER]
        batches = self._stopwatch.take() if self._stopwatch else []
        return Exchange(ciphertext, bool(self._unsent), done, self._submissions, recorded, batches)

    def _accept(self, finished: Finished) -> Recorded:
        recording = open_recording(finished.recording, self._device.policy)
        verify(recording, self._device.id, SKUS[self._device.sku], self._memory)
        if recording.skeleton_hash != self._skeleton_hash:
            raise Refused("the recorder signed a recording of another model; use another recorder")
        return Recorded(
            finished.recording,
            finished.history,
            recording.sku,
            recording.jobs,
            self._shim.stats,
            finished.stats,
        )
