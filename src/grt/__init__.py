"""Private machine learning on a GPU inside a TEE.

with grt.Session("model.onnx") as session:
    outputs = session.run(None, {"input": x})
"""

import importlib
from typing import TYPE_CHECKING

from grt.errors import Error, GpuError, InputError, LinkError, TrustError

if TYPE_CHECKING:
    from grt.inference.record import record
    from grt.inference.session import Session
    from grt.recordings.recording import Recording

__all__ = ["Error", "GpuError", "InputError", "LinkError", "Recording", "Session", "TrustError", "record"]

# Loaded on first use, so that the command line can start its other processes before it imports onnx.
_HOMES = {
    "Recording": "grt.recordings.recording",
    "record": "grt.inference.record",
    "Session": "grt.inference.session",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'grt' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
