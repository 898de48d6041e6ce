"""The TEE's state, and what each command does to it. It alone holds the GPU."""

import contextlib
import traceback
from collections.abc import Callable

import msgspec

from client_tee import normal_world_bus
from client_tee.jobs.base import SealedJob
from client_tee.jobs.inference import SealedInference
from client_tee.jobs.training import SealedTraining
from client_tee.loaded_model import LoadedModel, LoadingModel
from client_tee.protocol import commands
from client_tee.protocol.check_recording import check_recording
from client_tee.protocol.commands import Answer, Command, Done, Failure, TeeSettings
from client_tee.recording_session import RecorderFailed, RecordingSession
from gpushim.messages import Blame, ProtocolError
from gpushim.shim import StrayGpuAccess
from gpuspec.skus import SKUS
from grt_trust.errors import ChannelBroken, Malformed, Oversized, Refused
from grt_trust.identity import DeviceIdentity
from grt_trust.jobs import documents
from grt_trust.jobs.approval import JOB_REPORT, Approval, KeyEscrow, claimed_build, read_manifest
from grt_trust.jobs.checkpoints import Resumption
from grt_trust.jobs.manifest import Manifest
from grt_trust.os import process_limits
from replayer.interpreter import Divergence
from replayer.recording import RecordingBody
from replayer.replay import BadIndex, Replayer
from replayer.verify import open_recording, verify
from simgpu.engine import Engine, EngineFailure
from simgpu.gpu import SimulatedGpu
from simgpu.soc import AccessFault, Soc

_HOSTS_DATA = "host"


class _WrongModel(Exception):
    pass


_BLAME: dict[type[Exception], Blame] = {
    Malformed: "input",
    _WrongModel: "input",
    Refused: "trust",
    ChannelBroken: "link",
    Oversized: "link",
    Divergence: "gpu",
    StrayGpuAccess: "gpu",
    EngineFailure: "gpu",
}


