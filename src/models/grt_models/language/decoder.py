"""Writes the layers of a model of any family into a graph.

Each job costs time in decoding, so queries, keys and values come from one product where their types allow,
and queries and keys turn together.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from grt_models.language.activations import ACTIVATIONS
from grt_models.language.design import Design
from grt_models.language.families import Projections
from grt_models.language.low_rank import AdaptedMatrix, AnyAdapter, LowRank, NewAdapter, Rows
from grt_models.language.peft_files import Module
from grt_models.language.rope import Rope
from grt_models.language.tensors import Array, StoredTensor
from grt_models.language.weights import Matrix, Projection, Weights
from grt_models.onnx_writer import OnnxWriter

# From queries, keys and values [tokens, heads, size] to [tokens, width]. The number of tokens varies.
Attend = Callable[[str, str, str], str]
_Norm = Callable[[str], str]
_Product = Matrix | AdaptedMatrix

_RMS_OPSET = 23  # the first that has RMSNormalization


class _Heads(NamedTuple):
    """One product that gives queries, keys or values, or several of them in that order."""

    matrix: _Product
    turned: Sequence[int]  # how many heads of queries and of keys it gives, for those that it gives
    plain: Sequence[int]  # likewise of values
    norm: _Norm | None  # of the heads that turn


class _Layer(NamedTuple):
    attention_norm: _Norm
    attention_in: Sequence[_Heads]
    attention_out: _Product
    mlp_norm: _Norm
    mlp_in: Sequence[_Product]
    mlp_out: _Product
    result_norms: Sequence[_Norm]


class _Part(NamedTuple):
    """A projection as the model's file holds it, and as an adapter knows it."""

    stored: Projection
    rows: Rows


class _LayerParts(NamedTuple):
    attention_in: list[_Part]
    attention_out: list[_Part]
    mlp_in: list[_Part]
    mlp_out: list[_Part]


