"""Defines `HostingTee`, the host's handle on the TEE that holds its model."""

import contextlib
import threading

from client_tee.protocol import commands
from client_tee.protocol.commands import Answer, Command, Done, HostLimits, Relay, Relayed
from client_tee.protocol.job_events import NeedsWeights
from gpushim.messages import Blame, Failed
from grt.errors import Error, InputError, TeeDied, TrustError
from grt.files import whole_file
from grt.home.folder import Home
from grt.recordings.recording import Recording, RecordOptions, record_skeleton
from grt.recordings.remote.endpoint import RecorderEndpoint
from grt.sealed.model_file import HostedFile
from grt.tee.client import Tee
from grt.tee.free_memory import require_room_for
from grt.tee.job_steps import advance

_WEIGHT_CHUNK = 4 << 20
_BLAME_BY_EXIT_CODE: dict[int, Blame] = {2: "input", 3: "trust", 4: "link", 5: "gpu"}


class HostingTee(Tee):
    """One thread may `relay` while another runs `load_model`. Their commands take turns."""

    def __init__(self, home: Home, model: HostedFile, limits: HostLimits, engine: str | None = None) -> None:
        super().__init__(home, engine)
        self._home = home
        self._model = model
        self._turn = threading.Lock()
        self.invoke(commands.BeginHosting(model.owner.key, model.digest, limits), Done)

    def exchange(self, command: Command) -> Answer:
        with self._turn:
            return super().exchange(command)

    def relay(self, news: Relay) -> Relayed:
        return self.invoke(news, Relayed)

    def load_model(self, recorder: RecorderEndpoint) -> None:
        """Records and loads the model, once the phase is "loading". After a failure it is "waiting" again."""
        try:
            require_room_for(self._model.stream_size())
            self.invoke(commands.Describe(self._model.skeleton, self._model.description), Done)
            self._open_recording(recorder)
            with self._model.weights() as weights:
                size = 0
                while isinstance(advance(self, size).event, NeedsWeights):
                    size = weights.readinto1(self.window[:_WEIGHT_CHUNK])
        except TeeDied:
            raise
        except Error as error:
            self.exchange(commands.GiveUpLoading(Failed(_BLAME_BY_EXIT_CODE[error.exit_code], str(error))))
            raise

    def _open_recording(self, recorder: RecorderEndpoint) -> None:
        """The recording is kept for the next release. The TEE has sealed it, and judges it anew each time."""
        path = self._home.folder / "hosted" / f"{self._model.digest}.recording"
        with contextlib.suppress(InputError, TrustError):
            self.open(Recording.load(path).data)
            return
        try:
            recording = record_skeleton(self._home, self, recorder, b"", RecordOptions(chain=0))
        finally:
            recorder.close()
        self.open(recording.data)
        with contextlib.suppress(InputError, OSError):  # A full or read-only home only means recording again.
            path.parent.mkdir(exist_ok=True)
            with whole_file(path) as file:
                file.write(recording.data)
