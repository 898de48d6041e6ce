"""Offers the benchmark networks by name, as ONNX with seeded weights. Each maps "input" to "output".

This is the zoo behind `grt zoo` and a model given as `zoo:NAME`. The weights are random, so the networks
serve for timing and testing, and predict nothing. Their architectures are in `networks`.
"""

import io
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

import onnx

from grt_models import networks
from grt_models.layers import ZooNetwork

_NETWORKS: dict[str, Callable[[], ZooNetwork]] = {
    "mnist": networks.mnist,
    "alexnet": networks.alexnet,
    "mobilenet": networks.mobilenet,
    "squeezenet": networks.squeezenet,
    "resnet12": networks.resnet12,
    "vgg16": networks.vgg16,
}
NAMES = tuple(_NETWORKS)  # the six benchmarks of "Safe and Practical GPU Computation in TrustZone"
_NETWORKS |= {f"resnet{depth}": partial(networks.cifar_resnet, depth) for depth in (20, 56, 110)}
_NETWORKS["digits"] = networks.digits
ALL_NAMES = tuple(_NETWORKS)


def save(name: str, file: BinaryIO) -> None:
    """Streams a network to a file, in a few megabytes of memory. Raises KeyError for an unknown name."""
    _NETWORKS[name]().finish().write(file)


def serialize(name: str) -> bytes:
    """Returns the bytes of a network's ONNX file."""
    file = io.BytesIO()
    save(name, file)
    return file.getvalue()


def build(name: str) -> onnx.ModelProto:
    """Returns a network as an ONNX message. For a large one, `save` and `serialize` need less memory."""
    return _NETWORKS[name]().finish().to_proto()


def chain(layers: int) -> onnx.ModelProto:
    """Returns a small network that compiles to one job for each layer."""
    return networks.chain(layers).finish().to_proto()
