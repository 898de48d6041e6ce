"""Compares grt's outputs with onnxruntime's, for `grt run --verify` and `Session(verify=True)`.

onnxruntime runs outside the TEE, on the plain weights and inputs.
"""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray

from grt.errors import GpuError, InputError
from grt.inference.stand_in.library import LOG_FATAL_ONLY, import_onnxruntime, open_real_session
from grt.model.load.graph import ModelSource, read_graph, refuse_sealed_weights

Tensors = Mapping[str, NDArray[Any]]

DEFAULT_TOLERANCE = 1e-3

_SMALLEST_SCALE = 1e-3  # so that rounding in an output near zero does not count as a large error


def require_verifiable(model: ModelSource) -> None:
    refuse_sealed_weights(model, "--verify")
    import_onnxruntime("--verify")


class Oracle:
    """A model in onnxruntime, which is opened for the first comparison and kept for the rest."""

    def __init__(self, model: ModelSource, tolerance: float) -> None:
        require_verifiable(model)
        if not (isinstance(tolerance, int | float) and tolerance >= 0):
            raise InputError(f"the tolerance must be a number, 0 or more, not {tolerance!r}")
        self._model = model
        self._tolerance = tolerance
        stored = {weight.dtype for weight in read_graph(model).body.constants.values()}
        self._narrowest = next((dtype for dtype in ("bfloat16", "float16") if dtype in stored), None)

    def compare(
        self, feeds: Tensors, outputs: Tensors, state: Mapping[str, str] | None = None, runs: int = 1
    ) -> dict[str, float]:
        """Returns each output's largest error relative to its largest value, or raises GpuError.

        If `state` maps outputs to inputs, onnxruntime feeds those back too, and the last of `runs` counts.
        """
        reference = self._run(feeds, state or {}, runs if state else 1)
        return {name: self._error(name, actual, reference[name]) for name, actual in outputs.items()}

    def _error(self, name: str, actual: NDArray[Any], expected: NDArray[Any]) -> float:
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise GpuError(
                f"output {name!r} is {actual.dtype}{list(actual.shape)}, "
                f"but onnxruntime's is {expected.dtype}{list(expected.shape)}; please report this"
            )
        error = _relative_error(actual, expected)
        # A model in half precision often has its outputs cast back to single.
        coarsest = self._narrowest or expected.dtype
        rounding = 0.0
        if expected.dtype.kind == "f":
            rounding = 8 * float(ml_dtypes.finfo(coarsest).eps)  # type: ignore[no-untyped-call]
        if error > max(self._tolerance, rounding):
            raise GpuError(
                f"output {name!r} differs from onnxruntime's by {error:.2g} of its largest value; "
                "a quantised model may need a higher --tolerance, and otherwise please report this"
            )
        return error

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = LOG_FATAL_ONLY
        # Its graph optimisations would change the rounding of quantised models.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        model = self._model.SerializeToString() if isinstance(self._model, onnx.ModelProto) else self._model
        return open_real_session(model if isinstance(model, bytes) else os.fspath(model), options)

    def _run(self, feeds: Tensors, state: Mapping[str, str], runs: int) -> Tensors:
        try:
            names = [output.name for output in self._session.get_outputs()]
            inputs = dict(feeds)
            for _ in range(runs):
                outputs = dict(zip(names, self._session.run(None, inputs), strict=True))
                inputs.update({target: outputs[source] for source, target in state.items()})
        except Exception as error:  # onnxruntime's exceptions have no common base class
            raise InputError(f"onnxruntime cannot run the model ({error}); leave out --verify") from None
        return outputs


def compare(
    model: ModelSource,
    feeds: Tensors,
    outputs: Tensors,
    tolerance: float,
    state: Mapping[str, str] | None = None,
    runs: int = 1,
) -> dict[str, float]:
    """Makes a single comparison, as `Oracle.compare` does."""
    return Oracle(model, tolerance).compare(feeds, outputs, state, runs)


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
