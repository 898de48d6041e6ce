"""Implements BatchNormalization in training mode. As in PyTorch, the running variance is unbiased."""

from collections.abc import Mapping

from gpustack.skeleton import UnsupportedOperator
from grt.model.flatten.values import Edge
from grt.training.autodiff.forward_node import ForwardNode
from grt.training.autodiff.symbols import Symbol


class BatchNorm:
    """One BatchNormalization. It uses the batch's statistics, unless its running ones are frozen."""

    def __init__(self, node: ForwardNode, updated: Mapping[Edge, Symbol]) -> None:
        """Adds the forward pass. `updated` has the running statistics after earlier uses of this layer."""
        self._x = x = node.x
        if x.rank < 2:
            raise UnsupportedOperator("an input with one axis cannot be trained")
        scale, bias, mean, variance = (
            node.input(n).reshape(x.shape[1], *[1] * (x.rank - 2)) for n in range(1, 5)
        )
        self._axes, self._count = [0, *range(2, x.rank)], x.count // x.shape[1]
        self._frozen = mean.edge.tensor.known or variance.edge.tensor.known
        self.statistics: list[Symbol] = []  # the running ones, after this batch
        if not self._frozen:
            if self._count < 2:
                raise UnsupportedOperator("it has one value for each channel; use a larger batch")
            momentum = node.call.number("momentum", 0.9)
            running = [updated.get(node.input(3).edge, mean), updated.get(node.input(4).edge, variance)]
            mean = x.sum(self._axes) / self._count
            deviation = x - mean
            variance = (deviation * deviation).sum(self._axes) / self._count
            found = (mean, variance * (self._count / (self._count - 1)))
            self.statistics = [
                old * momentum + new * (1 - momentum) for old, new in zip(running, found, strict=True)
            ]
        self._mean = mean
        self._inverse = (variance + node.call.number("epsilon", 1e-5)).op("Sqrt").op("Reciprocal")
        self._factor = scale * self._inverse
        self.y = (x - mean) * self._factor + bias

    def gradients(self, g: Symbol) -> list[Symbol]:
        # The mean is subtracted again at each use, which costs less than storing the difference.
        x, mean, channels = self._x, self._mean, g.shape[1]
        of_bias, of_scale = g.sum(self._axes), (g * (x - mean)).sum(self._axes) * self._inverse
        if not self._frozen:
            g = g - of_bias / self._count - (x - mean) * (of_scale * self._inverse / self._count)
        return [g * self._factor, of_scale.reshape(channels), of_bias.reshape(channels)]
