"""Lists the operators that training writes in another form than inference, in `FORMS`.

`backward` makes a form for each such node, in the order of the forward pass. Whatever read the node's results
then reads the form's `outputs`.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from grt.model.flatten.values import Edge
from grt.training.autodiff.attention_gradients import AttentionForm
from grt.training.autodiff.batch_norm import BatchNormForm
from grt.training.autodiff.block_gradients import BlockProductForm
from grt.training.autodiff.dropout import DropoutForm
from grt.training.autodiff.forward_node import ForwardNode, Gradients
from grt.training.autodiff.symbols import Symbol
from grt.training.parameters import BATCH_NORM


class TrainingForm(Protocol):
    """One node as training computes it. Making it adds its forward pass to the graph."""

    @property
    def outputs(self) -> Sequence[Symbol]:
        """The tensors that replace the node's results. If there are none, the node stays as it is."""

    def gradients(self, of_outputs: Gradients) -> Gradients:
        """Returns the gradients of the node's inputs, as a joint rule does."""


@dataclass
class TrainingMode:
    """What the forms of one forward pass share."""

    # The nodes that the model had in training mode, each by the name of its result (`ForwardNode.name`).
    nodes: Container[str] = ()
    # The new value of each running mean and variance, which the forms fill in.
    statistics: dict[Edge, Symbol] = field(default_factory=dict)


FORMS: dict[str, Callable[[ForwardNode, TrainingMode], TrainingForm]] = {
    BATCH_NORM: lambda node, mode: BatchNormForm(node, mode.statistics),
    "Attention": lambda node, mode: AttentionForm(node),
    "Dropout": lambda node, mode: DropoutForm(node, node.name in mode.nodes),
    "BlockProduct": lambda node, mode: BlockProductForm(node),
}
