"""The benchmark networks, as ONNX, with seeded weights. Each maps "input" to "output"."""

import io
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

import onnx

from grt_models import networks
from grt_models.layers import NetworkBuilder

_NETWORKS: dict[str, Callable[[], NetworkBuilder]] = {
    "mnist": networks.mnist,
    "alexnet": networks.alexnet,
    "mobilenet": networks.mobilenet,
    "squeezenet": networks.squeezenet,
    "resnet12": networks.resnet12,
    "vgg16": networks.vgg16,
}
NAMES = tuple(_NETWORKS)  # those of "Safe and Practical GPU Computation in TrustZone"
_NETWORKS |= {f"resnet{depth}": partial(networks.cifar_resnet, depth) for depth in (20, 56, 110)}
_NETWORKS["digits"] = networks.digits
ALL_NAMES = tuple(_NETWORKS)


def save(name: str, file: BinaryIO) -> None:
    """Streams a network to a file, in a few megabytes of memory. Raises KeyError for an unknown name."""
    _NETWORKS[name]().write(file)


def serialize(name: str) -> bytes:
    """The file's contents. This takes half the memory that `build` does."""
    return _serialized(_NETWORKS[name]())


def build(name: str) -> onnx.ModelProto:
    return onnx.load_model_from_string(serialize(name))


def chain(layers: int) -> onnx.ModelProto:
    """A small network that compiles to one job for each layer."""
    return onnx.load_model_from_string(_serialized(networks.chain(layers)))


def _serialized(network: NetworkBuilder) -> bytes:
    file = io.BytesIO()
    network.write(file)
    return file.getvalue()
