"""The TEE's side of a recording in progress.

The host relays ciphertext between the recorder and the TEE. This module ends the TLS channel, passes the
recorder's batches of register accesses to the GPU shim, and verifies the signed recording at the end.
"""

import hashlib

from client_tee.platforms.interface import Platform, acquire_gpu
from client_tee.protocol.commands import Exchange, Recorded
from gpushim import messages
from gpushim.batch_timing import Stopwatch
from gpushim.messages import Batch, Failed, Finished, Hello, RecordingPlan, Request
from gpushim.shim import GpuShim
from gpuspec.skus import SKUS
from grt_trust.attestation.appraisal import Occasion
from grt_trust.attestation.policy import Policy
from grt_trust.errors import Refused
from grt_trust.os.text import printable
from replayer.interpreter import Divergence
from replayer.recording import RecordingBody
from replayer.replay import Replayer
from replayer.verify import open_recording, verify

_MAX_CIPHERTEXT_PER_ANSWER = 16 << 20


class RecordingSession:
    def __init__(self, platform: Platform, request: Request, policy: Policy | None = None) -> None:
        """The recorder must satisfy `policy`, or by default the device's own."""
        device, gpu = platform.identity, platform.gpu
        self._platform = platform
        self.channel = device.channel(policy)
        self._followed: Policy | None = None  # the device's policy whose lists the channel has
        self._device = device
        self._memory = gpu.memory
        self._shim = GpuShim(gpu, SKUS[device.sku])
        self._stopwatch = Stopwatch(self._shim) if request.timed else None
        self._skeleton_hash = hashlib.sha256(request.skeleton).hexdigest()
        self._submissions = 0
        self._unsent = bytearray()
        hello = Hello(messages.PROTOCOL_VERSION, device.sku, gpu.memory.base, gpu.memory.size, request)
        self.channel.send(messages.encode(hello))

    def deliver(self, ciphertext: bytes) -> Exchange | Failed:
        """Handles bytes from the recorder. Returns the bytes to send back, or the recorder's failure."""
        if self._followed is not self._device.policy:
            self._followed = self._device.policy
            self.channel.policy = self.channel.policy.with_lists_of(self._followed)
        recorded = None
        for data in self.channel.feed(ciphertext):
            match messages.decode_from_cloud(data):
                case Batch() as batch:
                    for reply in (self._stopwatch or self._shim).execute(batch):
                        self.channel.send(messages.encode(reply, compress=isinstance(reply, messages.Report)))
                case RecordingPlan(submissions=submissions):
                    self._submissions = submissions
                case Finished() as finished:
                    recorded = self._verify(finished)
                    break
                case Failed() as failed:
                    return Failed(failed.blame, printable(failed.reason), failed.retry_after)
        done = max(self._shim.stats.submissions - 1, 0)  # The driver's first submission is only a NULL job.
        self._unsent += self.channel.drain()
        reply_bytes = bytes(self._unsent[:_MAX_CIPHERTEXT_PER_ANSWER])
        del self._unsent[:_MAX_CIPHERTEXT_PER_ANSWER]
        batches = self._stopwatch.take() if self._stopwatch else []
        return Exchange(reply_bytes, bool(self._unsent), done, self._submissions, recorded, batches)

    def _verify(self, finished: Finished) -> Recorded:
        recording = open_recording(finished.recording, self.channel.policy, Occasion.LIVE)
        verify(recording, self._device.id, SKUS[self._device.sku], self._memory)
        if recording.skeleton_hash != self._skeleton_hash:
            raise Refused("the recorder signed a recording of another model; use another recorder")
        if recording.driver != messages.DEFAULT_DRIVER:
            self._rehearse(recording)
        return Recorded(
            finished.recording,
            finished.history,
            recording.sku,
            recording.jobs,
            self._shim.stats,
            finished.stats,
        )

    def _rehearse(self, recording: RecordingBody) -> None:
        """Tries a recording by a driver from outside grt, whose inferences may depend on earlier ones."""
        acquire_gpu(self._platform)
        try:
            Replayer(self._platform.gpu, recording).rehearse()
        except Divergence as divergence:
            raise Divergence(
                f"the recording would not replay twice: {divergence}; the driver must leave the GPU after an "
                "inference as it found it"
            ) from None
