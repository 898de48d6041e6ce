"""Defines `grt.Session`, which offers inference in the TEE through onnxruntime's interface.

A `Backend` runs the model, on this device or at a host. A session adds a lock for threads, and warnings. The
rest of onnxruntime's interface is built on `Session.run`, in `stand_in`.
"""

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from numpy.typing import ArrayLike

from gpushim.messages import DEFAULT_DRIVER
from gpushim.modes import DEFAULT_MODE
from grt.baselines.oracle import DEFAULT_TOLERANCE, Oracle
from grt.engine_build import SLOW_ENGINE
from grt.errors import InputError
from grt.home.folder import Home
from grt.inference.backend import Backend
from grt.inference.backend import Layer as Layer  # Programs import these three from here.
from grt.inference.backend import LayerRun as LayerRun
from grt.inference.backend import Timings as Timings
from grt.inference.explicit_recordings import RecordingSources
from grt.inference.local_backend import LocalBackend
from grt.inference.model_runner import ModelRunner
from grt.inference.record import record_options
from grt.inference.stand_in.interface import OnnxruntimeInterface
from grt.inference.stand_in.node_args import NodeArg as NodeArg  # Programs import it from here.
from grt.inference.stand_in.options import apply_session_options
from grt.model import Model, ModelSource
from grt.model.load.graph import OnnxGraph, read_graph
from grt.model.sealed_weights import SealedWeightsModel
from grt.recordings.model_source import has_sealed_weights, is_hosted, misplaced_options, name_of
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording
from grt.tee.client import LEFT_TO_NUMPY
from grt.tee.platforms import DEFAULT_PLATFORM
from grt.tensors.arrays import Array, as_array, require_known

_HOSTED_KEYWORDS = {"owner", "digest", "allow_unconfined", "pad"}
ONNXRUNTIME_KEYWORDS = {"path_or_bytes", "disabled_optimizers", "enable_fallback", "read_config_from_model"}


