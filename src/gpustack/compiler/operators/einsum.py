"""Lowers ONNX's Einsum operator to a sequence of matrix products over views of its operands.

A label is one subscript of the equation. Operands are contracted in pairs, and a label is summed away as soon
as neither the output nor a remaining operand needs it.
"""

import math
import re
from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

from gpustack.compiler.assumptions import equal
from gpustack.compiler.call import Call
from gpustack.compiler.dtypes import NUMBERS
from gpustack.compiler.ir import Tensor, Value, cast, same_type, widened
from gpustack.compiler.operators.matmul import product
from gpustack.compiler.operators.reduction import reduce
from gpustack.compiler.table import operator
from gpustack.compiler.views import reshape, transpose
from gpustack.skeleton import SkeletonError

MAX_OPERANDS = 256
_SUBSCRIPTS = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")

# A letter, or for an axis under an ellipsis its distance from the ellipsis's end.
Label = str | int


class _Factor(NamedTuple):
    """An operand or a partial result, with a distinct label for each axis. No axis has size 1."""

    value: Value
    labels: list[Label]

    def size(self, labels: Sequence[Label]) -> tuple[int, ...]:
        return tuple(self.value.shape[self.labels.index(label)] for label in labels)

    def grouped(self, *groups: Sequence[Label]) -> Tensor:
        """Returns the value transposed and reshaped to have one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        return reshape(transpose(self.value, order), tuple(math.prod(self.size(group)) for group in groups))

    def summed_to(self, needed: Container[Label]) -> "_Factor":
        """Sums over the axes whose labels are not `needed`."""
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        if not axes:
            return self
        kept = [label for label in self.labels if label in needed]
        return _Factor(reshape(reduce("sum", self.value, axes), self.size(kept)), kept)


@operator("Einsum")
def einsum(call: Call) -> Value:
    if call.arity > MAX_OPERANDS:
        raise SkeletonError(f"{call.arity:,} operands exceed the limit of {MAX_OPERANDS}")
    operands = [call.input(position, NUMBERS) for position in range(max(call.arity, 1))]
    dtype = same_type(*operands)
    subscripts, output = parse_equation(call.text("equation"), operands)
    sizes = _label_sizes(operands, subscripts)
    result, *rest = map(_make_factor, operands, subscripts)
    while rest:
        # The factor that shares the most labels goes first, which keeps outer products out of a chain.
        shared = [len(set(result.labels).intersection(factor.labels)) for factor in rest]
        partner = rest.pop(shared.index(max(shared)))
        result = _contract(result, partner, set(output).union(*(factor.labels for factor in rest)))
    result = result.summed_to(output)
    y = result.grouped(*([label] if sizes[label] != 1 else [] for label in output))
    return cast(y, dtype)


def parse_equation(equation: str, operands: Sequence[Value]) -> tuple[list[list[Label]], list[Label]]:
    """Returns the labels of each operand, and those of the output."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise SkeletonError(f"the equation has {len(terms)} operands, and the node has {len(operands)}")
    subscripts = []
    for term, operand in zip(terms, operands, strict=True):
        subscripts.append(_parse_labels(term, operand.rank - len(term.replace("...", ""))))
        if len(subscripts[-1]) != operand.rank:
            raise SkeletonError(f"subscripts {term!r:.60} do not fit shape {list(operand.shape)}")
    uses = Counter(label for labels in subscripts for label in labels)
    if not arrow:
        right = "..." + "".join(
            sorted(label for label in uses if isinstance(label, str) and uses[label] == 1)
        )
    output = _parse_labels(right, sum(isinstance(label, int) for label in uses))
    if len(set(output)) < len(output) or not uses.keys() >= set(output):
        raise SkeletonError(
            f"the output's subscripts {right!r:.60} must differ, and each must appear in an operand"
        )
    return subscripts, output


def _parse_labels(term: str, unnamed: int) -> list[Label]:
    """Returns the labels of one term of the equation, whose ellipsis stands for `unnamed` axes."""
    match = _SUBSCRIPTS.fullmatch(term)
    if not match:
        raise SkeletonError(f"subscripts {term!r:.60} must be letters, with at most one ellipsis")
    return [*match[1], *range(unnamed if match[2] else 0, 0, -1), *match[3]]


def _label_sizes(operands: Sequence[Value], subscripts: Sequence[list[Label]]) -> dict[Label, int]:
    """Returns the size of each label. Between operands, a size of 1 broadcasts."""
    sizes: dict[Label, int] = {}
    for operand, labels in zip(operands, subscripts, strict=True):
        for label, size in zip(labels, operand.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            if not (
                (size == 1 or equal(size, sizes[label])) and equal(size, operand.shape[labels.index(label)])
            ):
                name = repr(label) if isinstance(label, str) else "the ellipsis"
                raise SkeletonError(f"{name} stands for different sizes, one in shape {list(operand.shape)}")
    return sizes


def _make_factor(operand: Tensor, labels: Sequence[Label]) -> _Factor:
    """Returns an operand as a factor. A repeated label selects a diagonal, by adding up its axes' strides."""
    axes: dict[Label, tuple[int, int]] = {}
    for label, size, stride in zip(labels, operand.shape, operand.strides, strict=True):
        if size != 1:
            axes[label] = (size, axes.get(label, (size, 0))[1] + stride)
    shape = tuple(size for size, _ in axes.values())
    strides = tuple(step for _, step in axes.values())
    return _Factor(Tensor(operand.buffer, operand.dtype, shape, strides, operand.offset), list(axes))


def _contract(a: _Factor, b: _Factor, needed: set[Label]) -> _Factor:
    """Multiplies two factors, and sums over the labels that are not `needed` later."""
    a, b = a.summed_to(needed.union(b.labels)), b.summed_to(needed.union(a.labels))
    if a.value.dtype != b.value.dtype:  # one is already a sum
        a = _Factor(widened(a.value), a.labels)
        b = _Factor(widened(b.value), b.labels)
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    stack = [[label] for label in batch]
    y: Value
    if inner:
        y = product(a.grouped(*stack, rows, inner), b.grouped(*stack, inner, columns))
    else:
        y = widened(a.grouped(*stack, rows, [])) * widened(b.grouped(*stack, [], columns))
    return _Factor(reshape(y, a.size(batch + rows) + b.size(columns)), batch + rows + columns)
