"""Folds each batch normalisation into the convolution before it, so that the GPU computes only the latter.

`GraphSplit` does this to the flat graph before it writes the skeleton. The choice depends only on the graph's
structure and never on the weights' values, so the skeleton reveals nothing about them.
"""

from collections import Counter
from collections.abc import Sequence

from gpustack.compiler.ir import Tensor, constant, stored
from gpustack.compiler.lowering import Lowerer
from gpustack.compiler.views import reshape
from grt.model.flatten.values import Edge, FlatNode, nodes_behind


def fold_batch_norms(outputs: Sequence[Edge], checking: list[FlatNode], lowerer: Lowerer) -> None:
    """Rewrites, in place, the nodes behind `outputs`. A convolution whose result has other uses is kept.

    `checking` lists the nodes that check sizes, and is brought up to date.
    """
    nodes = nodes_behind(outputs, checking)
    uses = Counter([*outputs, *(edge for node in nodes for edge in node.edges())])
    for node in nodes:
        if node.op != "BatchNormalization":
            continue
        for_inference = node.outputs == 1 and not node.attributes.get("training_mode")
        if for_inference and uses[node.edges()[0]] == 1:
            _fold(node, lowerer)
            if node.checks:
                checking.append(node)


def _fold(norm: FlatNode, lowerer: Lowerer) -> None:
    """Turns the normalisation into an equivalent convolution, if it follows one and all weights are known."""
    convolved, *statistics = norm.edges()
    conv = convolved.node
    if conv is None or conv.op != "Conv" or conv.branch != norm.branch or norm.checks:
        return
    images, filters, *bias = conv.edges()
    if not filters.tensor.count or any(
        edge.node or not edge.tensor.known for edge in (filters, *bias, *statistics)
    ):
        return
    scale, shift, mean, variance = (edge.tensor for edge in statistics)

    def zeros(like: Tensor) -> Tensor:
        return stored(constant(like.dtype, 0, scale.shape))

    def normalised(weights: Tensor, shift: Tensor, mean: Tensor) -> Tensor:
        """Normalises filters or a bias as a batch of one, since their first axis is the output channel."""
        batch = reshape(weights, (1, weights.shape[0], weights.count // weights.shape[0]))
        (result,) = lowerer.lower(
            norm.op, (batch, scale, shift, mean, variance), norm.attributes, 1, norm.opset
        )
        return reshape(result, weights.shape)

    new_filters = normalised(filters.tensor, zeros(shift), zeros(mean))
    new_bias = normalised(bias[0].tensor if bias else zeros(filters.tensor), shift, mean)
    norm.inputs = [images, Edge(filters.name, new_filters), Edge(statistics[1].name, new_bias)]
    norm.op, norm.opset, norm.attributes = conv.op, conv.opset, conv.attributes
    norm.number, norm.checks, conv.checks = conv.number, conv.checks, None
