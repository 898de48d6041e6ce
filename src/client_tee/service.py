"""The TEE's state machine, which carries out the host's commands one at a time.

The TEE is idle, or is in one state: recording, holding a verified recording, loading weights, holding a
loaded model, running a sealed job, hosting a model, or sealing weights. It holds the GPU's lock in all of
those but the last. The code of hosting and of jobs is imported when one begins, since a replay should not
wait for it. It is measured with all the rest.
"""

import contextlib
from collections.abc import Callable

import msgspec

from client_tee.failures import explain, explain_without_secrets
from client_tee.hosting.base import Hosting
from client_tee.jobs.base import SealedJob
from client_tee.loaded_model import LoadedModel, LoadingModel, verify_on_device
from client_tee.platforms.interface import Platform, acquire_gpu, release_gpu
from client_tee.protocol import commands
from client_tee.protocol.commands import Answer, Command, Done, Failure
from client_tee.protocol.match_manifest import check_recording
from client_tee.recording_session import RecordingSession
from client_tee.sealed_weights import LoadingSealedModel, WeightSealing
from gpushim.messages import Failed
from gpuspec.hardware import AccessFault, HardwareFailure
from grt_trust.errors import Malformed, Refused
from grt_trust.jobs import documents
from grt_trust.jobs.approval import JOB_REPORT, Approval, KeyEscrow, claimed_build, read_manifest
from grt_trust.jobs.checkpoints import Resumption
from grt_trust.jobs.manifest import Manifest
from replayer.interpreter import Divergence
from replayer.recording import RecordingBody
from replayer.replay import BadIndex, Replayer
from replayer.sizes import BadShape
from replayer.verify import open_recording

_HOST_DATA_PURPOSE = "host"  # It keeps the key of the host's device-bound data apart from the TEE's own.

# These handle no secret of a user's, so they work on a platform that the policy does not allow.
_ON_ANY_PLATFORM = (
    commands.Record,
    commands.Deliver,
    commands.TakeRevocations,
    commands.Attest,
    commands.Unload,
)

_State = (
    RecordingSession
    | RecordingBody
    | LoadingModel
    | LoadingSealedModel
    | LoadedModel
    | SealedJob
    | Hosting
    | WeightSealing
)


