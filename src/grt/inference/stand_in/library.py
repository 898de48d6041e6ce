"""Gives access to onnxruntime itself, which is optional, and to the types that only it can make."""

import inspect
import sys
from typing import Any

from grt.errors import InputError
from grt.tensors.arrays import Array

CPU_PROVIDER = "CPUExecutionProvider"
LOG_FATAL_ONLY = 4


def import_onnxruntime(purpose: str) -> Any:
    """Returns the module, or says that `purpose` needs it."""
    try:
        import onnxruntime
    except ImportError:
        raise InputError(f"{purpose} needs onnxruntime; run `pip install onnxruntime`") from None
    return onnxruntime


def is_onnxruntimes(value: object, class_name: str) -> bool:
    """Returns whether a value is of one of onnxruntime's classes, without importing onnxruntime."""
    cls = getattr(sys.modules.get("onnxruntime"), class_name, None)
    return cls is not None and isinstance(value, cls)


def real_session_class() -> Any:
    """Returns `InferenceSession` from the module that defines it, since programs rebind its public name."""
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    return InferenceSession


def open_real_session(model: str | bytes, options: object = None) -> Any:
    """Opens a model in onnxruntime on the CPU, even while `grt.replace_onnxruntime` is in force."""
    cls = real_session_class()
    session = cls.__new__(cls)
    inspect.unwrap(cls.__init__)(session, model, options, [CPU_PROVIDER], enable_fallback=False)
    return session


def to_ort_value(array: Array) -> Any:
    """Copies an array into an `OrtValue` that owns its memory."""
    value_class = import_onnxruntime("an OrtValue").OrtValue
    value = value_class.ortvalue_from_shape_and_type(array.shape, array.dtype)
    if array.size:
        value.update_inplace(array)
    return value


def require_cpu(subject: str, device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise InputError(
            f"{subject} is on the device {device_type!r}, but tensors reach the TEE only through ordinary "
            "memory; use 'cpu'"
        )
