"""ONNX's operators, a module for each family.

To add one, write a function from a `Call` to its output or outputs, and mark it with `@operator`. That one
definition gives the host its shape inference and constant folding, and the cloud its shaders.
"""

from gpustack.compiler.operators import (
    elementwise,
    indexing,
    linear,
    normalisation,
    reduction,
    shapes,
    windows,
)
from gpustack.compiler.table import OPERATORS

__all__ = [
    "OPERATORS",
    "elementwise",
    "indexing",
    "linear",
    "normalisation",
    "reduction",
    "shapes",
    "windows",
]
