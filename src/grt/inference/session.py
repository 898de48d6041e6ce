"""Inference inside the TEE, behind the interface of `onnxruntime.InferenceSession`."""

import contextlib
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpushim.modes import DEFAULT_MODE
from grt.errors import InputError, TeeDied
from grt.home.folder import Home
from grt.inference.explicit_recordings import ExplicitRecordings, RecordingSources
from grt.inference.state import State
from grt.model import Metadata, Model, ModelSource, Split, ValueInfo
from grt.model.inputs import conform
from grt.recordings.model_source import name_of
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording, RecordOptions
from grt.recordings.remote.link_emulator import Link
from grt.tee.client import LEFT_TO_NUMPY, Tee
from grt.tee.engine_build import SLOW_ENGINE
from grt.tensors.arrays import as_array

_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double"}
_SPLITS_KEPT = 32

_Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class NodeArg(NamedTuple):
    """An input or an output, described as onnxruntime does."""

    name: str
    type: str
    shape: list[int | str | None]


class Layer(NamedTuple):
    number: int
    label: str  # the operators that it computes
    seconds: float


class LayerRun(NamedTuple):
    layers: list[Layer]
    outputs: list[NDArray[Any]] | None  # once the last layer has run


class Session:
    """A model in a TEE of its own. Threads may share it, and take turns.

    Each new set of input shapes is recorded at `server` and kept in the home; if `offline`, only what is
    kept there can run. With `recording`, one or several, the session uses just those. `pin` fixes inputs
    on which the model's structure depends. Without `chain`, any kept recording serves, and a new one has all
    its jobs in one submission, which is fastest. `state` maps outputs to the inputs that they become for the
    next run; those stay in the TEE, and start as zeros. onnxruntime's options and providers are ignored.
    """

    def __init__(
        self,
        model: ModelSource,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        *,
        server: str | None = None,
        recording: RecordingSources | None = None,
        pin: Mapping[str, ArrayLike] | None = None,
        offline: bool = False,
        mode: str = DEFAULT_MODE,
        link: str | None = None,
        chain: int | None = None,
        engine: str | None = None,
        proxy: str | None = None,
        state: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(sess_options, Recording | str | os.PathLike):
            raise InputError("the second argument is onnxruntime's options; give a recording as recording=")
        self._options = RecordOptions(mode, Link.parse(link) if link else None, chain or 0)
        self._any_chain = chain is None
        self._next_layer = 0  # of an inference that `run_layers` has left half way
        self._starter: threading.Thread | None = None  # of that inference
        self._name = name_of(model)
        self._pins = {name: as_array(name, value).copy() for name, value in (pin or {}).items()}
        self._lock = threading.Lock()
        _sessions.add(self)
        self._closed = False
        self.fallbacks: list[str] = []  # the jobs that the cuda engine has left to numpy so far, and why
        with contextlib.ExitStack() as on_failure:
            self._device = on_failure.enter_context(
                RecordingProvider(Home.locate(), server, offline, engine, proxy)
            )
            if self._device.tee.engine.fallback:
                warnings.warn(SLOW_ENGINE, RuntimeWarning, stacklevel=2)
            self._model = Model.load(model)
            self._state = State(self._model, state or {})
            self._outputs = [port for port in self._model.outputs if port.name not in self._state.feedback]
            self._split_for = functools.lru_cache(_SPLITS_KEPT)(
                functools.partial(_split, self._model, self._pins, self._state.inputs)
            )
            self._given = None
            if recording is not None:
                self._given = ExplicitRecordings(
                    recording, self._model, self._pins, self._state, self._device.tee
                )
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self._model.inputs if port.name not in self._state.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self._outputs]

    def get_modelmeta(self) -> Metadata:
        return self._model.metadata

    def get_providers(self) -> list[str]:
        """Code that is written for onnxruntime looks for this one before it feeds arrays from the host."""
        return ["CPUExecutionProvider"]

    def prepare(
        self, shapes: Mapping[str, Sequence[int]] | None = None, *, dims: Mapping[str, int] | None = None
    ) -> None:
        """Records for these shapes ahead of need, unless that is cached."""
        split = self._model.split(shapes or {}, dims or {}, self._pins)
        with self._turn():
            self._open_or_record(split)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: object = None,
    ) -> list[NDArray[Any]]:
        """The named outputs, or all of them."""
        known = [port.name for port in self._outputs]
        if isinstance(output_names, str):
            raise InputError(
                f"give the outputs' names as a list, such as [{output_names!r}], or None for all"
            )
        for name in output_names or ():
            if name not in known:
                raise InputError(f"the model has no output {name!r}; it has {', '.join(known)}")
        with self._turn():
            try:
                outputs = self._infer(input_feed)
            except TeeDied:  # perhaps before this call, unnoticed
                outputs = self._infer(input_feed)
            self._warn_of_new_fallbacks()
        return [outputs[name] for name in output_names or known]

    def reset_state(self, values: Mapping[str, ArrayLike] | None = None) -> None:
        """The next run starts from these values, by input name, and from zeros for the rest."""
        with self._turn():
            self._state.reset(values or {})

    def run_layers(
        self, input_feed: Mapping[str, ArrayLike] | None = None, stop: int | None = None
    ) -> LayerRun:
        """Runs and times the layers before `stop`, or all that are left.

        With inputs it starts at the first, and without them it goes on from where the last call stopped.
        A layer is a submission, so open the session with `chain=1` to have one for each job.
        Only the thread that started an inference can go on with it, and only until another one starts.
        """
        with self._turn(resuming=input_feed is None):
            tee = self._device.tee
            inputs = []
            if input_feed is not None:
                inputs, self._starter = self._load_for(input_feed, tee), threading.current_thread()
            elif not (self._next_layer and tee.loaded):
                raise InputError("no inference is half way; give the inputs to start one")
            elif self._starter is not threading.current_thread():
                raise InputError("the inference that is half way is another thread's; give each a session")
            start, count = self._next_layer, len(tee.layers)
            if stop is not None and not (isinstance(stop, int | np.integer) and start < stop <= count):
                raise InputError(
                    f"stop={stop!r} is not from {start + 1} to {count}, the layers that are left"
                )
            numbers, self._next_layer = range(start, stop or count), 0
            outputs = tee.run(inputs, numbers)
            self._warn_of_new_fallbacks()
            layers = list(map(Layer, numbers, tee.layers[start:], tee.layer_seconds))
            if numbers.stop < count:
                self._next_layer = numbers.stop
                return LayerRun(layers, None)
        return LayerRun(layers, [outputs[port.name] for port in self._outputs])

    def close(self) -> None:
        """Ends the TEE, which resets and scrubs its GPU."""
        with self._lock:
            self._closed = True
            self._device.close()

    @contextlib.contextmanager
    def _turn(self, resuming: bool = False) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise InputError("the session is closed; open a new one")
            if not resuming:
                self._next_layer = 0
            yield

    def _infer(self, input_feed: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        tee = self._device.tee
        return tee.run(self._load_for(input_feed, tee))

    def _warn_of_new_fallbacks(self) -> None:
        if new := [job for job in self._device.tee.fallbacks if job not in self.fallbacks]:
            self.fallbacks += new
            warnings.warn(f"{LEFT_TO_NUMPY}: {'; '.join(new)}", RuntimeWarning, stacklevel=3)

    def _open_or_record(self, split: Split) -> None:
        self._device.open_or_record(self._model, self._name, split, self._options, any_chain=self._any_chain)

    def _load_for(self, input_feed: Mapping[str, ArrayLike], tee: Tee) -> list[NDArray[Any]]:
        """Returns the inputs as the loaded model takes them."""
        if not isinstance(input_feed, Mapping):
            raise InputError("give the inputs as a dictionary of arrays by name")
        feeds = {name: as_array(name, value) for name, value in input_feed.items()}
        state = self._state
        if self._given is None:
            recording = None
            shapes = ((name, array.shape) for name, array in (feeds | state.initial).items())
            split = self._split_for(tuple(sorted(shapes)))
            inputs = conform(feeds, split, state.inputs)
        else:
            recording, split, inputs = self._given.choose(feeds)
        state.require_intact(split, tee)
        if tee.loaded is not split:
            io_maps = state.io_maps(split)
            if recording:
                tee.open(recording.data)
            else:
                self._open_or_record(split)
            tee.load(split, io_maps)
        state.start(split, tee)
        return inputs


def _unlock_all() -> None:
    """A fork has only the thread that made it, so no other would ever end its turn."""
    for session in _sessions:
        session._lock = threading.Lock()


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unlock_all)


def _split(model: Model, pins: Mapping[str, NDArray[Any]], held: Set[str], shapes: _Shapes) -> Split:
    given = {name: shape for name, shape in shapes if name not in pins}
    model.require_inputs(given.keys() | pins.keys() | held)
    return model.split(given, {}, pins)


def _describe(port: ValueInfo) -> NodeArg:
    kind = _ONNX_TYPE_NAMES.get(port.dtype, port.dtype)
    return NodeArg(port.name, f"tensor({kind})", list(port.shape or ()))
