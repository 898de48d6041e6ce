"""Holds the gradient rules of operators that cut, scatter, sort or rearrange elements.

`backward` looks them up in `RULES` and `JOINT_RULES`. In each rule, `g` is the gradient of the node's result.
"""

import math

import numpy as np

from gpustack.compiler.call import required
from gpustack.compiler.ir import constant
from gpustack.compiler.operators.sliding_window import read_axes
from gpustack.skeleton import UnsupportedOperator
from grt.training.autodiff.forward_node import ForwardNode, Gradients, JointRule, Rule
from grt.training.autodiff.symbols import Symbol, concat


def split(node: ForwardNode, of_parts: Gradients) -> Gradients:
    parts = [g or node.x.zeros(node.output(position).shape) for position, g in enumerate(of_parts)]
    return [concat(parts, node.call.integer("axis", 0))]


def top_k(node: ForwardNode, g: Symbol) -> Gradients:
    return [
        g.zeros(node.x.shape).op("ScatterElements", node.output(1), g, axis=node.call.integer("axis", -1))
    ]


def scatter(node: ForwardNode, g: Symbol) -> Gradients:
    """Returns the gradients of a ScatterND or a ScatterElements. Equal extremes share the gradient."""
    data, indices, updates = node.x, node.input(1), node.input(2)
    kind, attributes = (
        ("ND", {}) if node.op == "ScatterND" else ("Elements", {"axis": node.call.integer("axis", 0)})
    )

    def at_updates(tensor: Symbol) -> Symbol:
        return tensor.op(f"Gather{kind}", indices, **attributes)

    def added(own: Symbol, others: Symbol) -> Symbol:
        return own.op(f"Scatter{kind}", indices, others, reduction="add", **attributes)

    match node.call.choice("reduction", "none", "add", "mul", "max", "min", "mean"):
        case "none":
            return [
                g.op(f"Scatter{kind}", indices, g.zeros(updates.shape), **attributes),
                None,
                at_updates(g),
            ]
        case "add":
            return [g, None, at_updates(g)]
        case "mean":
            share = g / added(g.zeros(data.shape) + 1, g.zeros(updates.shape) + 1)
            return [share, None, at_updates(share)]
        case "max" | "min":
            stayed, won = data.op("Equal", node.y), updates.op("Equal", at_updates(node.y))
            share = g / added(stayed.where(1), won.where(1))
            return [stayed.where(share), None, won.where(at_updates(share))]
    raise UnsupportedOperator("reduction mul cannot be trained; add logarithms instead")


def _block_order(node: ForwardNode) -> tuple[int, bool]:
    """Returns the size of a DepthToSpace's or a SpaceToDepth's blocks, and whether the mode is DCR."""
    return node.call.integer("blocksize"), node.call.choice("mode", "DCR", "CRD") == "DCR"


def depth_to_space(node: ForwardNode, g: Symbol) -> Gradients:
    (block, depth_first), (batch, _, height, width) = _block_order(node), node.x.shape
    blocks = g.reshape(batch, g.shape[1], height, block, width, block)
    order = (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4)
    return [blocks.transpose(*order).reshape(*node.x.shape)]


def space_to_depth(node: ForwardNode, g: Symbol) -> Gradients:
    block, depth_first = _block_order(node)
    return [g.op("DepthToSpace", blocksize=block, mode="DCR" if depth_first else "CRD")]


def max_unpool(node: ForwardNode, g: Symbol) -> Gradients:
    return [g.reshape(g.count).op("Gather", node.input(1))]


def columns_to_image(node: ForwardNode, g: Symbol) -> Gradients:
    """Returns Col2Im's gradient, which cuts the image into blocks again."""
    block = required("block_shape", node.call.integer_list("block_shape", 2))
    axes, _ = read_axes(node.call, constant("float32", 0, g.shape), block, node.call.integers("dilations"))
    lengths = [axis.before + axis.length + axis.after for axis in axes]
    places = np.zeros((1, 1), np.int64)  # in the padded image, of each element of each block
    for axis, length in zip(axes, lengths, strict=True):
        own = np.add.outer(
            np.arange(axis.size) * axis.dilation, np.arange(axis.positions(False)) * axis.stride
        )
        places = (places[:, None, :, None] * length + own[:, None]).reshape(len(places) * axis.size, -1)
    padded = g.pad_to([axis.before for axis in axes], lengths).reshape(*g.shape[:2], math.prod(lengths))
    return [padded.op("Gather", g.indices(places), axis=2).reshape(*node.x.shape)]


RULES: dict[str, Rule] = {
    "TopK": top_k,
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), scatter),
    "DepthToSpace": depth_to_space,
    "SpaceToDepth": space_to_depth,
    "ReverseSequence": lambda node, g: [node.applied_to(g)],
    "MaxUnpool": max_unpool,
    "Col2Im": columns_to_image,
}
JOINT_RULES: dict[str, JointRule] = {"Split": split}
