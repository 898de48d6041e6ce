"""A model whose keys have all been released, and the steps by which the host has it recorded and loaded.

The TEE chooses what the recorder is asked for, and the owner's policy chooses the recorder. The host gets the
recording only encrypted under the model's key, to keep for the next release. An adapter's owner must accept
the recorder too, since a recording could output the adapter.
"""

from collections.abc import Mapping, Sequence

import msgspec
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509 import Certificate

from client_tee.failures import explain, explain_without_secrets
from client_tee.hosting.accounts import JointAccounts
from client_tee.hosting.batch_server import BatchServer
from client_tee.hosting.grant import Grant, ReleasedPart
from client_tee.hosting.record_server import RecordServer
from client_tee.hosting.server import Server
from client_tee.loaded_model import verify_on_device
from client_tee.platforms.interface import Platform, acquire_gpu
from client_tee.protocol import commands
from client_tee.protocol.commands import Answer, Command, Exchange, Failure, HostLimits, Recorded
from client_tee.protocol.job_events import Completed
from client_tee.protocol.match_manifest import check_card
from client_tee.recording_session import RecordingSession
from gpushim.messages import Failed, Request
from gpushim.modes import DEFAULT_MODE
from gpushim.recording_stats import CloudStats, RecordingStats
from grt_trust.attestation.appraisal import (
    Claims,
    Occasion,
    appraise,
    require_recent_revocations,
    require_unrevoked,
)
from grt_trust.attestation.policy import Policy
from grt_trust.errors import Refused
from grt_trust.jobs.hosting import Description, HostingManifest, RecorderPolicy
from grt_trust.jobs.sealed_streams import Purpose, decrypt_whole, encrypt_whole
from grt_trust.signed_file import signer_chain
from replayer.replay import Replayer
from replayer.verify import RECORDING, open_recording

_HIDDEN_FAILURE = (
    "the model could not be recorded or loaded, and since it is hidden only its owner is told why"
)