class TeeService:
    def __init__(
        self, device: DeviceIdentity, window: memoryview, settings: TeeSettings, engine: Engine
    ) -> None:
        self._device = device
        self._window = window
        self._gpu = SimulatedGpu(
            SKUS[device.sku],
            _secure_memory_size(settings.secure_mib),
            engine=engine,
            injection=settings.injection,
        )
        self._soc = Soc(self._gpu)
        self._state: RecordingSession | RecordingBody | LoadingModel | LoadedModel | SealedJob | None = None

    def answer(self, command: Command) -> Answer:
        """A failure leaves the GPU reset, scrubbed and unlocked, unless it is a bad index or the bus's."""
        try:
            return self._obey(command) or Done()
        except BadIndex as error:
            return Failure("input", str(error))
        except AccessFault as fault:
            return Failure("trust", str(fault))
        except Exception as error:
            alert = self._state.channel.drain() if isinstance(self._state, RecordingSession) else b""
            sealed, (blame, reason) = isinstance(self._state, SealedJob), _explain(error)
            self._reset()
            if sealed and isinstance(error, EngineFailure):
                reason = "the sealed job's CUDA card failed or ran out of memory; check it, and attest again"
            elif sealed and blame in ("bug", "gpu"):  # their details could depend on a secret
                reason = f"the sealed job failed with {type(error).__name__}; attest again"
            return Failure(blame, reason, alert, _retry_after(error))

    def unload(self) -> None:
        if isinstance(self._state, LoadedModel):
            with contextlib.suppress(Divergence, EngineFailure):  # the power cycle ends whatever is left
                self._state.replayer.tear_down()
        self._reset()

    def _reset(self) -> None:
        self._state = None
        # A card that cannot be scrubbed stays locked. The next use scrubs it again, and reports the failure.
        with contextlib.suppress(EngineFailure):
            self._soc.unlock()

    def _obey(self, command: Command) -> Answer | None:
        match command, self._state:
            case commands.Run() as run, LoadedModel() as inference:
                return inference.run(run)
            case commands.Step(size=size), SealedJob() as job:
                stepped = job.step(self._window[:size])
                stepped.fallbacks = len(self._gpu.cores.engine.fallbacks)
                return stepped
            case commands.Put(part="inputs" | "state") as put, LoadedModel() as inference:
                inference.put(put)
            case commands.Get() as get, LoadedModel() as inference:
                inference.get(get)
            case commands.Put(part="weights", offset=offset, size=size), LoadingModel() as loading:
                loading.weights.put(offset, self._window[:size])
            case commands.SetUp(io_maps=io_maps), LoadingModel() as loading:
                loading.replayer.set_up()
                self._state = LoadedModel(loading.replayer, self._gpu, self._window, io_maps)
            case commands.Deliver(ciphertext=ciphertext), RecordingSession() as session:
                exchange = session.deliver(ciphertext)
                if exchange.recorded:
                    self._reset()
                return exchange
            case commands.Record(request=request), _:
                self.unload()
                self._soc.lock()
                self._state = RecordingSession(self._device, self._gpu, request)
                return self._state.deliver(b"")
            case commands.Open(recording=data), _:
                self._state = opened = self._open(data)
                return commands.Opened(opened.input_spec, [layer.label for layer in opened.layers])
            case commands.Load(skeleton_hash=skeleton_hash), RecordingBody() as recording:
                if skeleton_hash != recording.skeleton_hash:
                    raise _WrongModel("the recording was made for another model; record this one")
                self._state = LoadingModel(Replayer(self._gpu, recording), self._gpu)
            case commands.BeginJob() as begin, _:
                self._state = begun = self._begin(begin)
                return commands.Bytes(self._device.sign(JOB_REPORT, begun.escrow.offer.canonical()))
            case commands.Approve(approval=None, checkpoint=checkpoint), SealedJob() as job:
                return self._refusal_of(lambda: job.escrow.require_ready(checkpoint))
            case commands.Approve(approval=bytes() as data), SealedJob() as job:
                return self._refusal_of(lambda: job.escrow.accept(documents.decode(data, Approval)))
            case commands.Unload(), _:
                self.unload()
            case commands.Attest(nonce=nonce), _:
                return commands.Bytes(self._device.report(nonce))
            case commands.Seal(data=data), _:
                return commands.Bytes(self._device.seal(_HOSTS_DATA, data))
            case commands.Unseal(sealed=sealed), _:
                return commands.Bytes(self._device.unseal(_HOSTS_DATA, sealed))
            case commands.BusAccess() as access, _:
                return normal_world_bus.perform(self._soc, access, self._window)
            case _, SealedJob():
                raise Refused(
                    f"a sealed job takes no {type(command).__name__}, and is now over; attest again"
                )
            case commands.Step() | commands.Approve(), _:
                raise Refused("the sealed job is over; attest again, and get new approvals")
            case _:
                raise RuntimeError(f"{type(command).__name__} is out of turn")
        return None

    def _begin(self, begin: commands.BeginJob) -> SealedJob:
        manifest, opened = read_manifest(begin.manifest), self._open(begin.recording)
        check_recording(manifest, begin.recording, opened)
        resumes = msgspec.json.decode(begin.resumes, type=Resumption) if begin.resumes else None
        escrow = KeyEscrow(manifest, begin.nonces, resumes)
        if isinstance(manifest, Manifest):
            return SealedInference(manifest, escrow, Replayer(self._gpu, opened), self._gpu)
        build = claimed_build(self._device.sign(JOB_REPORT, escrow.offer.canonical()))
        return SealedTraining(
            manifest, escrow, Replayer(self._gpu, opened), self._gpu, build, len(self._window)
        )

    def _open(self, data: bytes) -> RecordingBody:
        self.unload()
        self._soc.lock()
        opened = open_recording(data, self._device.policy)
        verify(opened, self._device.id, self._gpu.sku, self._gpu.memory)
        return opened

    @staticmethod
    def _refusal_of(check: Callable[[], None]) -> Failure | None:
        """For a check that comes before any secret is used, so that the host may try again."""
        try:
            check()
        except (Malformed, Refused) as error:
            return Failure(*_explain(error))
        return None


def _secure_memory_size(wanted_mib: int | None) -> int:
    if wanted_mib is None:
        return process_limits.fitting_mapping_size(commands.DEFAULT_SECURE_MEMORY_MIB << 20)
    if not process_limits.can_map(wanted_mib << 20):
        limits = process_limits.memory_limits() or "the system's limit on memory"
        raise Malformed(
            f"{wanted_mib} MiB of secure memory do not fit under {limits}; "
            "raise the limit, or lower GRT_SECURE_MEMORY"
        )
    return wanted_mib << 20


def _retry_after(error: Exception) -> int | None:
    if isinstance(error, RecorderFailed):
        return error.retry_after
    return 0 if isinstance(error, ChannelBroken) else None


def _explain(error: Exception) -> tuple[Blame, str]:
    if isinstance(error, RecorderFailed):
        return error.blame, str(error)
    if isinstance(error, ProtocolError):
        return "link", f"the recorder sent {error}; run the same release of grt at both ends"
    if blame := _BLAME.get(type(error)):
        return blame, str(error)
    if reason := process_limits.explain_shortage(error):
        return "input", f"in the TEE, {reason}"
    return "bug", "".join(traceback.format_exception(error))
