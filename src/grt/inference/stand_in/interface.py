"""Builds the interface of `onnxruntime.InferenceSession` on one method, `run`, which `Session` supplies."""

import abc
import os
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NoReturn, Protocol

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike

from grt.errors import InputError
from grt.inference.stand_in import node_args
from grt.inference.stand_in.adoption import adopt_bindings
from grt.inference.stand_in.feeds import to_feed
from grt.inference.stand_in.io_binding import IOBinding
from grt.inference.stand_in.library import (
    CPU_PROVIDER,
    import_onnxruntime,
    is_onnxruntimes,
    require_cpu,
    to_ort_value,
)
from grt.inference.stand_in.node_args import NodeArg, describe
from grt.inference.stand_in.options import check_run_options
from grt.inference.stand_in.profile import Profile
from grt.model import Metadata, ModelSource, ValueInfo
from grt.model.load.graph import OnnxGraph
from grt.tensors.arrays import Array


class SealedDescription(Protocol):
    """What is known of a model whose graph cannot be read here: one with sealed weights, or a hosted one."""

    @property
    def inputs(self) -> Sequence[ValueInfo]: ...

    @property
    def metadata(self) -> Metadata: ...

    def sealed_inputs(self) -> list[ValueInfo]: ...

    def sealed_outputs(self) -> list[ValueInfo]: ...


