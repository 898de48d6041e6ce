"""Runs one model in a TEE. `grt.Session`, `grt run`, `grt replay` and `grt cache add` all work through this.

For the inputs' shapes, or for ranges of them, the model is split into a skeleton and weights. The runner
finds or makes a recording of that skeleton, has the TEE load it with the weights, and replays it on the
caller's inputs.
"""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from client_tee.protocol.commands import IoMap
from gpuspec.shaders import Shape
from grt.errors import BoundExceeded, InputError, LinkError, SizeRefused
from grt.inference.explicit_recordings import ExplicitRecordings, RecordingSources, read_recordings
from grt.inference.progress import SILENT, ProgressListener
from grt.inference.split_choice import SplitChooser, SplitRequest
from grt.inference.state import State
from grt.model import Split, SplittableModel
from grt.model.inputs import conform
from grt.model.load.input_shapes import Dims, Shapes
from grt.model.model import NOTHING
from grt.model.sealed_weights import SealedWeightsModel
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording, RecordOptions
from grt.tensors.arrays import Array, as_array
from simgpu.engine.config import EngineConfig

MAX_SEED = (1 << 63) - 1


class ModelRunner:
    """A model that runs in the TEE of a `RecordingProvider`. Use it from one thread at a time.

    The caller opens and closes the provider, so that the TEE can boot while onnx is being imported.
    """

    def __init__(
        self,
        provider: RecordingProvider,
        model: SplittableModel,
        name: str,
        options: RecordOptions | None = None,
        *,
        any_chain: bool = False,
        recordings: RecordingSources | None = None,
        pins: Mapping[str, Array] = NOTHING,
        shapes: Shapes = NOTHING,
        dims: Dims = NOTHING,
        bounds: Mapping[str, int] = NOTHING,
        seed: int | None = None,
        state: Mapping[str, str] = NOTHING,
        progress: ProgressListener = SILENT,
    ) -> None:
        """Sets up a runner. With `recordings` it uses only those, and otherwise the cache and the recorder.

        New recordings are made with `options`, and the cache lists them under `name`. With `any_chain`, a
        cached one serves however many jobs its submissions have. `shapes` and `dims` apply to every run, on
        top of the shapes of its inputs. `state` maps outputs to the inputs that they become. With a
        `seed`, the model's random numbers are the same whenever the runs are.
        """
        if seed is not None and not (type(seed) is int and 0 <= seed <= MAX_SEED):
            raise InputError(f"the seed must be an integer from 0 to {MAX_SEED}, not {seed!r}")
        if recordings is not None and (shapes or dims or bounds):
            raise InputError("a recording has its own shapes and bounds; leave those out, or the recording")
        if isinstance(model, SealedWeightsModel):  # Its one split decides, so the rest need only fit that.
            model.split(shapes, dims, pins, bounds=bounds)
            pins, shapes, dims = model.pins, NOTHING, NOTHING
        self.model = model
        self.state = State(model, state)
        self.outputs = [info for info in model.outputs if info.name not in self.state.feedback]
        self.tee = provider.tee  # each `load` replaces one that has died
        self.load_seconds = 0.0  # of the last time that the TEE was given the model
        self.last_report: Mapping[str, Any] | None = None  # of the last recording that this runner made
        self._provider = provider
        self._name = name
        self._options = options or RecordOptions()
        self._any_chain = any_chain
        self._pins = pins
        self._requests_shapes = bool(shapes or dims)
        self._progress = progress
        self._seed = seed
        self._runs = 0
        self._feeds: Mapping[str, Array] = {}  # of the last `load`
        self._shapes: Mapping[str, Shape] | None = None  # theirs and the state's, while their split is loaded
        request = SplitRequest(pins, shapes, dims, bounds)
        self._chooser = SplitChooser(model, request, self.state.inputs, provider.cache)
        self._explicit = None if recordings is None else self._load_explicit(read_recordings(recordings))

    @property
    def engine(self) -> EngineConfig:
        return self.tee.engine

    @property
    def kernel_seconds(self) -> float:
        """Returns the part of the last run that was spent in the engine."""
        return self.tee.kernel_seconds

    def required_inputs(self) -> list[str]:
        """Returns the names of the inputs that each run must supply: those neither pinned nor state."""
        supplied = self._pins.keys() | self.state.inputs
        if self._explicit:
            supplied |= self._explicit.pinned_inputs()
        return [info.name for info in self.model.inputs if info.name not in supplied]

    def prepare(self, shapes: Shapes, dims: Dims, must_cache: bool = False) -> bool:
        """Records the model for these shapes or ranges unless that is cached. Returns whether it recorded.

        A failure to write the recording to the cache is an error only with `must_cache`.
        """
        split = self._chooser.split(shapes, dims)
        with self._provider.tees.sparing_current():
            recording = self._open_or_record(split)
        self.tee = self._provider.tee
        self._chooser.keep(split)
        cache = self._provider.cache
        if recording and must_cache and not cache.path(split.skeleton, self._options).exists():
            cache.store(recording, self._name, split, self._options)
        return recording is not None

    def load(self, inputs: Mapping[str, ArrayLike]) -> tuple[Split, list[Array]]:
        """Makes the TEE ready for inputs of these shapes, recording the model first if necessary.

        Returns the model as it is split for them, and the inputs as `run` takes them.
        """
        feeds = self._feeds = {name: as_array(name, value) for name, value in inputs.items()}
        tee = self.tee = self._provider.tee
        state, split = self.state, tee.loaded
        shapes = {name: array.shape for name, array in feeds.items() if name not in self._pins} | state.shapes
        if self._requests_shapes and state.inputs - shapes.keys():
            # Zeros follow the request, even if a wider recording serves it.
            zeros = state.initial_values(self._chooser.requested_split(shapes), shapes)
            shapes = {name: array.shape for name, array in zeros.items()} | shapes
        if self._explicit:
            recording, split, arrays = self._explicit.choose(feeds, shapes, split)
            state.require_intact(tee, keeps_split=split is tee.loaded)
            if split is not tee.loaded:
                self._use_explicit(recording, split)
        elif split and (shapes == self._shapes or self._chooser.serves(split, shapes)):
            state.require_intact(tee, keeps_split=True)
            arrays = conform(feeds, split, state.inputs)
            if shapes != self._shapes and not state.is_live:  # Only a first run's shapes choose a split.
                self._chooser.note(shapes)
        else:
            split, arrays = self._load_for(feeds, shapes)
        self._shapes = shapes
        state.start(split, self.tee, shapes)
        return split, arrays

    def run(self, inputs: Sequence[Array], layers: range | None = None) -> dict[str, Array]:
        """Replays the loaded model, or only some layers of it, and returns the outputs that are not state.

        If another recording could take a size that this one refuses, a whole run goes on with that one.
        """
        needed: dict[str, int] = {}
        while True:
            try:
                outputs = self.tee.run(inputs, layers, seed=(self._seed, self._runs))
                break
            except SizeRefused as refusal:
                if layers is not None:
                    raise
                if self._explicit:
                    self._load_roomier(self._explicit, refusal, needed)
                else:
                    self._load_another(refusal)
        if layers is None or layers.stop == len(self.tee.layers):
            self._runs += 1
            self.state.note_run(self.tee)
        return outputs

    def _load_another(self, refusal: SizeRefused) -> None:
        """Loads a split with a higher bound, or one without ranges. Raises `refusal` if neither can help."""
        split, shapes = self.tee.loaded, self._shapes
        if not split or shapes is None or split.sealed:
            raise refusal
        try:
            if isinstance(refusal, BoundExceeded):
                with self._chooser.raising_bound(refusal, shapes):
                    self._load_again()
                return
            if self._chooser.avoid_ranges(split, shapes):
                self._load_again()
                return
        except (LinkError, InputError) as error:
            if isinstance(refusal, BoundExceeded) and not self._provider.offline:
                raise type(error)(f"{refusal}. That failed here: {error}") from None
        raise refusal

    def _load_roomier(
        self, explicit: ExplicitRecordings, refusal: SizeRefused, needed: dict[str, int]
    ) -> None:
        """Loads a named recording with room for all that this run has `needed`, or raises `refusal`."""
        if not isinstance(refusal, BoundExceeded) or self._shapes is None:
            raise refusal
        needed[refusal.name] = refusal.needed
        if not (roomier := explicit.with_room(needed, self._feeds, self._shapes)):
            raise refusal
        self.state.save(self.tee)
        self._use_explicit(*roomier)
        self.load(self._feeds)

    def _load_again(self) -> None:
        """Chooses a split anew for the last inputs, and carries the state over."""
        self.state.save(self.tee)
        self._shapes = None
        self.load(self._feeds)

    def _load_for(self, feeds: Mapping[str, Array], shapes: Mapping[str, Shape]) -> tuple[Split, list[Array]]:
        """Loads the best split for these shapes whose recording is cached or can be made."""
        provider, state = self._provider, self.state
        state.require_intact(self.tee, keeps_split=False)
        online = not provider.offline
        self._shapes = None
        candidates = self._chooser.candidates(shapes, lambda: online, provider.tees.skeletons_aside())
        for split, may_record, is_last in candidates:
            arrays = conform(feeds, split, state.inputs)
            try:
                io_maps = state.io_maps(split)  # It refuses unfit state before anything is recorded.
                resumed = self._resume(split)
                if not (resumed or self._open(split, may_record and (online or is_last), online)):
                    continue
            except (LinkError, InputError) as error:
                if isinstance(error, LinkError):
                    online = False
                    self._chooser.note_link_failure()
                asked = self._chooser.requested_split(shapes)
                if is_last or (isinstance(error, LinkError) and not self._is_cached(asked)):
                    raise
                continue
            if not resumed:
                self._load_opened(split, io_maps)
                provider.tees.close_unneeded(partial(self._chooser.supersedes, split))
                self._chooser.keep(split)
            self._chooser.note(shapes)
            return resumed or split, arrays
        raise RuntimeError("the last candidate neither loaded nor failed")

    def _resume(self, split: Split) -> Split | None:
        """Goes back to a TEE that still holds this split or an equal one. Returns the one that it holds."""
        resumed = self._provider.tees.resume(split.skeleton)
        self.tee = self._provider.tee
        return resumed

    def _open(self, split: Split, may_record: bool, online: bool) -> bool:
        """Opens a recording of `split`, and returns whether there is one. The loaded model may be kept."""
        provider, loaded = self._provider, self.tee.loaded
        is_available = self._is_cached(split) or (may_record and not provider.offline)
        if is_available and loaded and not self._chooser.supersedes(split, loaded):
            self._set_aside()
        if not may_record:
            return provider.open_cached(split, self._options, self._any_chain or not online)
        self._progress.stage("waiting for the recorder")
        self._open_or_record(split)
        return True

    def _set_aside(self) -> None:
        self._provider.tees.set_aside()
        self.tee = self._provider.tee

    def _is_cached(self, split: Split) -> bool:
        return bool(self._provider.cache.any_for(split.skeleton, self._options.driver))

    def _load_explicit(self, recordings: Sequence[Recording]) -> ExplicitRecordings:
        """Loads each recording in turn, so that one which does not fit the model is refused at once."""
        explicit = ExplicitRecordings(self.model, self._pins, self.state.inputs)
        self._progress.stage("loading the weights")
        for recording in recordings:
            self._set_aside()
            started = time.perf_counter()
            split = explicit.add(recording, self.tee.open(recording.data))
            self.tee.load(split, self.state.io_maps(split))
            self.load_seconds = time.perf_counter() - started
        return explicit

    def _use_explicit(self, recording: Recording, split: Split) -> None:
        if self._resume(split):
            return
        io_maps = self.state.io_maps(split)
        self._set_aside()
        started = time.perf_counter()
        self.tee.open(recording.data)
        self._load_opened(split, io_maps)
        self.load_seconds = time.perf_counter() - started

    def _load_opened(self, split: Split, io_maps: Sequence[IoMap]) -> None:
        """Gives the TEE the weights for the recording that it has open."""
        self._progress.stage("loading the weights")
        started = time.perf_counter()
        self.tee.load(split, io_maps)
        self.load_seconds = time.perf_counter() - started

    def _open_or_record(self, split: Split) -> Recording | None:
        recording = self._provider.open_or_record(
            self.model, self._name, split, self._options, self._progress.recorded, self._any_chain
        )
        self.tee = self._provider.tee
        if recording:
            self.last_report = recording.report
        return recording
