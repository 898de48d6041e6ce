"""Provides the layers from which the zoo's networks are built, with random weights and tracked shapes."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grt_models.onnx_writer import OnnxWriter, tensor_info

Shape = tuple[int, ...]
Floats = NDArray[np.float32]

_BLOCK = 1 << 20  # elements drawn at once
# Keeps the variance through a ReLU, for filters of zero mean (Brock, De and Smith, 2021).
_RELU_GAIN = math.sqrt(2 / (1 - 1 / math.pi))


class FeatureMap(NamedTuple):
    """The name and shape of a tensor between layers, or of a weight."""

    name: str
    shape: Shape


class ZooNetwork:
    """A network that grows layer by layer. Its name seeds its weights, so they are the same every time."""

    def __init__(self, name: str, input_shape: Shape) -> None:
        self._writer = OnnxWriter(name)
        self._generator = np.random.default_rng(list(name.encode()))
        self._weight_numbers = itertools.count()
        self.input = FeatureMap(self._writer.input("input", np.float32, *input_shape), input_shape)
        self._last = self.input

    def node(self, op: str, *inputs: FeatureMap, shape: Shape | None = None, **attributes: Any) -> FeatureMap:
        """Adds any operator. The result has the first input's shape, unless another is given."""
        name = f"{op.lower()}{len(self._writer.nodes)}"
        self._writer.add_node(op, [tensor.name for tensor in inputs], name, name, **attributes)
        self._last = FeatureMap(name, shape or inputs[0].shape)
        return self._last

    def uniform(self, shape: Shape, low: float, high: float) -> FeatureMap:
        """Adds a weight that is drawn uniformly from `low` to `high`."""
        return self._weight(shape, lambda draws: draws * np.float32(high - low) + np.float32(low))

    def filters(self, shape: Shape, gain: float) -> FeatureMap:
        """Adds random filters, each of which sums to zero.

        Otherwise a deep network with random weights would give the same answer for all inputs.
        """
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
        return self.node("BatchNormalization", x, *(self.uniform(x.shape[1:2], *bounds) for bounds in ranges))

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

    def finish(self) -> OnnxWriter:
        """Makes the last node's result the output, and returns the model, ready to be written."""
        self._writer.nodes[-1].output[0] = "output"
        self._writer.outputs.append(tensor_info("output", np.float32, self._last.shape))
        return self._writer

    def _weight(self, shape: Shape, transform: Callable[[Floats], Floats]) -> FeatureMap:
        """Adds a weight. `transform` makes some of its rows out of uniform draws from 0 to 1."""
        name = f"weight{next(self._weight_numbers)}"
        return FeatureMap(self._writer.weight(name, shape, map(transform, self._draw_rows(shape))), shape)

    def _draw_rows(self, shape: Shape) -> Iterator[Floats]:
        rows, width = math.prod(shape[:1]), math.prod(shape[1:])
        step = max(1, _BLOCK // width)
        for first in range(0, rows, step):
            yield self._generator.random((min(step, rows - first), width), np.float32)