# With `abc.ABC` as its base, its objects would have a layout that `adopt` cannot give to onnxruntime's.
class OnnxruntimeInterface:
    """All of `InferenceSession` but `run`, including the private attributes that libraries read."""

    def __init__(
        self,
        source: ModelSource,
        graph: OnnxGraph | SealedDescription,
        state: Mapping[str, str],
        options: Any,
        fallback: bool,
    ) -> None:
        self._source = source
        self._graph = graph
        self._state_inputs: Set[str] = set(state.values())
        self._state_outputs: Set[str] = set(state)
        self._input_types = {info.name: info.dtype for info in graph.inputs}
        overridable = node_args.overridable_initializers(graph) if isinstance(graph, OnnxGraph) else []
        self._overridable = {info.name: info for info in overridable}
        self._model_path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        self._model_meta = graph.metadata
        self._providers = [CPU_PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {CPU_PROVIDER: {}}
        self._sess_options_initial = options
        self._enable_fallback = fallback
        profiled = is_onnxruntimes(options, "SessionOptions") and options.enable_profiling
        self._profile = Profile(options.profile_file_prefix) if profiled else None
        self._profiling_start_time_ns = self._profile.start_ns if self._profile else 0
        self._workers: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork loses the thread
        if sys.modules.get("onnxruntime"):
            adopt_bindings(OnnxruntimeInterface)

    @abc.abstractmethod
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: object = None,
    ) -> list[Array]: ...

    def get_inputs(self) -> list[NodeArg]:
        """Describes the model's inputs, except those that are state."""
        graph = self._graph
        inputs = graph.inputs if isinstance(graph, OnnxGraph) else graph.sealed_inputs()
        return [describe(info) for info in inputs if info.name not in self._state_inputs]

    def get_outputs(self) -> list[NodeArg]:
        """Describes the model's outputs, except those that are state. What the model omits is inferred."""
        return [describe(info) for info in self._inferred_outputs if info.name not in self._state_outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Describes the weights that the model also lists as inputs. A run that feeds one is refused."""
        return [describe(info) for info in self._overridable.values()]

    def get_modelmeta(self) -> Metadata:
        """Returns the model's producer, description and other metadata."""
        return self._model_meta

    def get_session_options(self) -> Any:
        """Returns the `onnxruntime.SessionOptions` that the session was given, or the default ones."""
        return self._sess_options

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: object = None,
    ) -> None:
        """Copies the inputs and returns. Another thread does the runs, in order.

        After each, it calls `callback(outputs, user_data, error)`. The error is empty if the run succeeded.
        """
        if not callable(callback):
            raise InputError("the callback must be a function of the outputs, the user's data and an error")
        feeds = {name: np.array(value) for name, value in self._feeds(input_feed).items()}

        def run_and_call_back() -> None:
            try:
                outputs, message = self.run(output_names, feeds, run_options), ""
            except Exception as error:  # Whatever it is, the caller is waiting for the callback.
                outputs, message = [], f"{type(error).__name__}: {error}"
            try:
                callback(outputs, user_data, message)
            except Exception as error:  # The executor would keep it in a future that nobody reads.
                sys.excepthook(type(error), error, error.__traceback__)

        worker = self._workers.setdefault(os.getpid(), ThreadPoolExecutor(1, "grt-run-async"))
        worker.submit(run_and_call_back)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """Does as `run`, but returns `onnxruntime.OrtValue`s."""
        return [to_ort_value(output) for output in self.run(output_names, input_dict_ort_values, run_options)]

    def run_with_ortvaluevector(
        self,
        run_options: object,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: object,
    ) -> None:
        """Runs on one `OrtValueVector`, and appends the outputs, on the CPU, to another that is empty."""
        if len(fetches) or len(feeds) != len(feed_names):
            raise InputError("give one feed for each name, and an empty vector for the fetches")
        value_class = import_onnxruntime("an OrtValueVector").OrtValue
        inputs = {name: value_class(feeds[number]) for number, name in enumerate(feed_names)}
        for value in self.run_with_ort_values(fetch_names, inputs, run_options):
            fetches.push_back(value._get_c_value())

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Any:
        """Returns a new `onnxruntime.OrtValue`, which must be on the CPU."""
        require_cpu("the OrtValue", device_type)
        return import_onnxruntime("an OrtValue").OrtValue.ortvalue_from_shape_and_type(shape, element_type)

    def io_binding(self) -> IOBinding:
        """Returns an empty binding of inputs and outputs, for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        """Runs the model on the bound inputs, and leaves the bound outputs in the binding."""
        if not isinstance(iobinding, IOBinding):
            raise InputError("the binding is not this session's; make one with this session's io_binding()")
        iobinding._run(self, run_options)

    def end_profiling(self) -> str:
        """Writes the runs so far as a Chrome trace and returns its file's name, or "" if not profiling."""
        if not self._profile:
            return ""
        name = self._profile.write()
        self._profile = None
        return name

    def get_profiling_start_time_ns(self) -> int:
        """Returns when profiling started, or 0 without `SessionOptions.enable_profiling`."""
        return self._profiling_start_time_ns

    def get_providers(self) -> list[str]:
        """Returns `["CPUExecutionProvider"]`, so that code written for onnxruntime feeds ordinary arrays."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Returns that one provider's options, of which there are none."""
        return self._provider_options

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        """Changes nothing, since the model always runs in the TEE."""

    def disable_fallback(self) -> None:
        """Changes no run, since grt never falls back to running outside the TEE."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        """Changes no run, since grt never falls back to running outside the TEE."""
        self._enable_fallback = True

    def get_input_memory_infos(self) -> list[Any]:
        """Returns an `onnxruntime.OrtMemoryInfo` for the CPU's memory, for each input."""
        return [_cpu_memory_info() for _ in self.get_inputs()]

    def get_output_memory_infos(self) -> list[Any]:
        """Returns an `onnxruntime.OrtMemoryInfo` for the CPU's memory, for each output."""
        return [_cpu_memory_info() for _ in self.get_outputs()]

    def get_input_epdevices(self) -> list[Any]:
        """Returns the `onnxruntime.OrtEpDevice` of the CPU, for each input."""
        devices = import_onnxruntime("an OrtEpDevice").get_ep_devices()
        cpu = next(device for device in devices if device.ep_name == CPU_PROVIDER)
        return [cpu] * len(self.get_inputs())

    def get_provider_graph_assignment_info(self) -> list[Any]:
        """Returns an empty list, since no node runs on a provider of onnxruntime's."""
        return []

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Changes nothing, as with onnxruntime's CPU provider."""

    def get_tuning_results(self) -> list[Any]:
        """Returns an empty list, as onnxruntime's CPU provider does."""
        return []

    def set_tuning_results(self, results: Sequence[object], *, error_on_invalid: bool = False) -> None:
        """Ignores the results, or with `error_on_invalid` refuses any, since grt has nothing to tune."""
        if results and error_on_invalid:
            raise InputError("grt cannot use onnxruntime's tuning results; leave them out")

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Changes nothing, as with onnxruntime's CPU provider."""

    @cached_property
    def _inferred_outputs(self) -> list[ValueInfo]:
        graph = self._graph
        return node_args.inferred_outputs(graph) if isinstance(graph, OnnxGraph) else graph.sealed_outputs()

    @cached_property
    def _model_bytes(self) -> bytes | None:
        if isinstance(self._source, onnx.ModelProto):
            return self._source.SerializeToString()
        return self._source if isinstance(self._source, bytes) else None

    @cached_property
    def _sess_options(self) -> Any:
        return self._sess_options_initial or import_onnxruntime("a SessionOptions").SessionOptions()

    @cached_property
    def _inputs_meta(self) -> list[NodeArg]:
        return self.get_inputs()

    @cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        return self.get_outputs()

    @cached_property
    def _overridable_initializers(self) -> list[NodeArg]:
        return self.get_overridable_initializers()

    @property
    def _sess(self) -> NoReturn:
        raise AttributeError(
            "a grt session has no session of onnxruntime's inside it; for onnxruntime.IOBinding, import "
            "onnxruntime before you open the session, or call its io_binding()"
        )

    def _check_run_options(self, run_options: object) -> None:
        check_run_options(run_options, takes_adapters=bool(self._overridable))

    def _feeds(self, input_feed: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
        """Returns the inputs as arrays."""
        if not isinstance(input_feed, Mapping):
            raise InputError("give the inputs as a dictionary of arrays by name")
        feeds = {}
        for name, value in input_feed.items():
            if name in self._overridable:
                raise InputError(
                    f"input {name!r} has an initializer, which grt loads once as a weight; leave the input "
                    "out, or remove the initializer from the model"
                )
            is_array = type(value) is np.ndarray
            feeds[name] = value if is_array else to_feed(name, value, self._input_types.get(name))
        return feeds


def _cpu_memory_info() -> Any:
    onnxruntime = import_onnxruntime("an OrtMemoryInfo")
    allocator = onnxruntime.OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    return onnxruntime.OrtMemoryInfo("Cpu", allocator, 0, onnxruntime.OrtMemType.DEFAULT)
