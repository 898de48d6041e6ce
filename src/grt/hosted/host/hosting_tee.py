"""Defines `HostingTee`, the host's handle on the TEE that holds its model."""

import contextlib
import secrets
import threading
import time
from pathlib import Path

from client_tee.protocol import commands
from client_tee.protocol.commands import Answer, Command, Done, HostLimits, Relay, Relayed
from client_tee.protocol.job_events import NeedsAdapter, NeedsWeights
from gpushim.messages import Failed
from grt.errors import Error, InputError, TeeDied, TrustError
from grt.home.folder import Home
from grt.home.revocation_lists import FollowedPolicy
from grt.hosted.host.settings import HostSettings
from grt.recordings.cache import RecordingCache, mark_used
from grt.recordings.recording import Recording, RecordOptions, record_skeleton
from grt.recordings.remote.endpoint import RecorderEndpoint
from grt.sealed.adapter_file import AdapterFile
from grt.sealed.model_file import HostedFile
from grt.tee.attestation_report import make_report
from grt.tee.client import Tee
from grt.tee.connection import as_failed
from grt.tee.free_memory import require_room_for
from grt.tee.job_steps import advance, put_weights
from grt_trust.attestation.revocations import Revocations

_LAST_COMMAND_SECONDS = 1.0


class Outdated(Exception):
    """The owner has withdrawn or replaced the release that was being loaded."""


class HostingTee(Tee):
    """One thread may `relay` while another runs `load_model`. Their commands take turns."""

    def __init__(
        self, home: Home, path: Path, model: HostedFile, adapter: AdapterFile | None, settings: HostSettings
    ) -> None:
        self._recorder = RecorderEndpoint(home, settings.server or None, settings.proxy or None)
        super().__init__(home, settings.engine or None)
        self.revocations: tuple[Revocations, ...] = ()  # the home's, as of the last `relay`
        self._policy = FollowedPolicy(home)
        self._path = path
        self._model = model
        self._adapter = adapter
        self._settings = settings
        self._turn = threading.Lock()
        self._asked_at: float | None = None  # when the command under way was sent
        self._unloaded: int | None = None  # the number of the release that waits to be loaded, if any
        self._loading: int | None = None  # and that of the one for which `load_model` works

    @property
    def silent_seconds(self) -> float:
        """How long the TEE has worked on the command under way, if there is one."""
        asked_at = self._asked_at
        return 0 if asked_at is None else time.monotonic() - asked_at

    def begin(self) -> list[str]:
        """Waits for the TEE to boot, and has it await the owner. Returns the mechanisms that confine it."""
        confinement: list[str] = make_report(self._home, self, secrets.token_hex(16))["confinement"]
        chosen = self._settings
        limits = HostLimits(
            queue=chosen.queue,
            queue_seconds=chosen.queue_seconds,
            per_user=chosen.per_user,
            per_user_connections=chosen.per_user_connections,
            connections=chosen.connections,
        )
        adapter = self._adapter.card.canonical() if self._adapter else None
        self.invoke(commands.BeginHosting(self._model.owner.key, self._model.digest, limits, adapter), Done)
        return confinement

    def exchange(self, command: Command) -> Answer:
        with self._turn:
            if self._child.stdin.closed:
                raise TeeDied("the TEE has ended")
            if self._loading != self._unloaded and not isinstance(command, Relay):
                raise Outdated
            self._asked_at = time.monotonic()
            try:
                answer = super().exchange(command)
            finally:
                self._asked_at = None
            if isinstance(answer, Relayed):
                self._unloaded = answer.releases if answer.phase == "loading" else None
            return answer

    def close(self) -> None:
        """Ends the TEE, and any local recorder. Whatever other threads then ask of it raises TeeDied."""
        if not self._turn.acquire(timeout=_LAST_COMMAND_SECONDS):
            self.kill()
            self._turn.acquire()
        try:
            super().close()
        finally:
            self._turn.release()
        self._recorder.close()

    def relay(self, news: Relay) -> Relayed:
        revocations = self.revocations
        with contextlib.suppress(Error):  # A policy that is being edited must not end the service.
            revocations = self._policy.now().revocations
        relayed = self.invoke(news, Relayed)
        self.revocations = revocations
        return relayed

    def load_model(self, release: int) -> None:
        """Records and loads the model for this release. After a failure the phase is "waiting" again."""
        self._loading = release
        try:
            self._load(HostedFile(self._path))
        except (TeeDied, Outdated):
            raise
        except Exception as error:
            self.exchange(commands.GiveUpLoading(_for_owner(error)))
            raise

    def _load(self, model: HostedFile) -> None:
        if model.digest != self._model.digest:
            raise InputError(
                f"{self._path} has been replaced by another model; put the first back, or restart `grt host`"
            )
        with model.weights() as weights:
            require_room_for(model.stream_size())
            self.invoke(commands.Describe(model.skeleton, model.description), Done)
            self._open_recording()
            size = 0
            while isinstance(event := advance(self, size).event, NeedsWeights):
                size = put_weights(self, weights)
        if self._adapter:
            with self._adapter.weights() as weights:
                while isinstance(event, NeedsAdapter):
                    event = advance(self, put_weights(self, weights)).event

    def _open_recording(self) -> None:
        """The recording is kept for the next release. The TEE has sealed it, and judges it anew each time."""
        cache, digest = RecordingCache(self._home), self._model.digest
        with contextlib.suppress(InputError, TrustError):
            self.open(Recording.load(path := cache.hosted_path(digest)).data)
            mark_used(path)
            return
        with self._recorder as recorder:
            recording = record_skeleton(self._home, self, recorder, b"", RecordOptions(chain=0))
        self.open(recording.data)
        with contextlib.suppress(InputError):  # A full or read-only home only means recording again.
            cache.store_hosted(recording, self._path.name, digest)


def _for_owner(error: Exception) -> Failed:
    if isinstance(error, Error):
        return as_failed(error)
    return Failed("bug", f"loading failed with {type(error).__name__}; ask the host's operator for its log")
