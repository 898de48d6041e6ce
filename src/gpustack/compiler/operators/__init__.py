"""Lowers ONNX's operators to the compiler's intermediate representation, with a module for each family.

Importing this package imports every module in it, which fills `OPERATORS`. To add an operator, write a
function from a `Call` to its output or outputs, and mark it with `@operator`. That one definition gives the
host its shape inference and constant folding, and the recorder its shaders.
"""

import importlib
import pkgutil

from gpustack.compiler.table import OPERATORS

__all__ = ["OPERATORS"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
