"""Compares grt's outputs with onnxruntime's, for `grt run --verify`.

onnxruntime runs outside the TEE, on the plain weights and inputs.
"""

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grt.errors import GpuError, InputError
from grt.model.load.graph import read_graph

Tensors = Mapping[str, NDArray[Any]]

_SMALLEST_SCALE = 1e-3  # so that rounding in an output near zero does not count as a large error
_LOG_FATAL_ONLY = 4


def require_onnxruntime() -> None:
    if not importlib.util.find_spec("onnxruntime"):
        raise InputError("--verify needs onnxruntime; run `pip install onnxruntime`")


def compare(
    model: str | bytes,
    feeds: Tensors,
    outputs: Tensors,
    tolerance: float,
    state: Mapping[str, str] | None = None,
    runs: int = 1,
) -> dict[str, float]:
    """Returns each output's largest error relative to its largest value, or raises GpuError past `tolerance`.

    If `state` maps outputs to inputs, onnxruntime feeds those back too, and the last of `runs` is compared.
    """
    reference = _run_onnxruntime(model, feeds, state or {}, runs if state else 1)
    weight_types = {constant.dtype for constant in read_graph(model).body.constants.values()}
    errors = {}
    for name, actual in outputs.items():
        expected = reference[name]
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise GpuError(
                f"output {name!r} is {actual.dtype}{list(actual.shape)}, "
                f"but onnxruntime's is {expected.dtype}{list(expected.shape)}; please report this"
            )
        errors[name] = _relative_error(actual, expected)
        # A model in half precision often has its outputs cast back to single.
        coarsest = np.dtype("float16") if "float16" in weight_types else expected.dtype
        rounding = 8 * float(np.finfo(coarsest).eps) if expected.dtype.kind == "f" else 0.0
        if errors[name] > max(tolerance, rounding):
            raise GpuError(
                f"output {name!r} differs from onnxruntime's by {errors[name]:.2g} of its largest value; "
                "a quantised model may need a higher --tolerance, and otherwise please report this"
            )
    return errors


def _relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Returns the largest error relative to the largest value, or infinity if NaNs or infinities differ."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if (
        not np.array_equal(actual[~finite], expected[~finite], equal_nan=True)
        or not np.isfinite(actual[finite]).all()
    ):
        return float("inf")
    scale = np.abs(expected[finite]).max(initial=_SMALLEST_SCALE)
    return float(np.abs(actual[finite] - expected[finite]).max(initial=0) / scale)


def _run_onnxruntime(model: str | bytes, feeds: Tensors, state: Mapping[str, str], runs: int) -> Tensors:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_FATAL_ONLY
    # Its graph optimisations would change the rounding of quantised models.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        inputs = dict(feeds)
        for _ in range(runs):
            outputs = dict(zip(names, session.run(None, inputs), strict=True))
            inputs.update({target: outputs[source] for source, target in state.items()})
    except Exception as error:  # onnxruntime's exceptions have no common base class
        raise InputError(f"onnxruntime cannot run the model ({error}); leave out --verify") from None
    return outputs
