"""Holds outputs against onnxruntime's. That runs outside the TEE, on the plain weights and inputs."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grt.errors import GpuError, InputError
from grt.model.load.graph import read_graph

Tensors = Mapping[str, NDArray[Any]]

_SMALLEST_SCALE = 1e-3
_FATAL_ONLY = 4


def require_onnxruntime() -> None:
    if not importlib.util.find_spec("onnxruntime"):
        raise InputError("--verify needs onnxruntime; run `pip install onnxruntime`")


def compare(model: str | bytes, feeds: Tensors, outputs: Tensors, tolerance: float) -> dict[str, float]:
    """Each output's largest error, relative to its largest value. Raises GpuError past the tolerance."""
    expected = _run_onnxruntime(model, feeds)
    stored = {constant.dtype for constant in read_graph(model).body.constants.values()}
    errors = {}
    for name, have in outputs.items():
        want = expected[name]
        if (have.shape, have.dtype) != (want.shape, want.dtype):
            ours, theirs = (f"{each.dtype}{list(each.shape)}" for each in (have, want))
            raise GpuError(f"output {name!r} is {ours}, but onnxruntime's is {theirs}; please report this")
        errors[name] = _relative_error(have, want)
        # A model in half precision often has its outputs cast back to single.
        coarsest = np.dtype("float16") if "float16" in stored else want.dtype
        rounding = 8 * float(np.finfo(coarsest).eps) if want.dtype.kind == "f" else 0.0
        if errors[name] > max(tolerance, rounding):
            raise GpuError(
                f"output {name!r} differs from onnxruntime's by {errors[name]:.2g} of its largest value; "
                "a quantised model may need a higher --tolerance, and otherwise please report this"
            )
    return errors


def _relative_error(have: NDArray[Any], want: NDArray[Any]) -> float:
    have, want = have.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want)
    if (
        not np.array_equal(have[~finite], want[~finite], equal_nan=True)
        or not np.isfinite(have[finite]).all()
    ):
        return float("inf")
    scale = np.abs(want[finite]).max(initial=_SMALLEST_SCALE)
    return float(np.abs(have[finite] - want[finite]).max(initial=0) / scale)


def _run_onnxruntime(model: str | bytes, feeds: Tensors) -> dict[str, NDArray[Any]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Its rewrites change the rounding of quantised models.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        results = session.run(None, dict(feeds))
    except Exception as error:  # its exceptions have no base of their own
        raise InputError(f"onnxruntime cannot run the model ({error}); leave out --verify") from None
    return {port.name: result for port, result in zip(session.get_outputs(), results, strict=True)}
