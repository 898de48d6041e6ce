"""Runs one model in a TEE. `grt.Session`, `grt run`, `grt replay` and `grt cache add` all work through this.

For each set of input shapes, the model is split into a skeleton and weights. The runner finds or makes a
recording of that skeleton, has the TEE load it with the weights, and replays it on the caller's inputs.
"""

import functools
import time
from collections.abc import Mapping, Sequence, Set
from types import MappingProxyType
from typing import Any

from numpy.typing import ArrayLike

from gpuspec.shaders import Shape
from grt.inference.explicit_recordings import ExplicitRecordings, RecordingSources, read_recordings
from grt.inference.progress import SILENT, ProgressListener
from grt.inference.state import State
from grt.model import Model, Split
from grt.model.inputs import conform
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording, RecordOptions
from grt.tensors.arrays import Array, as_array
from simgpu.engine.config import EngineConfig

_SPLITS_KEPT = 32
_EMPTY: Mapping[str, Any] = MappingProxyType({})


class ModelRunner:
    """A model that runs in the TEE of a `RecordingProvider`. Use it from one thread at a time.

    The caller opens and closes the provider, so that the TEE can boot while onnx is being imported.
    """

    def __init__(
        self,
        provider: RecordingProvider,
        model: Model,
        name: str,
        options: RecordOptions | None = None,
        *,
        any_chain: bool = False,
        recordings: RecordingSources | None = None,
        pins: Mapping[str, Array] = _EMPTY,
        shapes: Mapping[str, Shape] = _EMPTY,
        dims: Mapping[str, int] = _EMPTY,
        state: Mapping[str, str] = _EMPTY,
        progress: ProgressListener = SILENT,
    ) -> None:
        """Sets up a runner. With `recordings` it uses only those, and otherwise the cache and the recorder.

        New recordings are made with `options`, and the cache lists them under `name`. With `any_chain`, a
        cached one serves however many jobs its submissions have. `shapes` and `dims` apply to every run, on
        top of the shapes of its inputs. `state` maps outputs to the inputs that they become.
        """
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
        self._progress = progress
        # A cached method would make a reference cycle, and a dropped session's TEE would then linger.
        self._split_for = functools.lru_cache(_SPLITS_KEPT)(
            functools.partial(
                split_for_inputs, model, pins=pins, shapes=shapes, dims=dims, state_inputs=self.state.inputs
            )
        )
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

    def prepare(
        self, shapes: Mapping[str, Sequence[int]], dims: Mapping[str, int], must_cache: bool = False
    ) -> bool:
        """Records the model for these shapes unless that is cached, and returns whether it recorded.

        A failure to write the recording to the cache is an error only with `must_cache`.
        """
        split = self.model.split(shapes, dims, self._pins)
        recording = self._open_or_record(split)
        cache = self._provider.cache
        if recording and must_cache and not cache.path(split.skeleton, self._options).exists():
            cache.store(recording, self._name, split, self._options)
        return recording is not None

    def load(self, inputs: Mapping[str, ArrayLike]) -> tuple[Split, list[Array]]:
        """Makes the TEE ready for inputs of these shapes, recording the model first if necessary.

        Returns the model as it is split for them, and the inputs as `run` takes them.
        """
        feeds = {name: as_array(name, value) for name, value in inputs.items()}
        tee = self.tee = self._provider.tee
        state = self.state
        if self._explicit is None:
            recording = None
            shapes = [(name, array.shape) for name, array in (feeds | state.initial).items()]
            split = self._split_for(tuple(sorted(shapes)))
            arrays = conform(feeds, split, state.inputs)
        else:
            recording, split, arrays = self._explicit.choose(feeds)
        state.require_intact(split, tee)
        if tee.loaded is not split:
            self._load_split(split, recording)
        state.start(split, self.tee)
        return split, arrays

    def run(self, inputs: Sequence[Array], layers: range | None = None) -> dict[str, Array]:
        """Replays the loaded model, or only some layers of it, and returns the outputs that are not state."""
        return self.tee.run(inputs, layers)

    def _load_explicit(self, recordings: Sequence[Recording]) -> ExplicitRecordings:
        """Loads each recording in turn, so that one which does not fit the model is refused at once."""
        explicit = ExplicitRecordings(self.model, self._pins, self.state.inputs)
        self._progress.stage("loading the weights")
        for recording in recordings:
            started = time.perf_counter()
            split = explicit.add(recording, self.tee.open(recording.data))
            self.tee.load(split, self.state.io_maps(split))
            self.load_seconds = time.perf_counter() - started
        return explicit

    def _load_split(self, split: Split, recording: Recording | None) -> None:
        """Gives the TEE the weights, and `recording` or else one from the cache or the recorder."""
        io_maps = self.state.io_maps(split)  # first, so that nothing is recorded for state that cannot work
        if recording is None:
            self._progress.stage("waiting for the recorder")
            self._open_or_record(split)
        self._progress.stage("loading the weights")
        started = time.perf_counter()
        if recording is not None:
            self.tee.open(recording.data)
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


def split_for_inputs(
    model: Model,
    input_shapes: Sequence[tuple[str, Shape]],
    *,
    pins: Mapping[str, Array],
    shapes: Mapping[str, Shape],
    dims: Mapping[str, int],
    state_inputs: Set[str] = frozenset(),
) -> Split:
    """Splits a model for the names and shapes of the inputs at hand, which `shapes` overrides.

    An input that is missing is refused, unless it is pinned or state.
    """
    unpinned = {name: shape for name, shape in input_shapes if name not in pins}
    model.require_inputs(unpinned.keys() | pins.keys() | state_inputs)
    return model.split({**unpinned, **shapes}, dims, pins)
