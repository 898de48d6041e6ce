"""Makes room in a model for an adapter whose values come later, as the one float32 input `adapter`.

For each module of the layout in turn, the vector holds A [rank, inputs] and then B [outputs, rank], row by
row and in PEFT's own order of rows, with the scale folded into B. Zeros mean no adapter. The layout depends
on the architecture alone, so one vector serves a model in any format and any quantisation.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grt_models.language.peft_files import ALL_LINEAR, MAX_RANK, Adapter, Module, ends_with_any
from grt_models.language.settings import UnsupportedModel, shown

ADAPTER_INPUT = "adapter"
LAYOUT_KEY = "grt.adapter"  # in a model's metadata, with `AdapterLayout.to_json`


class AdapterShape(NamedTuple):
    """A rank, and the modules that have it, named as in PEFT's `target_modules`."""

    rank: int
    modules: Sequence[str] = (ALL_LINEAR,)

    @property
    def endings(self) -> Sequence[str]:
        return [self.modules] if isinstance(self.modules, str) else self.modules

    def laid_out(self, modules: Collection[Module]) -> "AdapterLayout":
        """Selects among all of a model's modules."""
        if not 0 < self.rank <= MAX_RANK:
            raise UnsupportedModel(f"an adapter's rank must be 1 to {MAX_RANK}, not {self.rank}")
        endings = self.endings
        for ending in endings or [""]:
            if ending != ALL_LINEAR and not any(ends_with_any(it.name, [ending]) for it in modules):
                known = ", ".join(dict.fromkeys(it.name.rpartition(".")[2] for it in modules))
                raise UnsupportedModel(
                    f"the model has no module {shown(ending)} to adapt; choose among {known}, or {ALL_LINEAR}"
                )
        chosen = [it for it in modules if ALL_LINEAR in endings or ends_with_any(it.name, endings)]
        return AdapterLayout(self.rank, tuple(chosen))


class AdapterLayout(NamedTuple):
    """Where each module's values are in the vector."""

    rank: int
    modules: tuple[Module, ...]

    @property
    def size(self) -> int:
        """The number of values in the vector."""
        return sum(self.rank * (module.inputs + module.outputs) for module in self.modules)

    def places(self) -> Iterator[tuple[Module, slice, slice]]:
        """Yields each module with the places of its A and its B."""
        end = 0
        for module in self.modules:
            start, middle = end, end + self.rank * module.inputs
            end = middle + self.rank * module.outputs
            yield module, slice(start, middle), slice(middle, end)

    def to_json(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> "AdapterLayout":
        try:
            values = json.loads(text)
            layout = cls(values["rank"], tuple(Module(*module) for module in values["modules"]))
            sizes = [layout.rank, *(size for module in layout.modules for size in module[1:])]
            named = layout.modules and all(type(module.name) is str for module in layout.modules)
            if named and all(type(size) is int and size > 0 for size in sizes) and layout.size < 1 << 31:
                return layout
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        raise UnsupportedModel("the model's description of its adapter is damaged; get a fresh copy")


def adapter_vector(adapter: Adapter, layout: AdapterLayout) -> NDArray[np.float32]:
    """Returns an adapter as a model's input. A lower rank, or a module that it lacks, leaves zeros."""
    names = {module.name for module in layout.modules}
    for name, factors in adapter.factors.items():
        if name not in names:
            raise UnsupportedModel(
                f"the adapter changes {name}, for which the model has no room; "
                "use the model that it was trained on, sealed with room for that module"
            )
        if factors.rank > layout.rank:
            raise UnsupportedModel(
                f"the adapter has the rank {factors.rank}, and the model has room for {layout.rank}; "
                "have the model sealed with room for that rank"
            )
    adapter.require_fit(layout.modules)
    vector = np.zeros(layout.size, np.float32)
    for module, a, b in layout.places():
        if found := adapter.factors.get(module.name):
            vector[a].reshape(layout.rank, -1)[: found.rank] = found.read_a()
            vector[b].reshape(-1, layout.rank)[:, : found.rank] = found.read_scaled_b()
    return vector
