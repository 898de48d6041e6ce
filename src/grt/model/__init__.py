"""Loads a user's ONNX model on the host, and splits it into a skeleton and weights.

`load` reads the file, `flatten` turns the graph into a flat list of GPU operators, and `split` makes the
skeleton of that list. Anything that is wrong with a model raises `grt.errors.InputError`.
"""

from grt.model.flatten.host_ops import HOST_OPERATORS
from grt.model.flatten.walk import NeedsPins
from grt.model.load.graph import LazyModel, Metadata, ModelSource
from grt.model.load.io import ValueInfo
from grt.model.model import Model, SplittableModel
from grt.model.split import Split

__all__ = [
    "HOST_OPERATORS",
    "LazyModel",
    "Metadata",
    "Model",
    "ModelSource",
    "NeedsPins",
    "Split",
    "SplittableModel",
    "ValueInfo",
]
