"""Implements ONNX's standard backend interface by record and replay, for ONNX's own test runner.

Unlike a `Session`, it pins by itself the inputs that must be the same in every run, such as axes, so the
recorder sees their values. Its models share one TEE and one recorder on loopback, and nothing is cached on
disk.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from grt.errors import BoundExceeded, InputError
from grt.home.folder import Home
from grt.model import Model, NeedsPins, Split
from grt.model.inputs import conform
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.tensors.arrays import as_array

_OPTIONS = RecordOptions(chain=0)

_lock = threading.Lock()
_providers: dict[Home, RecordingProvider] = {}


class Prepared(BackendRep):
    """A model that is ready to run. It is recorded again whenever its shapes or pinned values change."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._split: Split | None = None
        self._bounds: dict[str, int] = {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Runs the model on a list or a dictionary of arrays, and returns outputs by position and by name."""
        feeds = self._by_name(inputs)
        with _lock:
            outputs = self._run(_shared_provider(), feeds)
        names = [info.name for info in self._model.outputs]
        return tuple.__new__(namedtupledict("Outputs", names), [outputs[name] for name in names])

    def _run(self, provider: RecordingProvider, feeds: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        while True:
            split, arrays = self._split_for(feeds)
            if provider.tee.loaded is not split:
                provider.tee.open(provider.record(split.skeleton, _OPTIONS).data)
                provider.tee.load(split)
            try:
                return provider.tee.run(arrays)
            except BoundExceeded as exceeded:
                self._bounds[exceeded.name] = exceeded.needed
                self._split = None

    def _by_name(self, inputs: Any) -> dict[str, NDArray[Any]]:
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(self._model.inputs):
                raise InputError(f"the model takes {len(self._model.inputs)} inputs, not {len(listed)}")
            inputs = {info.name: value for info, value in zip(self._model.inputs, listed, strict=True)}
        return {name: as_array(name, value) for name, value in inputs.items()}

    def _split_for(self, feeds: Mapping[str, NDArray[Any]]) -> tuple[Split, list[NDArray[Any]]]:
        """Returns the model split for these inputs, pinning what it must, and the inputs for the GPU."""
        if self._split:
            try:
                return self._split, conform(feeds, self._split)
            except InputError:
                pass  # The shapes or pinned values have changed, so split the model again.
        self._model.require_inputs(feeds.keys())
        pins: dict[str, NDArray[Any]] = {}
        while True:
            try:
                self._split = self._model.split(
                    {name: feed.shape for name, feed in feeds.items()}, {}, pins, bounds=self._bounds
                )
                return self._split, conform(feeds, self._split)
            except NeedsPins as needed:
                if pins.keys() >= set(needed.inputs):
                    raise
                pins |= {name: feeds[name] for name in needed.inputs}


class GrtBackend(Backend):
    """The backend. ONNX's runner finds its methods as the functions of this module."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        """Reads a model, which is recorded when it first runs."""
        if not cls.supports_device(device):
            raise InputError(f"device must be 'CPU', which stands for the simulated GPU, not {device!r}")
        return Prepared(Model.load(model))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Records and runs a model once, and returns its outputs as `Prepared.run` does."""
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Sequence[Any],
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs a single node as a model of its own. The keyword `opset_version` chooses its opset."""
        names = [name for name in node.input if name]
        if len(inputs) != len(names):
            raise InputError(f"the node takes {len(names)} inputs, not {len(inputs)}")
        feeds = {name: as_array(name, value) for name, value in zip(names, inputs, strict=True)}
        graph_inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(feed.dtype), feed.shape)
            for name, feed in feeds.items()
        ]
        graph_outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        graph = helper.make_graph([node], "node", graph_inputs, graph_outputs)
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Returns True only for "CPU", which stands for the simulated GPU."""
        return device.partition(":")[0] == "CPU"


def _shared_provider() -> RecordingProvider:
    """Returns the TEE and recorder that all models share. They end with this process or a change of home."""
    home = Home.locate()
    if home not in _providers:
        while _providers:
            _, stale = _providers.popitem()
            stale.close()
        _providers[home] = RecordingProvider(home)
    return _providers[home]


prepare = GrtBackend.prepare
run_model = GrtBackend.run_model
run_node = GrtBackend.run_node
supports_device = GrtBackend.supports_device
is_compatible = GrtBackend.is_compatible
