"""The operators of onnxruntime's own that its quantiser and its optimisers write into a model.

The host respells each in ONNX's operators, so the cloud and the skeleton know nothing of them.
"""

from grt.model.flatten.ort_ops import fused, quantised, transformers  # noqa: F401  (they fill the host's table)
