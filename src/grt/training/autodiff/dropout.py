"""Writes the forward pass and the gradient of a Dropout that the model has in training mode.

Each node draws from a stream of its own. The draws follow from the seed that the replayer sets for the run,
and never from the node's `seed` attribute, with which every step would drop the same elements.
"""

from gpustack.skeleton import UnsupportedOperator
from grt.training.autodiff.forward_node import ForwardNode, Gradients
from grt.training.autodiff.symbols import Symbol

_DEFAULT_RATIO = 0.5


class DropoutForm:
    """One Dropout. Unless it is `active` it stays as it is, which is the identity."""

    def __init__(self, node: ForwardNode, active: bool) -> None:
        self.outputs: list[Symbol] = []
        self._kept: Symbol | None = None
        if not active:
            return
        x, given = node.x, node.optional(1)
        ratio = given.known_number() if given else _DEFAULT_RATIO
        if ratio is None or not 0 <= ratio < 1:
            raise UnsupportedOperator("its ratio must be a constant from 0 to below 1")
        if ratio == 0:
            return
        draws = x.builder("RandomDraw", x.shape, normal=0, stream=x.builder.new_random_stream())
        self._kept = Symbol(x.builder, draws).op("GreaterOrEqual", ratio)
        self._factor = 1 / (1 - ratio)
        self.outputs = [self._dropped(x), self._kept]

    def gradients(self, of_outputs: Gradients) -> Gradients:
        g = of_outputs[0]
        return [g and self._dropped(g)]

    def _dropped(self, x: Symbol) -> Symbol:
        return self._kept.where(x * self._factor) if self._kept else x
