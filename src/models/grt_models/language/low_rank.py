"""Applies a LoRA adapter beside a model's matrices, which stay as they are stored."""

import zlib
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grt_models.language.adapter_slots import ADAPTER_INPUT, LAYOUT_KEY, AdapterShape
from grt_models.language.families import Names
from grt_models.language.peft_files import ALL_LINEAR, WRAPPER, Adapter, Module
from grt_models.language.weights import Matrix
from grt_models.onnx_writer import OnnxWriter


class NewAdapter(NamedTuple):
    """An adapter to train. As in PEFT, A starts at random and B as zeros, so it changes nothing yet."""

    shape: AdapterShape
    alpha: float


AnyAdapter = Adapter | AdapterShape | NewAdapter


class Rows(NamedTuple):
    """The outputs of a module that one matrix gives. A fused module has several such matrices."""

    module: Module
    first: int
    end: int
    order: NDArray[np.intp] | None = None  # in which the matrix gives them, if not in the module's own


class _Pair(NamedTuple):
    a: str
    b: str


class LowRank:
    """An adapter's matrices in a graph. `modules` are all that the model has."""

    def __init__(
        self, graph: OnnxWriter, adapter: AnyAdapter | None, modules: Collection[Module], names: Names
    ) -> None:
        self._g = graph
        self._pairs: Mapping[str, _Pair] = {}
        self._reduced: dict[tuple[str, str], str] = {}
        self._scale = 1.0  # unless it is folded into B
        self.description: dict[str, object] = {}  # of a new adapter, as `grt.training.peft_adapter` reads it
        if isinstance(adapter, NewAdapter):
            self._scale = adapter.alpha / max(adapter.shape.rank, 1)
            self._pairs = self._new(adapter, modules, names)
        elif isinstance(adapter, Adapter):
            adapter.require_fit(modules)
            self._pairs = self._stored(adapter)
        elif adapter:
            self._pairs = self._in_slots(adapter, modules)

    def changes(self, module: Module) -> bool:
        return module.name in self._pairs

    def added(self, y: str, x: str, rows: Rows) -> str:
        """Returns `y`, which a module's own weights make of `x`, with what the adapter adds."""
        g, (a, b) = self._g, self._pairs[rows.module.name]
        if (x, a) not in self._reduced:
            self._reduced[x, a] = g("Gemm", x, a, transB=1, alpha=None if self._scale == 1 else self._scale)
        if rows.end - rows.first < rows.module.outputs:
            b = g("Slice", b, [rows.first], [rows.end], [0])
        change = g("Gemm", self._reduced[x, a], b, transB=1)
        return g("Add", y, change if rows.order is None else g("Gather", change, rows.order, axis=1))

    def _stored(self, adapter: Adapter) -> dict[str, _Pair]:
        return {
            name: _Pair(
                self._g.stored(f"{name}.lora_A.weight", it.a.shape, np.float32, it.read_a),
                self._g.stored(f"{name}.lora_B.weight", it.b.shape, np.float32, it.read_scaled_b),
            )
            for name, it in adapter.factors.items()
        }

    def _new(self, adapter: NewAdapter, modules: Collection[Module], names: Names) -> dict[str, _Pair]:
        g, (rank, chosen) = self._g, adapter.shape.laid_out(modules)
        pairs = {}
        for module in chosen:
            name = WRAPPER + names.body + module.name
            a, b = (rank, module.inputs), (module.outputs, rank)
            pairs[module.name] = _Pair(
                g.stored(f"{name}.lora_A.weight", a, np.float32, partial(_random_start, module, rank)),
                g.stored(f"{name}.lora_B.weight", b, np.float32, partial(np.zeros, b, np.float32)),
            )
        targets = adapter.shape.endings
        if ALL_LINEAR in targets:
            targets = [module.name.rpartition(".")[2] for module in chosen]
        self.description = {
            "rank": rank,
            "alpha": adapter.alpha,
            "modules": sorted(set(targets)),
            "fan_in_fan_out": names.fan_in_fan_out,
            "tensors": [name for pair in pairs.values() for name in pair],
        }
        return pairs

    def _in_slots(self, shape: AdapterShape, modules: Collection[Module]) -> dict[str, _Pair]:
        g, layout = self._g, shape.laid_out(modules)
        g.metadata[LAYOUT_KEY] = layout.to_json()
        vector = g.input(ADAPTER_INPUT, np.float32, layout.size)

        def view(place: slice, *sizes: int) -> str:
            return g("Reshape", g("Slice", vector, [place.start], [place.stop]), sizes)

        return {
            module.name: _Pair(view(a, layout.rank, module.inputs), view(b, module.outputs, layout.rank))
            for module, a, b in layout.places()
        }


def _random_start(module: Module, rank: int) -> NDArray[np.floating]:
    """Draws a module's A. Its name is the seed, so that anyone can tell what training starts from."""
    bound = module.inputs**-0.5
    return np.random.default_rng(zlib.crc32(module.name.encode())).uniform(
        -bound, bound, (rank, module.inputs)
    )


class AdaptedMatrix(NamedTuple):
    matrix: Matrix
    adapter: LowRank
    rows: Rows

    def product(self, x: str) -> str:
        return self.adapter.added(self.matrix.product(x), x, self.rows)
