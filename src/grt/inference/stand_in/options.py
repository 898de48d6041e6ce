"""Finds the settings in onnxruntime's `SessionOptions` and `RunOptions` that would change a model's results.

Those objects have no getters for them. So onnxruntime opens tiny models with the options, and this module
looks at what became of their inputs and weights. The models have the user's names, and none of the data.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from grt.errors import InputError
from grt.inference.stand_in.library import LOG_FATAL_ONLY, is_onnxruntimes, open_real_session
from grt.model import ValueInfo
from grt.model.load.graph import OnnxGraph
from grt.model.load.io import text
from grt.tensors.arrays import listing

_MARKER = np.frombuffer(b"not replaced", np.uint8)  # the value of every weight in a probe
# With these settings, a probe leaves no files and prints nothing.
_QUIET = {"enable_profiling": False, "optimized_model_filepath": "", "log_severity_level": LOG_FATAL_ONLY}
_quiet_lock = threading.Lock()  # Threads may share one SessionOptions.


def apply_session_options(graph: OnnxGraph, options: object) -> OnnxGraph:
    """Returns the graph with the free dimensions that the options fix. Refuses added initializers."""
    if not is_onnxruntimes(options, "SessionOptions"):
        return graph
    with _quiet(options):
        try:
            replaced = _replaced_weights(list(graph.body.constants), options)
            inputs = _overridden_inputs(graph, options)
        except Exception as error:  # onnxruntime's exceptions have no common base class
            raise InputError(
                "the SessionOptions add external initializers, or something else that grt cannot follow "
                f"({' '.join(str(error).split())}); store all weights with the model, or give no options"
            ) from None
    if replaced:
        raise InputError(
            f"the SessionOptions replace the initializer {listing(replaced)}, which grt does not support; "
            "store those weights in the model"
        )
    return graph._replace(inputs=inputs)


def check_run_options(options: Any, takes_adapters: bool) -> None:
    """Refuses a run that is to be terminated, or one with a LoRA adapter, which overrides initializers."""
    if not is_onnxruntimes(options, "RunOptions"):
        return
    if options.terminate:
        raise InputError("the RunOptions have `terminate` set; clear it to run")
    if takes_adapters:
        try:
            _session_without_inputs().run(None, {}, options)
        except Exception as error:  # onnxruntime's exceptions have no common base class
            if "Invalid input name" in str(error):
                raise InputError(
                    "the RunOptions activate an adapter, which grt does not support; merge it into the model"
                ) from None


@functools.cache
def _session_without_inputs() -> Any:
    return open_real_session(_probe(weights=["marker"]))


@contextlib.contextmanager
def _quiet(options: object) -> Iterator[None]:
    with _quiet_lock:
        before = {name: getattr(options, name) for name in _QUIET}
        try:
            for name, value in _QUIET.items():
                setattr(options, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(options, name, value)


def _replaced_weights(names: Sequence[str], options: object) -> list[str]:
    if not names:
        return []
    values = open_real_session(_probe(weights=names), options).run(names, {})
    return [name for name, value in zip(names, values, strict=True) if not np.array_equal(value, _MARKER)]


def _overridden_inputs(graph: OnnxGraph, options: object) -> tuple[ValueInfo, ...]:
    open_inputs = {
        info.name for info in graph.inputs if not all(isinstance(n, int) for n in info.shape or ())
    }
    declared = [value for value in graph.graph_proto.input if text(value.name) in open_inputs]
    if not declared:
        return graph.inputs
    seen = {arg.name: arg.shape for arg in open_real_session(_probe(declared), options).get_inputs()}

    def overridden(info: ValueInfo) -> ValueInfo:
        if info.name not in seen:
            return info
        sizes = zip(info.shape or (), seen[info.name], strict=True)
        return info._replace(shape=tuple(new if isinstance(new, int) else old for old, new in sizes))

    return tuple(map(overridden, graph.inputs))


def _probe(inputs: Sequence[onnx.ValueInfoProto] = (), weights: Sequence[str] = ()) -> bytes:
    """Returns a model without nodes, whose outputs are its inputs and weights."""
    stored = [numpy_helper.from_array(_MARKER, name) for name in weights]
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, None) for name in weights]
    graph = helper.make_graph([], "probe", inputs, [*inputs, *outputs], stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()
