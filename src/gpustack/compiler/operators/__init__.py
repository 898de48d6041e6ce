"""ONNX's operators, a module for each family.

To add one, write a function from a `Call` to its output or outputs, and mark it with `@operator`. That one
definition gives the host its shape inference and constant folding, and the cloud its shaders.
"""

import importlib
import pkgutil

from gpustack.compiler.table import OPERATORS

__all__ = ["OPERATORS"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