class Session(OnnxruntimeInterface):
    """A model in a TEE of its own or in a host's, with the interface of `onnxruntime.InferenceSession`.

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

    If `model` is the address of a `grt host`, such as "http://host:8471", the model that is hosted there runs
    for the party in $GRT_HOME. Its TEE, its owner and its recorder are checked before any input leaves. Its
    shapes, pins, bounds and state are as it was sealed, so only onnxruntime's arguments and these apply:

    - `owner` is the name of the known party that must own the model. Without it, any known party may.
    - `digest` is the start of the digest that the model's card must have, in at least 16 digits.
    - `allow_unconfined` accepts a TEE that lacks some of its confinement.
    - `pad` makes every run's inputs and outputs as long as the model's ranges allow, so that the host cannot
      tell their shapes from their lengths.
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
        owner: str | None = None,
        digest: str | None = None,
        allow_unconfined: bool = False,
        pad: bool = False,
        path_or_bytes: ModelSource | None = None,
        disabled_optimizers: object = None,
        enable_fallback: bool = True,
        read_config_from_model: bool = False,
    ) -> None:
        source = path_or_bytes if model is None else model
        if source is None or (model is not None and path_or_bytes is not None):
            raise InputError("give one model, as the first argument or as path_or_bytes=")
        _refuse_misplaced_keywords(locals(), is_hosted(source))
        if verify and state:
            raise InputError(
                "verify cannot follow state, which stays in the TEE; feed the state back yourself while you "
                "verify, or use `grt run --verify`"
            )
        if isinstance(sess_options, Recording | str | os.PathLike):
            raise InputError("the second argument is onnxruntime's options; give a recording as recording=")
        self.fallbacks: list[str] = []  # the jobs that the cuda engine has left to numpy so far, and why
        self._backend: Backend
        self._closed = False
        self._lock = threading.Lock()
        _sessions.add(self)
        if is_hosted(source):
            from grt.inference.hosted_backend import HostedBackend  # A local model needs none of its imports.

            self._backend = hosted = HostedBackend(source, owner, digest, allow_unconfined, pad)
            super().__init__(source, hosted.records, {}, sess_options, bool(enable_fallback))
            return
        options = record_options(mode, link, chain or 0, cold, inject_mispredictions, driver)
        pins = {name: as_array(name, value).copy() for name, value in (pin or {}).items()}
        oracle = Oracle(source, tolerance) if verify else None
        with contextlib.ExitStack() as on_failure:
            provider = on_failure.enter_context(
                RecordingProvider(Home.locate(), server, offline, engine, proxy, platform)
            )
            if provider.tee.engine.fallback:
                warnings.warn(SLOW_ENGINE, RuntimeWarning, stacklevel=2)
            graph = _read_model(source, sess_options)
            runner = ModelRunner(
                provider,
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
            self._backend = LocalBackend(provider, runner, oracle)
            super().__init__(source, graph, state or {}, sess_options, bool(enable_fallback))
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def last_report(self) -> Mapping[str, Any] | None:
        """The keys of `grt record --json` for the last recording that this session made, if any."""
        return self._backend.runner.last_report if isinstance(self._backend, LocalBackend) else None

    @property
    def last_errors(self) -> Mapping[str, float] | None:
        """With `verify`, each output's error in the last run."""
        return self._backend.last_errors if isinstance(self._backend, LocalBackend) else None

    @property
    def timings(self) -> Timings | None:
        """None until `run` or `run_layers` has been called."""
        return self._backend.timings

    def prepare(
        self,
        shapes: Mapping[str, Sequence[int | range]] | None = None,
        *,
        dims: Mapping[str, int | range] | None = None,
    ) -> None:
        """Records the model ahead for these shapes and dimensions, or ranges, unless that is cached."""
        with self._turn():
            self._local("prepare").prepare(shapes or {}, dims or {})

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
        known = self._backend.output_names
        if isinstance(output_names, str):
            raise InputError(
                f"give the outputs' names as a list, such as [{output_names!r}], or None for all"
            )
        require_known("output", output_names or (), known)
        with self._turn():
            outputs = self._backend.run(self._feeds(input_feed))
            self._after_run(outputs)
        return [outputs[name] for name in output_names or known]

    def reset_state(self, values: Mapping[str, ArrayLike] | None = None) -> None:
        """Makes the next run start from these values, by input name, and from zeros for other state."""
        with self._turn():
            self._backend.reset_state(values or {})

    def run_layers(
        self, input_feed: Mapping[str, ArrayLike] | None = None, stop: int | None = None
    ) -> LayerRun:
        """Runs and times the layers before layer `stop`, or all the layers that are left.

        With inputs, it starts at the first layer. Without them, it continues where the last call stopped.
        A layer is a submission, so open the session with `chain=1` to have a layer for each job.
        Only the thread that started an inference can continue it, and only until another inference starts.
        """
        with self._turn():
            local = self._local("run_layers")
            ran = local.run_layers(None if input_feed is None else self._feeds(input_feed), stop)
            names = local.output_names
            self._after_run(None if ran.outputs is None else dict(zip(names, ran.outputs, strict=True)))
        return ran

    def close(self) -> None:
        """Ends the TEE, which resets and scrubs its GPU. For a hosted model, it ends the connection."""
        with self._lock:
            self._closed = True
            self._backend.close()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise InputError("the session is closed; open a new one")
            yield

    def _local(self, method: str) -> LocalBackend:
        if not isinstance(self._backend, LocalBackend):
            raise InputError(
                f"a hosted model is recorded by its host and runs whole, so it has no {method}; call run"
            )
        return self._backend

    def _after_run(self, outputs: Mapping[str, Array] | None) -> None:
        """Profiles, warns and verifies. `outputs` is None if the inference has stopped half way."""
        backend = self._backend
        if self._profile and backend.timings:
            self._profile.add_run(backend.timings.run_seconds, backend.timings.kernel_seconds)
        if isinstance(backend, LocalBackend):
            if new := [job for job in backend.runner.tee.fallbacks if job not in self.fallbacks]:
                self.fallbacks += new
                warnings.warn(f"{LEFT_TO_NUMPY}: {'; '.join(new)}", RuntimeWarning, stacklevel=3)
            if outputs is not None:
                backend.verify(outputs)


def _refuse_misplaced_keywords(arguments: Mapping[str, object], hosted: bool) -> None:
    """Refuses each keyword of `Session` that is not at its default, and is for the other kind of model."""
    misplaced = [
        f"{name}="
        for name, default in (Session.__init__.__kwdefaults__ or {}).items()
        if name not in ONNXRUNTIME_KEYWORDS
        and (name in _HOSTED_KEYWORDS) != hosted
        and arguments[name] is not default
        and (default is None or arguments[name] != default)
    ]
    if misplaced:
        raise misplaced_options(misplaced, hosted)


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
