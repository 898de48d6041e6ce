"""Describes what the recorder learns of a model, from the bytes that are sent and from nothing else."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gpuspec.sizes import varies
from gpustack import skeleton
from gpustack.compiler import lower_skeleton
from gpustack.compiler.ir import Tensor
from gpustack.skeleton import FixedInput, Node, Structural
from grt.model.load.input_shapes import read_pin


def disclosure(data: bytes) -> dict[str, Any]:
    """Returns a skeleton for JSON. Tensors go by their numbers, and a size that varies by its range."""
    plan = skeleton.decode(data)
    tensors = [_tensor(number, tensor) for number, tensor in enumerate(lower_skeleton(plan))]
    defined = len(plan.inputs) + len(plan.weights)
    facts = {
        "bytes": len(data),
        "sha256": hashlib.sha256(data).hexdigest(),
        "opset": plan.opset,
        "operators": dict(Counter(node.op for node in plan.nodes).most_common()),
        "inputs": tensors[: len(plan.inputs)],
        "weights": tensors[len(plan.inputs) : defined],
        "outputs": [tensors[number] for number in plan.outputs],
        "pins": _pins(skeleton.decode_input_spec(plan.input_spec).inputs),
    }
    nodes = []
    for node in plan.nodes:
        nodes.append(_node(node, plan.opset, tensors[defined : defined + node.outputs]))
        defined += node.outputs
    return facts | {"nodes": nodes}


def _tensor(number: int, tensor: Tensor) -> dict[str, Any]:
    return {"tensor": number, "dtype": tensor.dtype, "shape": _plain(tensor.shape)}


def _pins(inputs: Sequence[FixedInput]) -> list[dict[str, Any]]:
    return [
        {"input": position} | _value(Structural(fixed.dtype, fixed.shape, tuple(pin.ravel().tolist())))
        for position, fixed in enumerate(inputs)
        if (pin := read_pin(fixed)) is not None
    ]


def _node(node: Node, opset: int, outputs: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "op": node.op,
        "opset": node.opset or opset,
        "inputs": [_value(source) if isinstance(source, Structural) else source for source in node.inputs],
        "attributes": {name: _plain(value) for name, value in node.attributes.items()},
        "outputs": outputs,
    }


def _value(value: Structural) -> dict[str, Any]:
    return {"dtype": value.dtype, "shape": list(value.shape), "items": _plain(value.items)}


def _plain(value: object) -> object:
    """Returns a value for JSON, which needs text for an infinity, a NaN or a size that varies."""
    if varies(value):
        return str(value)
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
