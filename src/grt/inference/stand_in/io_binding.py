"""Offers onnxruntime's I/O binding: inputs and outputs that are named ahead, in the caller's memory."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpuspec.shaders import ITEM_SIZES
from grt.errors import InputError
from grt.inference.stand_in.library import import_onnxruntime, is_onnxruntimes, require_cpu, to_ort_value
from grt.model.load.initializers import dtype_name
from grt.tensors.arrays import Array, listing, require_known, shape_text


class IOBinding:
    """The inputs and outputs for `Session.run_with_iobinding`, with the methods of `onnxruntime.IOBinding`.

    All of them must be on the CPU. Bound memory is read and written during the run, so keep it alive.
    """

    def __init__(self, session: Any) -> None:
        self._session = session
        self._input_names = [
            arg.name for arg in (*session.get_inputs(), *session.get_overridable_initializers())
        ]
        self._output_names = [arg.name for arg in session.get_outputs()]
        self._inputs: dict[str, ArrayLike] = {}
        self._buffers: dict[str, Array | None] = {}  # by output; None where the run is to allocate one
        self._output_values: dict[str, Any] = {}  # the OrtValues that own some of those buffers
        self._results: dict[str, Array] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: ArrayLike) -> None:
        require_known("input", [name], self._input_names)
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(f"input {name!r}", device_type)
        self.bind_cpu_input(name, _view(f"input {name!r}", element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        _require_tensor(f"input {name!r}", ortvalue)
        self.bind_cpu_input(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        subject = f"output {name!r}"
        require_known("output", [name], self._output_names)
        require_cpu(subject, device_type)
        if buffer_ptr is None:
            self._buffers[name] = None
        elif element_type is None or shape is None:
            raise InputError(f"{subject} is bound to a buffer, so give its element_type and shape too")
        else:
            self._buffers[name] = _view(subject, element_type, shape, buffer_ptr)
        self._output_values.pop(name, None)
        self._results.pop(name, None)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        _require_tensor(f"output {name!r}", ortvalue)
        self.bind_output(
            name, ortvalue.device_name(), 0, ortvalue.element_type(), ortvalue.shape(), ortvalue.data_ptr()
        )
        self._output_values[name] = ortvalue

    def synchronize_inputs(self) -> None:
        """Returns at once, since nothing is copied in the background."""

    def synchronize_outputs(self) -> None:
        """Returns at once, since a run has written its outputs when it returns."""

    def copy_outputs_to_cpu(self) -> list[Array]:
        """Returns copies of the last run's outputs, in the order in which they were bound."""
        return [self._result(name).copy() for name in self._buffers]

    def get_outputs(self) -> list[Any]:
        """Returns the last run's outputs as `OrtValue`s, in the order in which they were bound."""
        return [
            self._output_values[name] if name in self._output_values else to_ort_value(self._result(name))
            for name in self._buffers
        ]

    def get_outputs_as_ortvaluevector(self) -> Any:
        vector = import_onnxruntime("an OrtValueVector").capi._pybind_state.OrtValueVector()
        for name in self._buffers:
            vector.push_back(to_ort_value(self._result(name))._get_c_value())
        return vector

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._output_values.clear()
        self._results.clear()

    def _run(self, session: Any, run_options: object) -> None:
        if session is not self._session:
            raise InputError("the binding is another session's; make one with this session's io_binding()")
        if not self._buffers:
            raise InputError("no output is bound; call bind_output for each that you want")
        self._results = {}
        names = list(self._buffers)
        self._deliver(dict(zip(names, session.run(names, self._inputs, run_options), strict=True)))

    def _deliver(self, outputs: Mapping[str, Array]) -> None:
        """Writes the outputs to their buffers, or none of them if any does not fit."""
        buffers = {name: buffer for name, buffer in self._buffers.items() if buffer is not None}
        for name, buffer in buffers.items():
            output = outputs[name]
            if (output.dtype, output.shape) != (buffer.dtype, buffer.shape):
                raise InputError(
                    f"output {name!r} is {output.dtype} of shape {shape_text(output.shape)}, but its buffer "
                    f"is {buffer.dtype} of shape {shape_text(buffer.shape)}; bind one that fits, or bind none"
                )
        for name, buffer in buffers.items():
            buffer[...] = outputs[name]
        self._results = {**outputs, **buffers}

    def _result(self, name: str) -> Array:
        if name not in self._results:
            raise InputError(f"output {name!r} has not been computed; call run_with_iobinding first")
        return self._results[name]


def _require_tensor(subject: str, value: Any) -> None:
    if not (is_onnxruntimes(value, "OrtValue") and value.is_tensor()):
        raise InputError(f"{subject} must be bound to an OrtValue that holds a dense tensor")


def _view(subject: str, element_type: DTypeLike | int, shape: Sequence[int], address: int) -> Array:
    """Returns an array over the caller's memory. The type is numpy's, or ONNX's number for it."""
    try:
        dtype = dtype_name(element_type) if isinstance(element_type, int) else np.dtype(element_type).name
    except TypeError:
        dtype = repr(element_type)
    if dtype not in ITEM_SIZES:
        raise InputError(f"{subject} cannot be bound as {dtype}; the types are {listing(ITEM_SIZES)}")
    if not all(isinstance(size, Integral) and size >= 0 for size in shape):
        raise InputError(f"the shape of {subject} takes only whole numbers, 0 or more")
    sizes = tuple(map(int, shape))
    if 0 in sizes:
        return np.empty(sizes, dtype)
    if not isinstance(address, Integral) or address <= 0:
        raise InputError(f"{subject} is bound to {address!r}; give the address of its memory")
    memory = (ctypes.c_char * (math.prod(sizes) * ITEM_SIZES[dtype])).from_address(int(address))
    return np.frombuffer(memory, dtype).reshape(sizes)