class Decoder:
    """Making one finds all of the weights and checks their shapes. Each pass starts with `embed`."""

    def __init__(
        self,
        graph: OnnxWriter,
        design: Design,
        weights: Weights,
        context: int,
        at_most: bool,
        adapter: AnyAdapter | None,
    ) -> None:
        self._g, self._design, self._weights = graph, design, weights
        self._family, names = design.family, design.family.names
        self.layers, self.longest = len(design.layers), design.longest
        self.heads, self.kept_heads, self.head_size = design.heads, design.kept_heads, design.head_size

        # The parties to training derive its graph without the weights, so no value may decide it.
        by_value = not isinstance(adapter, NewAdapter)
        embedding, head = weights.embedding_and_head(names.embedding, names.head, design.tied, by_value)
        self.words = weights.checkpoint.tensor(f"{head}.weight", None, design.width).shape[0]
        self._embedding = weights.matrix([weights.projection(embedding, self.words, design.width)])
        self._positions = None
        if names.positions:
            table = weights.checkpoint.tensor(f"{names.positions}.weight", None, design.width)
            self._positions = Matrix(graph, f"{names.positions}.weight", table)
            self.longest = min(self.longest, table.shape[0])
        self.context = min(context, self.longest) if at_most else context
        found = [self._find_parts(number) for number in range(self.layers)]
        modules = dict.fromkeys(part.rows.module for layer in found for parts in layer for part in parts)
        self.adapter = LowRank(graph, adapter, modules, self._family.original_names or names)
        self._layers = [self._layer_of(number, parts) for number, parts in enumerate(found)]
        self._final_norm = self._norm(names.final_norm)
        self._head = weights.matrix([weights.projection(head, self.words, design.width)])
        self.quantised = weights.quantised  # whether any weight is quantised in blocks
        self._turns: dict[Rope, tuple[str, str]] = {}

    def attention_scale(self, number: int) -> float:
        return self._design.layers[number].attention_scale

    def window(self, number: int) -> int | None:
        """Returns how many of the latest tokens each one sees in a layer, with itself, or None for all."""
        return self._design.layers[number].window

    def embed(self, tokens: str, positions: str) -> str:
        g = self._g
        ropes = dict.fromkeys(layer.rope for layer in self._design.layers if layer.rope)
        self._turns = {rope: self._look_up_turns(n, rope, positions) for n, rope in enumerate(ropes)}
        x = self._embedding.look_up(tokens)
        if self._family.scaled_embedding:
            x = g("Mul", x, math.sqrt(self._design.width))
        return g("Add", x, self._positions.look_up(positions)) if self._positions else x

    def layer(self, number: int, x: str, attend: Attend) -> str:
        g, layer, rope = self._g, self._layers[number], self._design.layers[number].rope

        def added(x: str, result: str, place: int) -> str:
            return g("Add", x, layer.result_norms[place](result) if layer.result_norms else result)

        h = layer.attention_norm(x)
        queries, keys, values = (
            part for heads in layer.attention_in for part in self._project(h, heads, rope)
        )
        x = added(x, layer.attention_out.product(attend(queries, keys, values)), 0)
        h = layer.mlp_norm(x)
        inner = ACTIVATIONS[self._design.activation](g, layer.mlp_in[0].product(h))
        if self._family.gated:
            inner = g("Mul", inner, layer.mlp_in[1].product(h))
        return added(x, layer.mlp_out.product(inner), 1)

    def logits(self, x: str) -> str:
        g, logits = self._g, self._head.product(self._final_norm(x))
        if cap := self._design.logit_cap:
            return g("Mul", g("Tanh", g("Div", logits, cap)), cap)
        return logits

    def _project(self, x: str, heads: _Heads, rope: Rope | None) -> list[str]:
        y = self._g("Reshape", heads.matrix.product(x), [0, -1, self.head_size])
        if not (heads.turned and rope):
            return self._split(y, [*heads.turned, *heads.plain])
        turning, *plain = self._split(y, [sum(heads.turned), *heads.plain])
        turned = self._turned(heads.norm(turning) if heads.norm else turning, rope)
        return [*self._split(turned, heads.turned), *plain]

    def _split(self, x: str, counts: Sequence[int]) -> list[str]:
        if len(counts) == 1:
            return [x]
        limits = itertools.pairwise([0, *itertools.accumulate(counts)])
        return [self._g("Slice", x, [first], [end], [1]) for first, end in limits]

    def _look_up_turns(self, number: int, rope: Rope, positions: str) -> tuple[str, str]:
        """Returns the cosines and the signed sines, which broadcast to [tokens, heads, 2, pairs]."""
        g, shape = self._g, (self.context, self.head_size)
        table = g.stored(
            f"turns.{number}", shape, np.float32, lambda: rope.table(self.context).reshape(shape)
        )
        rows = g("Reshape", g("Gather", table, positions), [0, 1, 2, -1])
        cosines, sines = (g("Slice", rows, [n], [n + 1], [2]) for n in range(2))
        return cosines, g("Mul", sines, np.array([[-1], [1]], np.float32))

    def _turned(self, x: str, rope: Rope) -> str:
        """Applies rotary positions. A head's halves get an axis, so that swapping them is only a view."""
        g, (cosines, sines) = self._g, self._turns[rope]
        halves = g("Reshape", x, [0, 0, 2, -1])
        swapped = g("Slice", halves, [1], [-3], [2], [-1])
        return g("Reshape", g("Add", g("Mul", halves, cosines), g("Mul", swapped, sines)), [0, 0, -1])

    def _find_parts(self, number: int) -> _LayerParts:
        names, width = self._family.names, self._design.width
        original = self._family.original_names or names

        def find(kind: Projections, name: str, outputs: int | None, inputs: int | None) -> Projection:
            biased, by_columns = kind in self._design.biased, self._family.by_columns
            return self._weights.projection(
                f"{names.layer}.{number}.{name}", outputs, inputs, biased, by_columns
            )

        def find_several(kind: Projections, names: Sequence[str], sizes: Sequence[int]) -> list[Projection]:
            if len(names) < len(sizes):
                return find(kind, names[0], sum(sizes), width).split(sizes)
            return [find(kind, name, size, width) for name, size in zip(names, sizes, strict=True)]

        def named(found: list[Projection], *modules: str) -> list[_Part]:
            return _as_modules(found, [f"{original.layer}.{number}.{name}" for name in modules])

        sizes = [count * self.head_size for count in (self.heads, self.kept_heads, self.kept_heads)]
        mlp_out = find("mlp", names.mlp_out, width, None)
        inner_sizes = [mlp_out.weight.shape[1]] * (2 if self._family.gated else 1)
        return _LayerParts(
            named(find_several("attention_in", names.attention_in, sizes), *original.attention_in),
            named([find("attention_out", names.attention_out, width, sizes[0])], original.attention_out),
            named(find_several("mlp", names.mlp_in, inner_sizes), *original.mlp_in),
            named([mlp_out], original.mlp_out),
        )

    def _layer_of(self, number: int, parts: _LayerParts) -> _Layer:
        names = self._family.names
        prefix = f"{names.layer}.{number}."
        return _Layer(
            self._norm(prefix + names.attention_norm),
            self._join_heads(
                parts.attention_in,
                [prefix + name for name in names.head_norms],
                self._design.layers[number].rope,
            ),
            self._product(parts.attention_out),
            self._norm(prefix + names.mlp_norm),
            [self._product([part]) for part in parts.mlp_in],
            self._product(parts.mlp_out),
            [self._norm(prefix + name) for name in names.result_norms],
        )

    def _product(self, parts: Sequence[_Part]) -> _Product:
        """Joins parts into one matrix. One that the adapter changes comes alone."""
        matrix, rows = self._weights.matrix([part.stored for part in parts]), parts[0].rows
        return AdaptedMatrix(matrix, self.adapter, rows) if self.adapter.changes(rows.module) else matrix

    def _join_heads(self, parts: list[_Part], norms: Sequence[str], rope: Rope | None) -> list[_Heads]:
        """Joins the projections to queries, keys and values, where neighbours have the same type."""
        if rope:
            parts = [*(self._ready_to_turn(part, rope) for part in parts[:2]), parts[2]]

        def kind(n: int) -> int | str:
            return n if self.adapter.changes(parts[n].rows.module) else parts[n].stored.weight.type

        counts, joined = (self.heads, self.kept_heads, self.kept_heads), []
        for _, run in itertools.groupby(range(3), kind):
            places = list(run)
            turning = [n for n in places if n < 2]
            norm = self._head_norm({norms[n]: counts[n] for n in turning}) if norms and turning else None
            matrix = self._product([parts[n] for n in places])
            joined.append(_Heads(matrix, [counts[n] for n in turning], [counts[2]] * (2 in places), norm))
        return joined

    def _ready_to_turn(self, part: _Part, rope: Rope) -> _Part:
        """Reorders the values of each head. An adapter's rows are never paired, even if the file's are."""
        stored, rows = part
        if (order := rope.order(self._family.paired_rows)) is not None:
            stored = stored.reordered(order)
        if (order := rope.order(paired=False)) is not None:
            rows = rows._replace(
                order=np.arange(rows.end - rows.first).reshape(-1, len(order))[:, order].ravel()
            )
        return _Part(stored, rows)

    def _head_norm(self, counts: dict[str, int]) -> _Norm:
        """Returns one norm for the heads of several, given how many heads each of those has."""
        scales = [self._weights.checkpoint.vector(f"{name}.weight", self.head_size) for name in counts]

        def read() -> Array:
            return np.repeat([self._norm_scale(scale) for scale in scales], list(counts.values()), axis=0)

        shape = (sum(counts.values()), self.head_size)
        return partial(self._rms_norm, self._g.stored("+".join(counts) + ".weight", shape, np.float32, read))

    def _norm(self, name: str) -> _Norm:
        g, width = self._g, self._design.width
        read = partial(self._norm_scale, self._weights.checkpoint.vector(f"{name}.weight", width))
        scale = g.stored(f"{name}.weight", (width,), np.float32, read)
        if not self._family.centred_norms:
            return partial(self._rms_norm, scale)
        bias = g.stored(
            f"{name}.bias", (width,), np.float32, self._weights.checkpoint.vector(f"{name}.bias", width).read
        )
        return lambda x: g("LayerNormalization", x, scale, bias, epsilon=self._design.epsilon)

    def _norm_scale(self, stored: StoredTensor) -> Array:
        return stored.read() + np.float32(self._family.norm_offset)

    def _rms_norm(self, scale: str, x: str) -> str:
        g = self._g
        if g.opset >= _RMS_OPSET:
            return g("RMSNormalization", x, scale, epsilon=self._design.epsilon)
        spread = g("Add", g("ReduceMean", g("Mul", x, x), axes=[-1]), self._design.epsilon)
        return g("Mul", g("Div", x, g("Sqrt", spread)), scale)


def _as_modules(found: list[Projection], names: Sequence[str]) -> list[_Part]:
    """Pairs projections with the modules that they are in transformers, where one may hold them all."""
    sizes, inputs = [it.weight.shape[0] for it in found], found[0].weight.shape[1]
    if len(names) < len(found):
        limits = itertools.pairwise([0, *itertools.accumulate(sizes)])
        rows = [Rows(Module(names[0], inputs, sum(sizes)), *limit) for limit in limits]
    else:
        rows = [Rows(Module(name, inputs, size), 0, size) for name, size in zip(names, sizes, strict=True)]
    return list(map(_Part, found, rows))
