"""Defines `grt.Session`, which offers inference in the TEE through onnxruntime's interface.

`ModelRunner` does the recording, loading and running, as it does for the command line. A session adds
what a long-lived program needs: a lock for threads, a new TEE if one dies, and warnings. The rest of
onnxruntime's interface is built on `Session.run`, in `stand_in`.
"""

import contextlib
import os
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from gpushim.messages import DEFAULT_DRIVER
from gpushim.modes import DEFAULT_MODE
from grt.baselines.oracle import DEFAULT_TOLERANCE, Oracle
from grt.engine_build import SLOW_ENGINE
from grt.errors import InputError, TeeDied
from grt.home.folder import Home
from grt.inference.explicit_recordings import RecordingSources
from grt.inference.model_runner import ModelRunner
from grt.inference.record import record_options
from grt.inference.stand_in.interface import OnnxruntimeInterface
from grt.inference.stand_in.node_args import NodeArg as NodeArg  # Programs import it from here.
from grt.inference.stand_in.options import apply_session_options
from grt.model import Model, ModelSource
from grt.model.load.graph import OnnxGraph, read_graph
from grt.model.sealed_weights import SealedWeightsModel
from grt.recordings.model_source import has_sealed_weights, name_of
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording
from grt.tee.client import LEFT_TO_NUMPY
from grt.tee.platforms import DEFAULT_PLATFORM
from grt.tensors.arrays import Array, as_array


class Layer(NamedTuple):
    """A layer that has run. A layer is one submission of jobs to the GPU."""

    number: int  # counted from 0
    label: str  # the operators that it computes
    seconds: float


class LayerRun(NamedTuple):
    """The result of `Session.run_layers`."""

    layers: list[Layer]  # those that ran in this call
    outputs: list[Array] | None  # None until the last layer has run


class Timings(NamedTuple):
    """The times of a session's last load and last run, as `grt run --json` reports them."""

    load_seconds: float  # loading the weights, and verifying the recording if it was given as `recording`
    run_seconds: float  # from the inputs going in to the outputs coming out
    kernel_seconds: float  # the part of the run that was spent in the engine
    engine: str  # "cpu", "numpy" or "cuda"


