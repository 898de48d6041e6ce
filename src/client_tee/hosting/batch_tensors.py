"""Fills the inputs of a language model's batches in the GPU's memory, and reads the tokens that they draw.

| Tensor | Shape | Holds |
|---|---|---|
| `batch.counts` | 2 | the numbers of rows and of draws in this run |
| `batch.rows` | 4, chunk | the fields of each `Row` |
| `batch.draws` | 5, slots | the fields of each `Draw` |
| `batch.sampling` | slots, 7 | each slot's settings |
| `batch.seen` | slots, words | 1 for each token in the slot's prompt or answer |
| `batch.uses` | slots, words | how often each token is in the slot's answer |
| each cache | heads, slots * context, size | the keys or the values of each slot's tokens |
| `batch.tokens`, the output | slots | the token that was drawn for each slot |
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from client_tee.protocol.party_messages import SAMPLING_RANGES
from gpuspec.hardware import Memory
from grt_trust.errors import Malformed
from grt_trust.jobs.manifest import Batching
from replayer.recording import TensorBinding

_WHOLE_NUMBERS = ("counts", "rows", "draws", "tokens")
_BY_SLOT = ("sampling", "seen", "uses")


class Row(NamedTuple):
    token: int
    position: int  # in its conversation
    slot: int
    in_answer: bool


class Draw(NamedTuple):
    row: int  # the one that the new token follows
    slot: int
    answered: int  # the tokens in the answer so far
    length: int  # and in the prompt and the answer together
    seed: int


class BatchTensors:
    def __init__(self, batching: Batching, bindings: Mapping[str, TensorBinding], memory: Memory) -> None:
        """`bindings` has the model's inputs and outputs by name. Raises Malformed if they do not fit."""
        self._memory = memory
        self._context = batching.context
        self._caches = [bindings[name] for name in batching.stage.state.values()]
        try:
            self._tensors = {name: bindings[f"batch.{name}"] for name in (*_WHOLE_NUMBERS, *_BY_SLOT)}
            _, self.chunk = self._tensors["rows"].shape
            self.slots, self.words = self._tensors["seen"].shape
        except (KeyError, ValueError):
            raise _misfit() from None
        slots = self.slots
        wanted = {
            "counts": ("int64", (2,)),
            "rows": ("int64", (len(Row._fields), self.chunk)),
            "draws": ("int64", (len(Draw._fields), slots)),
            "tokens": ("int64", (slots,)),
            "sampling": ("float32", (slots, len(SAMPLING_RANGES))),
            "seen": ("float32", (slots, self.words)),
            "uses": ("float32", (slots, self.words)),
        }
        if (
            {name: (tensor.dtype, tensor.shape) for name, tensor in self._tensors.items()} != wanted
            or not 0 < slots <= self.chunk
            or any(len(cache.shape) != 3 or cache.shape[1] != slots * self._context for cache in self._caches)
        ):
            raise _misfit()

    def begin(self, slot: int, sampling: bytes, prompt: Sequence[int]) -> None:
        """Readies a slot for a new request."""
        self._of_slot("sampling", slot)[:] = sampling
        for name in ("seen", "uses"):
            self._of_slot(name, slot)[:] = bytes(4 * self.words)
        np.frombuffer(self._of_slot("seen", slot), "<f4")[prompt] = 1

    def count(self, slot: int, token: int) -> None:
        """Notes a token of the slot's answer, for the penalties."""
        seen, uses = (
            self._memory.view(self._tensors[name].address + 4 * (slot * self.words + token), 4).cast("f")
            for name in ("seen", "uses")
        )
        seen[0], uses[0] = 1, uses[0] + 1

    def put(self, rows: Sequence[Row], draws: Sequence[Draw]) -> None:
        np.frombuffer(self._whole("counts"), "<i8")[:] = len(rows), len(draws)
        for name, columns in (("rows", rows), ("draws", draws)):
            if columns:
                table = np.frombuffer(self._whole(name), "<i8").reshape(self._tensors[name].shape)
                table.T[: len(columns)] = columns

    def drawn(self) -> list[int]:
        return list(self._whole("tokens").cast("q"))

    def zero(self, slot: int, tokens: int) -> None:
        """Zeroes all that a slot has held, given how far into its caches it has ever written."""
        for name in _WHOLE_NUMBERS:
            self._memory.zero(self._tensors[name].address, self._tensors[name].size)
        for name in _BY_SLOT:
            view = self._of_slot(name, slot)
            view[:] = bytes(len(view))
        for address, size in self._in_caches(slot, tokens):
            self._memory.zero(address, size, sparse=True)

    def copy(self, source: int, target: int, tokens: int) -> None:
        """Gives a slot the keys and values of another's first tokens."""
        view = self._memory.view
        for old, new in zip(self._in_caches(source, tokens), self._in_caches(target, tokens), strict=True):
            view(*new)[:] = view(*old)

    def _in_caches(self, slot: int, tokens: int) -> Iterator[tuple[int, int]]:
        """Yields the address and the size of a slot's first tokens, in each head of each cache."""
        if not tokens:
            return
        for cache in self._caches:
            heads, capacity, _ = cache.shape
            for head in range(heads):
                token_size = cache.size // (heads * capacity)
                first = head * capacity + slot * self._context
                yield cache.address + first * token_size, tokens * token_size

    def _whole(self, name: str) -> memoryview:
        """A view is never kept, since the memory takes each new one as a sign that the CPU has written."""
        return self._memory.view(self._tensors[name].address, self._tensors[name].size)

    def _of_slot(self, name: str, slot: int) -> memoryview:
        size = self._tensors[name].size // self.slots
        return self._memory.view(self._tensors[name].address + slot * size, size)


def _misfit() -> Malformed:
    return Malformed("the model's tensors are not those of a batch; seal it again with `grt seal model`")
