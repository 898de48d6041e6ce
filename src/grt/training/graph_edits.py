"""Edits an exported graph so that training sees the model that was exported, for `parameters`."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from grt.model.load.nodes import all_nodes, domain_of


def switch_dropouts_off(graph: GraphProto) -> set[str]:
    """Sets each Dropout that is in training mode to inference mode, and returns the names of its results.

    PyTorch exports the Dropout inside a fused attention with a ratio but no mode, so such a one counts as in
    training mode if any other is.
    """
    nodes = [node for node in all_nodes(graph.node) if not domain_of(node.domain)]
    constants = {tensor.name: tensor for tensor in graph.initializer}
    switched: set[str] = set()
    without_mode: set[str] = set()
    for node in nodes:
        first = next(iter(node.input), "")
        if node.op_type == "Constant" and node.attribute:
            constants.update(dict.fromkeys(node.output, node.attribute[0].t))
        elif node.op_type == "Identity" and first in constants:
            constants.update(dict.fromkeys(node.output, constants[first]))
        elif node.op_type == "Dropout" and len(node.input) == 2:
            without_mode.update(node.output)
        elif node.op_type == "Dropout" and len(node.input) == 3:
            mode = constants.get(node.input[2])
            if mode and mode.data_type == TensorProto.BOOL and any([*mode.raw_data, *mode.int32_data]):
                del node.input[2 if node.input[1] else 1 :]
                switched.update(node.output)
    return switched and switched | without_mode


def tie_folded_heads(
    graph: GraphProto, stored: dict[str, TensorProto], tables: Sequence[str], is_frozen: Callable[[str], bool]
) -> bool:
    """Replaces each transposed copy of a table with a Transpose of it, and returns whether there was one.

    Such a copy is what folding constants makes of a language model's head that shares its embeddings.
    """
    found = False
    inputs = {value.name for value in graph.input}
    for table in (stored[name] for name in tables if len(stored[name].dims) == 2 and not is_frozen(name)):
        for position, head in reversed(list(enumerate(graph.initializer))):
            if head.name in (*tables, *inputs) or is_frozen(head.name) or not _is_transpose(head, table):
                continue
            graph.node.insert(0, helper.make_node("Transpose", [table.name], [head.name], perm=[1, 0]))
            del stored[head.name], graph.initializer[position]
            found = True
    return found


def _is_transpose(head: TensorProto, table: TensorProto) -> bool:
    """Two tensors that are filled with one number may be equal by chance."""
    if head.data_type != table.data_type or list(head.dims) != list(table.dims)[::-1]:
        return False
    values = numpy_helper.to_array(table)
    return bool(values.min() < values.max()) and np.array_equal(numpy_helper.to_array(head), values.T)