class Session(OnnxruntimeInterface):
    """A model in a TEE of its own, with the interface of `onnxruntime.InferenceSession`.

    The first run records the model for its inputs' shapes, and the home's cache keeps the recording. Once
    shapes vary, the session records for generous ranges of them, and again only if those are outgrown.
    Threads may share a session, and take turns. Use it in a `with` block, or call `close`.

    - `model` may be the path of a file from `grt.seal_weights`. Its shapes, pins and bounds are then fixed,
      `verify` is refused, and of `sess_options` only `enable_profiling` has an effect.
    - `path_or_bytes` is onnxruntime's name for `model`.
    - `sess_options` are onnxruntime's. Overrides of free dimensions and `enable_profiling` are honoured,
      added initializers are refused, and the rest is ignored.
    - `providers`, `provider_options`, `disabled_optimizers`, `enable_fallback` and `read_config_from_model`
      are onnxruntime's too, and change no run.
    - `recording` gives one or several recordings. The session then runs only those.
    - `offline` forbids recording, so only shapes that are already cached can run.
    - `shapes` and `dims` give the ranges ahead, as for `grt.record`. A size outside them is then refused.
    - `bounds` limit sizes and loops that depend on data, as for `grt.record`. The session raises a bound
      that a run exceeds, and records again.
    - `seed` makes the model's random numbers repeatable. Without it, the TEE draws a secret seed.
    - `pin` fixes the values of inputs on which the model's structure depends. The recorder sees them.
    - `state` maps outputs to the inputs that they become in the next run. Those tensors stay in the TEE,
      and start as zeros or as `reset_state` says.
    - `verify` repeats every run in onnxruntime, outside the TEE. It raises `GpuError` if an output's error,
      relative to its largest value, is above `tolerance`. It cannot be used with `state`.
    - `engine` chooses what computes for the GPU: "cpu", "numpy" or "cuda".
    - `platform` chooses the TEE: "process", or "optee" for OP-TEE under QEMU, which boots once. That one
      cannot record, so a process TEE makes any recording that is missing.
    - `chain` is the number of GPU jobs in each submission, or 0 for all of them. Without it, any cached
      recording serves, and a new one has all its jobs in one submission, which is fastest.
    - `server`, `proxy`, `mode`, `link`, `cold`, `inject_mispredictions` and `driver` say how to record, as
      they do for `grt.record`.
    """

    def __init__(
        self,
        model: ModelSource | None = None,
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
        cold: bool = False,
        inject_mispredictions: int = 0,
        driver: str = DEFAULT_DRIVER,
        shapes: Mapping[str, Sequence[int | range]] | None = None,
        dims: Mapping[str, int | range] | None = None,
        bounds: Mapping[str, int] | None = None,
        seed: int | None = None,
        verify: bool = False,
        tolerance: float = DEFAULT_TOLERANCE,
        platform: str = DEFAULT_PLATFORM,
        path_or_bytes: ModelSource | None = None,
        disabled_optimizers: object = None,
        enable_fallback: bool = True,
        read_config_from_model: bool = False,
    ) -> None:
        source = path_or_bytes if model is None else model
        if source is None or (model is not None and path_or_bytes is not None):
            raise InputError("give one model, as the first argument or as path_or_bytes=")
        if verify and state:
            raise InputError(
                "verify cannot follow state, which stays in the TEE; feed the state back yourself while you "
                "verify, or use `grt run --verify`"
            )
        if isinstance(sess_options, Recording | str | os.PathLike):
            raise InputError("the second argument is onnxruntime's options; give a recording as recording=")
        options = record_options(mode, link, chain or 0, cold, inject_mispredictions, driver)
        pins = {name: as_array(name, value).copy() for name, value in (pin or {}).items()}
        self.fallbacks: list[str] = []  # the jobs that the cuda engine has left to numpy so far, and why
        self.timings: Timings | None = None  # None until `run` or `run_layers` has been called
        self.last_errors: Mapping[str, float] | None = None  # with `verify`, each output's in the last run
        self._oracle = Oracle(source, tolerance) if verify else None
        self._unverified: dict[str, Array] = {}  # with `verify`, the inputs of the inference under way
        self._next_layer = 0  # of an inference that `run_layers` has left unfinished
        self._starter: threading.Thread | None = None  # the thread that started that inference
        self._closed = False
        self._lock = threading.Lock()
        _sessions.add(self)
        with contextlib.ExitStack() as on_failure:
            self._provider = on_failure.enter_context(
                RecordingProvider(Home.locate(), server, offline, engine, proxy, platform)
            )
            if self._provider.tee.engine.fallback:
                warnings.warn(SLOW_ENGINE, RuntimeWarning, stacklevel=2)
            graph = _read_model(source, sess_options)
            self._runner = ModelRunner(
                self._provider,
                Model(graph) if isinstance(graph, OnnxGraph) else graph,
                name_of(source),
                options,
                any_chain=chain is None,
                recordings=recording,
                pins=pins,
                shapes=shapes or {},
                dims=dims or {},
                bounds=bounds or {},
                seed=seed,
                state=state or {},
            )
            super().__init__(source, graph, state or {}, sess_options, bool(enable_fallback))
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def last_report(self) -> Mapping[str, Any] | None:
        """The keys of `grt record --json` for the last recording that this session made, if any."""
        return self._runner.last_report

    def prepare(
        self,
        shapes: Mapping[str, Sequence[int | range]] | None = None,
        *,
        dims: Mapping[str, int | range] | None = None,
    ) -> None:
        """Records the model ahead for these shapes and dimensions, or ranges, unless that is cached."""
        with self._turn():
            self._runner.prepare(shapes or {}, dims or {})

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: object = None,
    ) -> list[Array]:
        """Runs the model, and returns the named outputs in that order, or with None all of `get_outputs`.

        An input is an array, an `OrtValue` or a list. A list is converted to the input's type, and is refused
        if that would do more than round its floats. `run_options` are onnxruntime's: a run is refused if
        they set `terminate` or activate an adapter, and the rest is ignored.
        """
        if run_options is not None:
            self._check_run_options(run_options)
        known = [info.name for info in self._runner.outputs]
        if isinstance(output_names, str):
            raise InputError(
                f"give the outputs' names as a list, such as [{output_names!r}], or None for all"
            )
        for name in output_names or ():
            if name not in known:
                raise InputError(f"the model has no output {name!r}; it has {', '.join(known)}")
        with self._turn():
            try:
                outputs = self._timed_run(self._load(input_feed))
            except TeeDied:  # It may have died unnoticed before this call, so a new one gets a try.
                outputs = self._timed_run(self._load(input_feed))
            self._warn_of_new_fallbacks()
            self._verify(outputs)
        return [outputs[name] for name in output_names or known]

    def reset_state(self, values: Mapping[str, ArrayLike] | None = None) -> None:
        """Makes the next run start from these values, by input name, and from zeros for other state."""
        with self._turn():
            self._runner.state.reset(values or {})

    def run_layers(
        self, input_feed: Mapping[str, ArrayLike] | None = None, stop: int | None = None
    ) -> LayerRun:
        """Runs and times the layers before layer `stop`, or all the layers that are left.

        With inputs, it starts at the first layer. Without them, it continues where the last call stopped.
        A layer is a submission, so open the session with `chain=1` to have a layer for each job.
        Only the thread that started an inference can continue it, and only until another inference starts.
        """
        runner = self._runner
        with self._turn(resuming=input_feed is None):
            inputs = []
            if input_feed is not None:
                inputs = self._load(input_feed)
                self._starter = threading.current_thread()
            elif not (self._next_layer and runner.tee.loaded):
                raise InputError("no inference is half way; give the inputs to start one")
            elif self._starter is not threading.current_thread():
                raise InputError("the unfinished inference is another thread's; give each thread a session")
            tee = runner.tee
            start = self._next_layer
            count = len(tee.layers)
            if stop is not None and not (isinstance(stop, int | np.integer) and start < stop <= count):
                raise InputError(f"stop must be an integer from {start + 1} to {count}, not {stop!r}")
            numbers = range(start, stop or count)
            self._next_layer = 0  # A run that fails cannot be continued.
            outputs = self._timed_run(inputs, numbers)
            self._warn_of_new_fallbacks()
            layers = [
                Layer(number, tee.layers[number], seconds)
                for number, seconds in zip(numbers, tee.layer_seconds, strict=True)
            ]
            if numbers.stop < count:
                self._next_layer = numbers.stop
                return LayerRun(layers, None)
            self._verify(outputs)
        return LayerRun(layers, [outputs[info.name] for info in runner.outputs])

    def close(self) -> None:
        """Ends the TEE, which resets and scrubs its GPU."""
        with self._lock:
            self._closed = True
            self._provider.close()

    @contextlib.contextmanager
    def _turn(self, resuming: bool = False) -> Iterator[None]:
        """Holds the session's lock, and drops any unfinished inference unless the caller is resuming it."""
        with self._lock:
            if self._closed:
                raise InputError("the session is closed; open a new one")
            if not resuming:
                self._next_layer = 0
            yield

    def _load(self, input_feed: Mapping[str, ArrayLike]) -> list[Array]:
        """Makes the TEE ready for these inputs, and returns them as the GPU takes them."""
        split, inputs = self._runner.load(self._feeds(input_feed))
        if self._oracle:
            copies = {info.name: array.copy() for info, array in zip(split.inputs, inputs, strict=True)}
            self._unverified = {**copies, **split.pins}
        return inputs

    def _verify(self, outputs: Mapping[str, Array]) -> None:
        if self._oracle:
            self.last_errors = None
            self.last_errors = self._oracle.compare(self._unverified, outputs)

    def _timed_run(self, inputs: Sequence[Array], layers: range | None = None) -> dict[str, Array]:
        runner = self._runner
        started = time.perf_counter()
        outputs = runner.run(inputs, layers)
        seconds = time.perf_counter() - started
        self.timings = Timings(runner.load_seconds, seconds, runner.kernel_seconds, runner.engine.name)
        if self._profile:
            self._profile.add_run(seconds, runner.kernel_seconds)
        return outputs

    def _warn_of_new_fallbacks(self) -> None:
        if new := [job for job in self._runner.tee.fallbacks if job not in self.fallbacks]:
            self.fallbacks += new
            warnings.warn(f"{LEFT_TO_NUMPY}: {'; '.join(new)}", RuntimeWarning, stacklevel=3)


def _read_model(source: ModelSource, sess_options: object) -> OnnxGraph | SealedWeightsModel:
    if has_sealed_weights(source):
        return SealedWeightsModel(source)
    graph = read_graph(source)
    # `Model` refuses obstacles, with a better reason than onnxruntime's.
    return graph if graph.obstacles else apply_session_options(graph, sess_options)


def _replace_locks() -> None:
    """Gives each session a new lock in a forked child, where the thread that held the old one is gone."""
    for session in _sessions:
        session._lock = threading.Lock()


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
os.register_at_fork(after_in_child=_replace_locks)