class Release:
    def __init__(self, platform: Platform, limits: HostLimits, grants: Mapping[ReleasedPart, Grant]) -> None:
        self._model, self._adapter = grants[ReleasedPart.MODEL], grants.get(ReleasedPart.ADAPTER)
        self.accounts = JointAccounts(grants[part].accounts for part in ReleasedPart if part in grants)
        self.server: Server | None = None  # once the model is loaded
        self.description = Description()
        self.recorder: list[bytes] = []  # the certificates of the recording's signer
        self.failure: Failed | None = None  # of the last step, in full
        self._platform = platform
        self._limits = limits
        self._escrow = self._model.escrow
        self._step: RecordingSession | Server | None = None
        self._hosts_history = b""
        self._signer: Sequence[Certificate] = ()  # of the last recording that was opened
        self._signers_claims: Claims | None = None  # once a recording is accepted

    @property
    def manifest(self) -> HostingManifest:
        """The manifest that the model's owner has approved."""
        return self._model.manifest

    def is_accepted_by(self, recorders: RecorderPolicy) -> bool:
        """Returns whether the model is loaded, with a recording whose signer this policy accepts."""
        if not self.server:
            return False
        try:
            appraise(self._signer, RECORDING.signer, self._policy_from(recorders), Occasion.REPLAY)
        except Refused:
            return False
        return True

    def require_unrevoked_recorder(self) -> None:
        """Raises Refused if the device's lists now revoke the signer of the open recording."""
        if self._signers_claims and isinstance(self._step, Server):
            require_unrevoked(self._signers_claims, "recorder", self._platform.identity.policy)

    def _policy_from(self, recorders: RecorderPolicy) -> Policy:
        """Returns an owner's policy, with any newer lists that the device has."""
        return recorders.as_policy().with_lists_of(self._platform.identity.policy)

    def redacted(self, cause: Failed) -> Failed:
        """Returns what anyone but the model's owner may know of a failure."""
        return msgspec.structs.replace(cause, reason=_HIDDEN_FAILURE) if self.manifest.cover.hidden else cause

    def load(self, command: Command, window: memoryview) -> Answer | None:
        """Carries out one of the commands that lead to a loaded model. After a failure, others may follow."""
        try:
            return self._load(command, window)
        except Exception as error:
            has_weights = isinstance(self._step, Server)
            advice = "release it again"
            return self._fail(
                explain_without_secrets(error, "the model", advice) if has_weights else explain(error)
            )

    def _load(self, command: Command, window: memoryview) -> Answer | None:
        match command, self._step:
            case commands.Describe(skeleton, encrypted), None:
                inner = (
                    Description.decrypt(self._escrow.model_key(), encrypted) if encrypted else Description()
                )
                description = Description(b"", inner.skeleton or skeleton, inner.tokeniser)
                description.check(self.manifest.model)
                self.description = description
            case commands.Record(request), _ if self.description.skeleton:
                self.failure = self._step = None
                acquire_gpu(self._platform)
                # Any other mode or chain would show the host more of the model in the traffic. A history is
                # compressed together with the skeleton, so a host could test guesses by that message's size.
                self._hosts_history = request.history
                history = b"" if self.manifest.cover.hidden else request.history
                own = Request(self.description.skeleton, DEFAULT_MODE, chain=0, history=history)
                self._step = RecordingSession(self._platform, own, self.manifest.recorders.as_policy())
                return self._deliver(self._step, b"")
            case commands.Deliver(ciphertext), RecordingSession() as session:
                return self._deliver(session, ciphertext)
            case commands.Unload(), _:
                self._step = None
            case commands.Open(sealed), _ if self.description.skeleton:
                self.failure = self._step = None
                self._step = self._open(sealed)
                return commands.Opened(b"", [])
            case commands.Step(size), Server() as server:
                event = server.step(window[:size])
                if isinstance(event, Completed):
                    self.server = server
                return commands.Stepped(event)
            case _:
                raise Refused(f"a hosted model takes no {type(command).__name__} at this point")
        return None

    def _deliver(self, session: RecordingSession, ciphertext: bytes) -> Answer:
        """Passes on the ciphertext, and none of the counts, which would tell of the model."""
        outcome = session.deliver(ciphertext)
        if isinstance(outcome, Failed):
            return self._fail(outcome)
        recorded = None
        if made := outcome.recorded:
            policy = self._platform.identity.policy  # The session has judged by the owner's.
            days = policy.recorders.max_revocation_age_days
            require_recent_revocations(policy, session.channel.peer.authority, days)
            self._step = None
            sealed = encrypt_whole(self._escrow.model_key(), Purpose.RECORDING, made.recording)
            history = self._hosts_history if self.manifest.cover.hidden else made.history
            recorded = Recorded(sealed, history, made.sku, 0, RecordingStats(), CloudStats(0))
        return Exchange(outcome.ciphertext, outcome.more, 0, 0, recorded, [])

    def _open(self, sealed: bytes) -> Server:
        identity, gpu, card = self._platform.identity, self._platform.gpu, self.manifest.model
        data = decrypt_whole(self._escrow.model_key(), Purpose.RECORDING, sealed, "the sealed recording")
        recording = open_recording(data, self._policy_from(self.manifest.recorders), Occasion.KEPT)
        self._signer = signer_chain(RECORDING, data)
        try:
            self._signers_claims = appraise(self._signer, RECORDING.signer, identity.policy, Occasion.REPLAY)
        except Refused as error:
            raise Refused(f"the recorder is not trusted by the host's device: {error}") from None
        if self._adapter:
            adapters_policy = self._policy_from(self._adapter.manifest.recorders)
            try:
                appraise(self._signer, RECORDING.signer, adapters_policy, Occasion.KEPT)
            except Refused as error:
                raise Refused(f"the adapter's owner does not accept the host's recorder: {error}") from None
        self.recorder = [certificate.public_bytes(Encoding.DER) for certificate in self._signer]
        acquire_gpu(self._platform)
        verify_on_device(self._platform, recording)
        check_card(card, recording)
        kind = BatchServer if card.batching else RecordServer
        adapter_key = self._adapter.escrow.model_key() if self._adapter else None
        replayer = Replayer(gpu, recording)
        return kind(card, self._escrow, replayer, gpu.memory, self.accounts, self._limits, adapter_key)

    def _fail(self, cause: Failed) -> Failure:
        alert = self._step.channel.drain() if isinstance(self._step, RecordingSession) else b""
        self._step, self.failure = None, cause
        return Failure(self.redacted(cause), alert)
