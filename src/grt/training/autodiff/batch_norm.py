"""Writes the forward pass and the gradients of BatchNormalization in training mode.

Unlike other operators, it computes something else in training than in inference, so `backward` replaces each
such node with a `BatchNormForm`. As in PyTorch, the running variance is unbiased.
"""

from gpustack.skeleton import UnsupportedOperator
from grt.model.flatten.values import Edge
from grt.training.autodiff.forward_node import ForwardNode, Gradients
from grt.training.autodiff.symbols import Symbol


class BatchNormForm:
    """One BatchNormalization. It uses the batch's statistics, unless its running ones are frozen."""

    def __init__(self, node: ForwardNode, updated: dict[Edge, Symbol]) -> None:
        """Adds the forward pass. `updated` has the running statistics so far, and gets this batch's."""
        self._x = x = node.x
        if x.rank < 2:
            raise UnsupportedOperator("an input with one axis cannot be trained")
        per_channel = (x.shape[1],) + (1,) * (x.rank - 2)
        scale, bias, mean, variance = (node.input(position).reshape(*per_channel) for position in range(1, 5))
        self._axes = [0, *range(2, x.rank)]  # all but the channels
        self._count = x.count // x.shape[1]  # of values in each channel
        self._frozen = mean.edge.tensor.known or variance.edge.tensor.known
        if not self._frozen:
            if self._count < 2:
                raise UnsupportedOperator("it has only one value for each channel; use a larger batch")
            momentum = node.call.number("momentum", 0.9)
            running = [updated.get(node.input(3).edge, mean), updated.get(node.input(4).edge, variance)]
            mean = x.sum(self._axes) / self._count
            deviation = x - mean
            variance = (deviation * deviation).sum(self._axes) / self._count
            of_batch = (mean, variance * (self._count / (self._count - 1)))
            for position, old, new in zip((3, 4), running, of_batch, strict=True):
                updated[node.input(position).edge] = old * momentum + new * (1 - momentum)
        self._mean = mean
        self._inverse_std = (variance + node.call.number("epsilon", 1e-5)).op("Sqrt").op("Reciprocal")
        self._factor = scale * self._inverse_std
        self.outputs = [(x - mean) * self._factor + bias]

    def gradients(self, of_outputs: Gradients) -> Gradients:
        """Returns the gradients of the input, the scale and the bias."""
        (g,) = filter(None, of_outputs)
        # The mean is subtracted again at each use, which costs less than storing the difference.
        x, mean, channels = self._x, self._mean, g.shape[1]
        bias_gradient = g.sum(self._axes)
        scale_gradient = (g * (x - mean)).sum(self._axes) * self._inverse_std
        if not self._frozen:  # the batch's mean and variance depend on the input too
            g = g - bias_gradient / self._count
            g = g - (x - mean) * (scale_gradient * self._inverse_std / self._count)
        return [g * self._factor, scale_gradient.reshape(channels), bias_gradient.reshape(channels)]
