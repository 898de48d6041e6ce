"""Trains one of the benchmark networks with PyTorch, as a baseline for grt's own training.

The training benchmark compares speeds with it, and the tests compare gradients. It interprets the ONNX graph
in eager mode, and supports only the operators of the convolutional classifiers in `grt_models`.
"""

from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

from grt.tensors.arrays import Array


def _run_node(op: str, attributes: dict[str, Any], x: Any, *others: Any) -> Any:
    match op:
        case "Conv":
            return functional.conv2d(x, *others, stride=attributes["strides"], padding=attributes["pads"][:2])
        case "BatchNormalization":
            return functional.batch_norm(x, *others[2:], *others[:2], training=True)
        case "Relu":
            return functional.relu(x)
        case "Add":
            return x + others[0]
        case "MaxPool":
            return functional.max_pool2d(x, attributes["kernel_shape"], attributes["strides"])
        case "GlobalAveragePool":
            return functional.adaptive_avg_pool2d(x, 1)
        case "Flatten":
            return x.flatten(1)
        case "Gemm":
            return functional.linear(x, *others)
        case "Softmax":  # the cross-entropy loss applies its own
            return x
    raise ValueError(f"the PyTorch baseline does not support the operator {op}")


class TorchNetwork:
    """An ONNX classifier with its weights as PyTorch tensors. `parameters` are the trainable ones."""

    def __init__(self, model: onnx.ModelProto, channels_last: bool = False, dtype: str = "float32") -> None:
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        self._dtype = dtype
        self._nodes = [
            (node, {field.name: helper.get_attribute_value(field) for field in node.attribute})
            for node in model.graph.node
        ]
        self.tensors = {
            weight.name: self._tensor(numpy_helper.to_array(weight)) for weight in model.graph.initializer
        }
        # Only a batch normalisation has inputs past the third: its mean and variance, which are not trained.
        running_statistics = {name for node in model.graph.node for name in node.input[3:]}
        self.parameters = [
            tensor.requires_grad_() for name, tensor in self.tensors.items() if name not in running_statistics
        ]

    def step(self, optimiser: Any, images: Array, labels: Array) -> float:
        """Takes one step of the optimiser on a batch, and returns the cross-entropy loss before it."""
        values = self.tensors | {"input": self._tensor(images)}
        for node, attributes in self._nodes:
            values[node.output[0]] = _run_node(
                node.op_type, attributes, *(values[name] for name in node.input)
            )
        loss = functional.cross_entropy(values["output"], torch.from_numpy(labels))
        del values  # as in a module's forward pass, only what the gradients need stays alive
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return float(loss.detach())

    def _tensor(self, array: Array) -> Any:
        tensor = torch.from_numpy(array.astype(self._dtype))
        return tensor.contiguous(memory_format=self._layout) if array.ndim == 4 else tensor
