"""Writes the losses of a training step, each with its gradient and with what it counts as a right answer.

A loss is a sum of terms, one for each label or target. The step divides by their count only after it has
added up all the shares of a batch, since ignored labels make that count differ from share to share.
"""

import math
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from gpuspec.shaders import Shape
from grt.errors import InputError
from grt.tensors.arrays import shape_text
from grt.training.autodiff.forward_node import ForwardNode
from grt.training.autodiff.gradients import softmax_axes
from grt.training.autodiff.symbols import Symbol, concat
from grt.training.wiring import RESHAPES
from grt_trust.jobs.training_manifest import IGNORED_LABEL

LABELS, TARGETS = "labels", "targets"

_MAX_CLASSES = 1 << 24  # a float32 holds every integer up to this


class LossTerms(NamedTuple):
    """A loss on one batch. The first three have an element for each label or target."""

    losses: Symbol
    correct: Symbol  # 1 where the prediction is right, and otherwise 0
    counted: Symbol  # 0 where the label is ignored, and otherwise 1
    gradient: Symbol  # of the sum of `losses`, for the prediction

    def scores(self) -> Symbol:
        """Returns a row for each example: its sums of `losses`, `correct` and `counted`."""
        batch = self.losses.shape[0]
        return concat([part.reshape(batch, part.count // batch).sum([1]) for part in self[:3]], axis=1)


class Loss:
    """The squared error, and the base of the other losses."""

    field, dtype = TARGETS, "float32"  # of the step's input that has the right answers

    def prediction(self, output: Symbol) -> Symbol:
        """Returns what the loss takes from the model."""
        return output

    def classes(self, prediction: Symbol) -> int:
        return 0

    def truth_shape(self, prediction: Symbol) -> Shape:
        return prediction.shape

    def terms(self, prediction: Symbol, truth: Symbol) -> LossTerms:
        error = prediction - truth
        return LossTerms(error * error, _filled(error, 0), _filled(error, 1), error * 2)


class BinaryCrossEntropy(Loss):
    """Takes logits, and targets from 0 to 1, as PyTorch's `BCEWithLogitsLoss` does."""

    def prediction(self, output: Symbol) -> Symbol:
        """Returns the output without the model's last sigmoid, if it has one."""
        node = _last_operator(output)
        return node.x.reshape(*output.shape) if node and node.op == "Sigmoid" else output

    def terms(self, prediction: Symbol, truth: Symbol) -> LossTerms:
        losses = prediction.op("Relu") - prediction * truth + (-prediction.op("Abs")).op("Softplus")
        correct = (prediction > 0).op("Xor", truth > 0.5).where(0, 1)
        return LossTerms(losses, correct, _filled(losses, 1), prediction.op("Sigmoid") - truth)


class CrossEntropy(Loss):
    """Takes logits with the classes on the second axis, as PyTorch's `CrossEntropyLoss` does."""

    field, dtype = LABELS, "int64"
    axis, axis_name = 1, "second"

    def prediction(self, output: Symbol) -> Symbol:
        """Returns the output without the model's last softmax, if it has one."""
        if output.rank < 2 or not 2 <= self.classes(output) <= _MAX_CLASSES:
            raise InputError(
                f"cross-entropy needs a {self.axis_name} axis of classes, and the output is "
                f"{shape_text(output.shape)}; give it two or more classes, or use binary-cross-entropy or "
                "squared-error"
            )
        node = _last_operator(output)
        if not node or node.op not in ("Softmax", "LogSoftmax"):
            return output
        axes = softmax_axes(node)
        rows = math.prod(node.x.shape[: axes[0]])
        classes = math.prod(node.x.shape[axis] for axis in axes)
        if (rows, classes) != (math.prod(output.shape[: self.axis]), self.classes(output)):
            raise InputError(
                f"the model's last {node.op} is not over the output's {self.axis_name} axis; put the classes "
                "there, or choose between cross-entropy and token-cross-entropy"
            )
        return node.x.reshape(*output.shape)

    def classes(self, prediction: Symbol) -> int:
        return prediction.shape[self.axis]

    def truth_shape(self, prediction: Symbol) -> Shape:
        """Returns the logits' shape without the classes. If an example has one label, that is a scalar."""
        batch, *rest = (size for axis, size in enumerate(prediction.shape) if axis != self._axis(prediction))
        return (batch, *rest) if math.prod(rest) > 1 else (batch,)

    def terms(self, prediction: Symbol, truth: Symbol) -> LossTerms:
        axis, classes = self._axis(prediction), self.classes(prediction)
        before, after = prediction.shape[:axis], prediction.shape[axis + 1 :]
        labels = truth.reshape(*before, 1, *after)
        numbers = labels.op("Cast", to=TensorProto.FLOAT)
        ignored = numbers.op("Equal", float(IGNORED_LABEL))
        logs = prediction.op("LogSoftmax", axis=axis)
        chosen = logs.op(
            "GatherElements", ignored.where(0, numbers).op("Cast", to=TensorProto.INT64), axis=axis
        )
        correct = prediction.op("ArgMax", axis=axis).op("Equal", labels).where(1)
        # The comparison is fused into the gradient's job, so no one-hot tensor is ever stored.
        is_label = numbers.op(
            "Equal", logs.constant(np.arange(classes).reshape(classes, *(1 for _ in after)))
        )
        gradient = ignored.where(0, logs.op("Exp") - is_label.where(1))
        return LossTerms(ignored.where(0, -chosen), correct, ignored.where(0, 1), gradient)

    def _axis(self, prediction: Symbol) -> int:
        return self.axis % prediction.rank


class TokenCrossEntropy(CrossEntropy):
    """Takes logits with the classes on the last axis, as a transformer gives them for each token."""

    axis, axis_name = -1, "last"


LOSSES = {
    "cross-entropy": CrossEntropy(),
    "token-cross-entropy": TokenCrossEntropy(),
    "binary-cross-entropy": BinaryCrossEntropy(),
    "squared-error": Loss(),
}


def _filled(like: Symbol, value: float) -> Symbol:
    return like.constant(value).expand(like.shape)


def _last_operator(output: Symbol) -> ForwardNode | None:
    """Returns the node that computes the output's values, whatever their shape."""
    edge = output.edge
    while edge.node and edge.node.op in RESHAPES:
        edge = edge.node.edges()[0]
    return ForwardNode(output.builder, edge.node, edge) if edge.node else None