class TeeService:
    def __init__(self, platform: Platform, window: memoryview) -> None:
        self._platform = platform
        self._identity = platform.identity
        self._gpu = platform.gpu
        self._window = window
        self._state: _State | None = None

    def answer(self, command: Command) -> Answer:
        """Carries out a command.

        A failure leaves the TEE idle, with the GPU reset, scrubbed and unlocked. The exceptions change
        nothing: an input with an index or a shape out of range, a refused approval, and a refused bus access.
        """
        try:
            return self._execute(command) or Done()
        except (BadIndex, BadShape) as error:
            return Failure(Failed("input", str(error)))
        except AccessFault as fault:
            return Failure(Failed("trust", str(fault)))
        except Exception as error:
            return self._abort(self._explain_to_host(error))

    def unload(self) -> None:
        """Replays the teardown of any loaded model, and becomes idle."""
        if isinstance(self._state, LoadedModel):
            with contextlib.suppress(Divergence, HardwareFailure):  # The reset ends whatever is left.
                self._state.replayer.tear_down()
        self._become_idle()

    def _explain_to_host(self, error: Exception) -> Failed:
        match self._state:
            case SealedJob():
                return explain_without_secrets(error, "the sealed job", "attest again")
            case Hosting():
                return explain_without_secrets(error, "the hosted model", "have it released again")
            case LoadingSealedModel() | LoadedModel(has_sealed_weights=True):
                return explain_without_secrets(error, "the sealed model", "load it again")
        return explain(error)

    def _become_idle(self) -> None:
        self._state = None
        # A GPU that cannot be scrubbed stays locked. The next use scrubs it again, and reports the failure.
        with contextlib.suppress(HardwareFailure):
            release_gpu(self._platform)

    def _abort(self, cause: Failed) -> Failure:
        alert = self._state.channel.drain() if isinstance(self._state, RecordingSession) else b""
        self._become_idle()
        return Failure(cause, alert)

    def _execute(self, command: Command) -> Answer | None:
        if not isinstance(command, _ON_ANY_PLATFORM):
            self._identity.require_platform()
        match command, self._state:
            case commands.TakeRevocations(lists=lists), state:
                self._identity.take_revocations(lists)
                if isinstance(state, Hosting):
                    state.follow_revocations()
            case _, Hosting() as hosted if not isinstance(command, commands.BusAccess):
                return hosted.execute(command)
            case commands.Run() as run, LoadedModel() as model:
                return model.run(run)
            case commands.Step(size=size), SealedJob() as job:
                event = job.step(self._window[:size])
                if stats := self._platform.kernel_stats:
                    return commands.Stepped(event, len(stats.fallbacks), stats.busy_seconds)
                return commands.Stepped(event)
            case commands.Put(part="inputs" | "state") as put, LoadedModel() as model:
                model.put(put)
            case commands.SetShapes() as shapes, LoadedModel() as model:
                model.set_shapes(shapes)
            case commands.Get() as get, LoadedModel() as model:
                model.get(get)
            case commands.Put(part="weights") as put, LoadingModel() as loading:
                loading.weights.put(put.offset, self._window[put.place :][: put.size])
            case commands.SetUp(io_maps=io_maps), LoadingModel() as loading:
                loading.replayer.set_up()
                self._state = LoadedModel(loading.replayer, self._platform, self._window, io_maps)
            case commands.DecryptForDevice(encrypted=encrypted, weights=True), LoadingSealedModel() as sealed:
                sealed.open_next(encrypted)
            case commands.Put(part="weights"), LoadingSealedModel() | LoadedModel(has_sealed_weights=True):
                raise Refused("plain weights cannot be mixed with sealed ones; load the model again")
            case commands.SetUp(io_maps=io_maps), LoadingSealedModel() as sealed:
                sealed.require_complete()
                sealed.replayer.set_up()
                self._state = LoadedModel(
                    sealed.replayer, self._platform, self._window, io_maps, has_sealed_weights=True
                )
            case commands.Deliver(ciphertext=ciphertext), RecordingSession() as session:
                return self._deliver(session, ciphertext)
            case commands.Record(request=request), _:
                self.unload()
                acquire_gpu(self._platform)
                self._state = RecordingSession(self._platform, request)
                return self._deliver(self._state, b"")
            case commands.Open(recording=data), _:
                self._state = opened = self._open(data)
                return commands.Opened(opened.input_spec, [layer.label for layer in opened.layers])
            case commands.Load() as load, RecordingBody() as recording:
                self._state = self._begin_loading(load, recording)
            case commands.BeginJob() as begin, _:
                self._state = new_job = self._begin_job(begin)
                return commands.Bytes(self._identity.sign(JOB_REPORT, new_job.escrow.offer.canonical()))
            case commands.Approve(approval=None) as start, SealedJob() as job:
                return _check_without_aborting(
                    lambda: job.escrow.require_ready(start.checkpoint, start.in_cluster)
                )
            case commands.Approve(approval=bytes() as data), SealedJob() as job:
                return _check_without_aborting(lambda: job.escrow.accept(documents.decode(data, Approval)))
            case commands.BeginHosting() as hosting, _:
                from client_tee.hosting.hosted_model import HostedModel

                self.unload()
                self._state = HostedModel(self._platform, self._window, hosting)
            case commands.Unload(), _:
                self.unload()
            case commands.Attest(nonce=nonce, as_token=True), _:
                return commands.Bytes(self._identity.token(nonce).encode())
            case commands.Attest(nonce=nonce), _:
                return commands.Bytes(self._identity.report(nonce))
            case commands.BeginSealing(skeleton_hash=skeleton_hash), _:
                self.unload()
                self._state = begun = WeightSealing(self._identity, skeleton_hash)
                return commands.Bytes(begun.seal_id)
            case commands.EncryptForDevice(data=data, weights=True), WeightSealing() as sealing:
                return commands.Bytes(sealing.seal_next(data))
            case commands.EncryptForDevice(weights=True) | commands.DecryptForDevice(weights=True), _:
                raise Refused("a chunk of weights is out of turn; begin to seal or to load the weights again")
            case commands.EncryptForDevice(data=data), _:
                return commands.Bytes(self._identity.encrypt_for_device(_HOST_DATA_PURPOSE, data))
            case commands.DecryptForDevice(encrypted=encrypted), _:
                return commands.Bytes(self._identity.decrypt_for_device(_HOST_DATA_PURPOSE, encrypted))
            case commands.BusAccess() as access, _:
                if not (bus := self._platform.normal_world_bus):
                    raise AccessFault("on this platform the host's accesses to the GPU do not pass the TEE")
                return commands.BusValue(bus.access(access, self._window))
            case _, SealedJob():
                raise Refused(
                    f"a sealed job takes no {type(command).__name__}, and is now over; attest again"
                )
            case commands.Step() | commands.Approve(), _:
                raise Refused("the sealed job is over; attest again, and get new approvals")
            case _:
                raise RuntimeError(f"{type(command).__name__} is out of turn")
        return None

    def _deliver(self, session: RecordingSession, ciphertext: bytes) -> Answer:
        outcome = session.deliver(ciphertext)
        if isinstance(outcome, Failed):
            return self._abort(outcome)
        if outcome.recorded:
            self._become_idle()
        return outcome

    def _begin_loading(
        self, load: commands.Load, recording: RecordingBody
    ) -> LoadingModel | LoadingSealedModel:
        if load.skeleton_hash != recording.skeleton_hash:
            raise Malformed("the recording was made for another model; record this one")
        replayer = Replayer(self._gpu, recording)
        if load.seal_id is None:
            return LoadingModel(replayer, self._gpu.memory)
        return LoadingSealedModel(self._identity, replayer, self._gpu.memory, load.seal_id)

    def _begin_job(self, begin: commands.BeginJob) -> SealedJob:
        from client_tee.jobs.inference import SealedInference
        from client_tee.jobs.training import SealedTraining

        manifest = read_manifest(begin.manifest)
        recording = self._open(begin.recording)
        check_recording(manifest, begin.recording, recording)
        resumes = msgspec.json.decode(begin.resumes, type=Resumption) if begin.resumes else None
        escrow = KeyEscrow(manifest, begin.nonces, resumes)
        replayer = Replayer(self._gpu, recording)
        sign = self._identity.sign
        if isinstance(manifest, Manifest):
            return SealedInference(manifest, escrow, replayer, self._gpu.memory, sign)
        build = claimed_build(sign(JOB_REPORT, escrow.offer.canonical()))
        return SealedTraining(manifest, escrow, replayer, self._gpu.memory, build, len(self._window), sign)

    def _open(self, data: bytes) -> RecordingBody:
        """Takes the GPU, and returns the recording once its signature and its actions are verified."""
        self.unload()
        acquire_gpu(self._platform)
        recording = open_recording(data, self._identity.policy)
        verify_on_device(self._platform, recording)
        return recording


def _check_without_aborting(check: Callable[[], None]) -> Failure | None:
    """Runs a check that comes before any secret is used, so that the host may try again if it fails."""
    try:
        check()
    except (Malformed, Refused) as error:
        return Failure(explain(error))
    return None
