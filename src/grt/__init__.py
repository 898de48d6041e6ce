"""grt runs private machine learning on a (simulated) GPU inside a (simulated) trusted execution environment.

A recorder in the cloud runs the GPU stack once, without the model's weights or inputs, and records what it
does to the GPU. The device's TEE then replays that recording on the real data. A `Session` does both:

    with grt.Session("model.onnx") as session:
        outputs = session.run(None, {"input": x})

Given the address of a `grt host` in place of the file, it runs the model that is hosted there.
"""

import importlib
from typing import TYPE_CHECKING

from grt.errors import BoundExceeded, Error, GpuError, InputError, LinkError, SizeRefused, TrustError

if TYPE_CHECKING:
    from grt.inference.record import record
    from grt.inference.seal_weights import seal_weights
    from grt.inference.session import Session
    from grt.inference.stand_in.replacement import replace_onnxruntime
    from grt.recordings.recording import Recording

__all__ = [
    "BoundExceeded",
    "Error",
    "GpuError",
    "InputError",
    "LinkError",
    "Recording",
    "Session",
    "SizeRefused",
    "TrustError",
    "record",
    "replace_onnxruntime",
    "seal_weights",
]

# These are imported on first use, so that the command line can start its TEE before it imports onnx.
_LAZY_MODULES = {
    "Recording": "grt.recordings.recording",
    "record": "grt.inference.record",
    "replace_onnxruntime": "grt.inference.stand_in.replacement",
    "seal_weights": "grt.inference.seal_weights",
    "Session": "grt.inference.session",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'grt' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
