"""One of the zoo's convolutional classifiers, trained by PyTorch, to compare with."""

from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

from grt.tensors.arrays import Array


def _layer(op: str, settings: dict[str, Any], x: Any, *others: Any) -> Any:
    match op:
        case "Conv":
            return functional.conv2d(x, *others, stride=settings["strides"], padding=settings["pads"][:2])
        case "BatchNormalization":
            return functional.batch_norm(x, *others[2:], *others[:2], training=True)
        case "Relu":
            return functional.relu(x)
        case "Add":
            return x + others[0]
        case "MaxPool":
            return functional.max_pool2d(x, settings["kernel_shape"], settings["strides"])
        case "GlobalAveragePool":
            return functional.adaptive_avg_pool2d(x, 1)
        case "Flatten":
            return x.flatten(1)
        case "Gemm":
            return functional.linear(x, *others)
        case "Softmax":  # the loss has its own
            return x
    raise ValueError(f"no network that is trained here has a {op}")


class TorchNetwork:
    def __init__(self, model: onnx.ModelProto, channels_last: bool = False, dtype: str = "float32") -> None:
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        self._dtype = dtype
        self._nodes = [
            (node, {it.name: helper.get_attribute_value(it) for it in node.attribute})
            for node in model.graph.node
        ]
        self.tensors = {it.name: self._tensor(numpy_helper.to_array(it)) for it in model.graph.initializer}
        running = {name for node in model.graph.node for name in node.input[3:]}
        self.parameters = [
            each.requires_grad_() for name, each in self.tensors.items() if name not in running
        ]

    def step(self, optimiser: Any, images: Array, labels: Array) -> float:
        values = self.tensors | {"input": self._tensor(images)}
        for node, attributes in self._nodes:
            values[node.output[0]] = _layer(node.op_type, attributes, *(values[name] for name in node.input))
        loss = functional.cross_entropy(values["output"], torch.from_numpy(labels))
        del values  # as in a module's forward pass, only what the gradients need stays alive
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return float(loss.detach())

    def _tensor(self, array: Array) -> Any:
        tensor = torch.from_numpy(array.astype(self._dtype))
        return tensor.contiguous(memory_format=self._layout) if array.ndim == 4 else tensor
