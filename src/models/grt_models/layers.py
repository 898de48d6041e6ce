"""Builds a network layer by layer, and writes it as ONNX with one weight in memory at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

OPSET = 17
IR_VERSION = 8

Shape = tuple[int, ...]
Floats = NDArray[np.float32]

_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9  # field numbers in onnx.proto
_BLOCK = 1 << 20  # elements drawn at once
# Keeps the variance through a ReLU, for filters of zero mean (Brock, De and Smith, 2021).
_RELU_GAIN = math.sqrt(2 / (1 - 1 / math.pi))


class FeatureMap(NamedTuple):
    """A tensor between layers."""

    name: str
    shape: Shape


class _Weight(NamedTuple):
    name: str
    shape: Shape
    shape_block: Callable[[Floats], Floats]  # makes rows of it out of uniform draws from 0 to 1


class NetworkBuilder:
    def __init__(self, name: str, input_shape: Shape) -> None:
        self._name = name
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[_Weight] = []
        self.input = self._last = FeatureMap("input", input_shape)

    def node(self, op: str, *inputs: FeatureMap, shape: Shape | None = None, **attributes: Any) -> FeatureMap:
        """The result has the first input's shape, unless another is given. The last one is the output."""
        name = f"{op.lower()}{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, [each.name for each in inputs], [name], name, **attributes))
        self._last = FeatureMap(name, shape or inputs[0].shape)
        return self._last

    def uniform(self, shape: Shape, low: float, high: float) -> FeatureMap:
        return self._weight(shape, lambda draws: draws * np.float32(high - low) + np.float32(low))

    def filters(self, shape: Shape, gain: float) -> FeatureMap:
        """Each sums to zero. Otherwise a deep network with random weights gives all inputs one answer."""
        scale = np.float32(gain * math.sqrt(12 / math.prod(shape[1:])))
        return self._weight(shape, lambda draws: (draws - draws.mean(axis=1, keepdims=True)) * scale)

    def conv(
        self,
        x: FeatureMap,
        channels: int,
        size: int,
        stride: int = 1,
        pad: int = 0,
        groups: int = 1,
        bias: bool = True,
    ) -> FeatureMap:
        weights = [self.filters((channels, x.shape[1] // groups, size, size), _RELU_GAIN)]
        if bias:
            weights.append(self.uniform((channels,), -0.05, 0.05))
        shape = (x.shape[0], channels, *((length + 2 * pad - size) // stride + 1 for length in x.shape[2:]))
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        return self.node("Conv", x, *weights, shape=shape, group=groups, **window)

    def batch_norm(self, x: FeatureMap) -> FeatureMap:
        ranges = ((0.9, 1.1), (-0.05, 0.05), (-0.05, 0.05), (0.9, 1.1))  # scale, bias, mean, variance
        return self.node("BatchNormalization", x, *(self.uniform(x.shape[1:2], *each) for each in ranges))

    def relu(self, x: FeatureMap) -> FeatureMap:
        return self.node("Relu", x)

    def max_pool(self, x: FeatureMap, size: int, stride: int, ceil: bool = False) -> FeatureMap:
        rounded = math.ceil if ceil else math.floor
        shape = (*x.shape[:2], *(rounded((length - size) / stride) + 1 for length in x.shape[2:]))
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2}
        return self.node("MaxPool", x, shape=shape, ceil_mode=int(ceil), **window)

    def global_pool(self, x: FeatureMap) -> FeatureMap:
        return self.node("GlobalAveragePool", x, shape=(*x.shape[:2], 1, 1))

    def flatten(self, x: FeatureMap) -> FeatureMap:
        return self.node("Flatten", x, shape=(x.shape[0], math.prod(x.shape[1:])))

    def dense(self, x: FeatureMap, width: int, gain: float = _RELU_GAIN) -> FeatureMap:
        weights = self.filters((width, x.shape[1]), gain), self.uniform((width,), -0.05 * gain, 0.05 * gain)
        return self.node("Gemm", x, *weights, shape=(x.shape[0], width), transB=1)

    def write(self, file: BinaryIO) -> None:
        """Protobuf would hold the weights three times over, so their fields are framed here."""
        self._nodes[-1].output[0] = "output"
        ports = [
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, flow.shape)]
            for name, flow in (("input", self.input), ("output", self._last))
        ]
        graph = helper.make_graph(self._nodes, self._name, ports[0], ports[1]).SerializeToString()
        model = onnx.ModelProto(ir_version=IR_VERSION, opset_import=[helper.make_opsetid("", OPSET)])

        headers, total = [], len(graph)
        for weight in self._weights:
            size = 4 * math.prod(weight.shape)
            tensor = onnx.TensorProto(name=weight.name, dims=weight.shape, data_type=onnx.TensorProto.FLOAT)
            header = tensor.SerializeToString() + _field_header(_TENSOR_RAW_DATA, size)
            headers.append(_field_header(_GRAPH_INITIALIZER, len(header) + size) + header)
            total += len(headers[-1]) + size

        file.write(model.SerializeToString() + _field_header(_MODEL_GRAPH, total) + graph)
        generator = np.random.default_rng(list(self._name.encode()))
        for header, weight in zip(headers, self._weights, strict=True):
            file.write(header)
            for block in _blocks(weight, generator):
                file.write(block.astype("<f4", copy=False).data)

    def _weight(self, shape: Shape, shape_block: Callable[[Floats], Floats]) -> FeatureMap:
        self._weights.append(_Weight(f"weight{len(self._weights)}", shape, shape_block))
        return FeatureMap(self._weights[-1].name, shape)


def _blocks(weight: _Weight, generator: np.random.Generator) -> Iterator[Floats]:
    rows, width = math.prod(weight.shape[:1]), math.prod(weight.shape[1:])
    step = max(1, _BLOCK // width)
    for first in range(0, rows, step):
        yield weight.shape_block(generator.random((min(step, rows - first), width), np.float32))


def _field_header(number: int, size: int) -> bytes:
    """What comes before `size` bytes of a length-delimited protobuf field."""
    header = bytearray([number << 3 | 2])
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])
