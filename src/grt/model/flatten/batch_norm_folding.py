"""Folds batch normalisations into the convolutions before them: by structure, never by value."""

from collections import Counter
from collections.abc import Sequence

from gpustack.compiler.ir import Tensor, constant, stored
from gpustack.compiler.lowering import Lowerer
from gpustack.compiler.views import reshape
from grt.model.flatten.values import Edge, FlatNode, nodes_behind


def fold_batch_norms(outputs: Sequence[Edge], lowerer: Lowerer) -> None:
    steps = nodes_behind(outputs)
    uses = Counter([*outputs, *(edge for step in steps for edge in step.edges())])
    for step in steps:
        infers = step.op == "BatchNormalization" and step.outputs == 1
        if infers and not step.attributes.get("training_mode") and uses[step.edges()[0]] == 1:
            _fold(step, lowerer)


def _fold(norm: FlatNode, lowerer: Lowerer) -> None:
    """Turns the normalisation into the convolution that has its result, if there is one."""
    convolved, *statistics = norm.edges()
    conv = convolved.node
    if conv is None or conv.op != "Conv":
        return
    images, filters, *bias = conv.edges()
    if not all(edge.tensor.known for edge in (filters, *bias, *statistics)) or not filters.tensor.count:
        return
    scale, shift, mean, variance = (edge.tensor for edge in statistics)

    def zeros(like: Tensor) -> Tensor:
        return stored(constant(like.dtype, 0, scale.shape))

    def normalised(weights: Tensor, shift: Tensor, mean: Tensor) -> Tensor:
        """Their first axis is the convolution's output channel, so they are a batch of one."""
        batch = reshape(weights, (1, weights.shape[0], weights.count // weights.shape[0]))
        (result,) = lowerer.lower(
            norm.op, (batch, scale, shift, mean, variance), norm.attributes, 1, norm.opset
        )
        return reshape(result, weights.shape)

    new_filters = normalised(filters.tensor, zeros(shift), zeros(mean))
    new_bias = normalised(bias[0].tensor if bias else zeros(filters.tensor), shift, mean)
    norm.inputs = [images, Edge(filters.name, new_filters), Edge(statistics[1].name, new_bias)]
    norm.op, norm.opset, norm.attributes = conv.op, conv.opset, conv.attributes
