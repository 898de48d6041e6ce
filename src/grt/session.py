"""Inference inside the TEE, behind the interface of `onnxruntime.InferenceSession`."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpushim.modes import DEFAULT_MODE
from grt.cache import open_or_record
from grt.errors import InputError
from grt.files import StrPath
from grt.home import Home
from grt.link import Link
from grt.model import Model, ModelSource, Port, Split
from grt.recorders import server_url
from grt.recording import Recording, RecordOptions
from grt.tee import Tee
from grt.tensors import as_array, conform

_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double"}


class NodeArg(NamedTuple):
    """An input or an output, described as onnxruntime does."""

    name: str
    type: str
    shape: list[int | str | None]


class Session:
    """A model in a TEE of its own. Threads may share it, and take turns.

    Without `recording`, each new set of input shapes is recorded at `server` and kept in the home. With
    it, the session is offline and takes only the recorded shapes. `pin` fixes inputs on which the model's
    structure depends.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        server: str | None = None,
        recording: Recording | StrPath | None = None,
        pin: Mapping[str, ArrayLike] | None = None,
        mode: str = DEFAULT_MODE,
        link: str | None = None,
        chain: int = 1,
    ) -> None:
        self._options = RecordOptions(mode, Link.parse(link) if link else None, chain)
        self._server = None if server is None else server_url(server)
        self._pins = {name: as_array(name, value).copy() for name, value in (pin or {}).items()}
        if recording is not None and not isinstance(recording, Recording):
            recording = Recording.load(recording)
        self._recording = recording
        self._lock = threading.Lock()
        self._closed = False
        self._shapes: dict[str, tuple[int, ...]] | None = None  # those for which the model is loaded
        self._home = Home.locate()
        self._tee = Tee(self._home)
        try:
            self._model = Model.load(model)
            if recording is not None:
                _require_pins(self._pins, self._load_recorded(recording))
        except BaseException:
            self._tee.kill()
            self._tee.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self._model.outputs]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, ArrayLike]
    ) -> list[NDArray[Any]]:
        """The named outputs, or all of them."""
        known = [port.name for port in self._model.outputs]
        for name in output_names or ():
            if name not in known:
                raise InputError(f"the model has no output {name!r}; it has {', '.join(known)}")
        feeds = {name: as_array(name, value) for name, value in input_feed.items()}
        with self._lock:
            if self._closed:
                raise InputError("the session is closed; open a new one")
            if not self._tee.alive:
                self._tee.close()
                self._tee = Tee(self._home)
            inputs = self._prepare(feeds)
            outputs = self._tee.run(inputs)
        return [outputs[name] for name in output_names or known]

    def close(self) -> None:
        """Ends the TEE, which resets and scrubs its GPU."""
        with self._lock:
            self._closed = True
            self._tee.close()

    def _prepare(self, feeds: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        loaded = self._tee.loaded
        if self._recording is not None:
            return conform(feeds, loaded or self._load_recorded(self._recording))
        shapes = {name: feed.shape for name, feed in feeds.items() if name not in self._pins}
        if loaded and shapes == self._shapes:
            return conform(feeds, loaded)
        split = self._model.split(shapes, {}, self._pins)
        inputs = conform(feeds, split)
        open_or_record(self._home, self._tee, split.skeleton, self._server, self._options)
        self._tee.load(split)
        self._shapes = shapes
        return inputs

    def _load_recorded(self, recording: Recording) -> Split:
        split = self._model.split_as(self._tee.open(recording.data))
        self._tee.load(split)
        return split


def _require_pins(pins: Mapping[str, NDArray[Any]], split: Split) -> None:
    """A recording has its pins built in, so any that are given beside it must be the same."""
    for name, value in pins.items():
        if name not in split.pins or not np.array_equal(value.ravel(), split.pins[name].ravel()):
            raise InputError(f"the recording does not pin {name!r} to that value; record the model with it")


def _describe(port: Port) -> NodeArg:
    return NodeArg(
        port.name, f"tensor({_ONNX_TYPE_NAMES.get(port.dtype, port.dtype)})", list(port.shape or ())
    )
