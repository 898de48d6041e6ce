"""Defines `Encoder`, which fills an encoder's inputs from tokens, and pools its results into vectors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grt.errors import InputError
from grt.language.packed_tokeniser import Embedding, unusable
from grt.tensors.arrays import Array
from grt_trust.jobs.manifest import NamedTensor, Range

TOKENS, MASK, TYPES, POSITIONS = INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
FLOAT_TYPES = ("float32", "float16", "bfloat16", "float64")

_MAX_BATCH_TOKENS = 8 << 20  # No more than these fit in a record.
_LEAST_NORM = 1e-12


def input_fault(inputs: Iterable[tuple[str, str, int]]) -> str:
    """Says why tokens cannot fill inputs with these names, types and ranks, or returns ""."""
    found = {name: (dtype, rank) for name, dtype, rank in inputs}
    for name, (dtype, rank) in found.items():
        if name not in INPUTS:
            return f"its input {name!r:.60} is none of {', '.join(INPUTS)}"
        if dtype not in ("int32", "int64") or rank != 2:
            return f"its input {name} is not int32 or int64 with the axes [batch, length]"
    return "" if TOKENS in found else f"it has no input {TOKENS}"


class Encoder:
    """An encoder as its card and its packed tokeniser describe it. Both may come from a careless owner."""

    def __init__(
        self,
        embedding: Embedding,
        inputs: Sequence[NamedTensor],
        outputs: Sequence[NamedTensor],
        ranges: Sequence[Range] | None,
    ) -> None:
        if fault := input_fault((tensor.name, tensor.dtype, len(tensor.shape)) for tensor in inputs):
            raise unusable(f"it does not fit the model, since {fault}")
        kinds = {tensor.name: (tensor.dtype in FLOAT_TYPES, len(tensor.shape)) for tensor in outputs}
        if kinds.get(embedding.output) != (True, 3 if embedding.pooling else 2):
            raise unusable(f"the model has no output {embedding.output!r:.60} of the kind that it expects")
        self._embedding = embedding
        self._types = {tensor.name: tensor.dtype for tensor in inputs}
        (tokens,) = (tensor for tensor in inputs if tensor.name == TOKENS)
        (self._least_rows, self._most_rows), (self._least_length, self._most_length) = tokens.limits(ranges)
        if not 0 < self._most_rows * self._most_length <= _MAX_BATCH_TOKENS:
            raise unusable(f"the model's batches are empty, or above {_MAX_BATCH_TOKENS:,} tokens")
        self._has_mask = MASK in self._types

    def require_fit(self, length: int, subject: str) -> None:
        """Refuses a text of `length` tokens unless the model can take it whole."""
        least = 1 if self._has_mask else max(self._least_length, 1)
        most = min(self._most_length, self._embedding.max_tokens)
        if not least <= length <= most:
            advice = "shorten it, or split it" if length > most else "lengthen it"
            raise InputError(
                f"{subject} has {length:,} tokens, and the model takes {least:,} to {most:,}; {advice}"
            )

    def batches(self, lengths: Sequence[int], fewest: bool = False) -> Iterator[list[int]]:
        """Yields the numbers of the texts for each run, with like lengths together to save work.

        With `fewest`, each run is filled, so that their number does not tell of the lengths.
        """
        batch: list[int] = []
        for number in sorted(range(len(lengths)), key=lengths.__getitem__):
            if batch:
                shortest, length = lengths[batch[0]], lengths[number]
                wastes_work = not fewest and length > max(2 * shortest, self._least_length, 16)
                # Without a mask, padding would change the results.
                if len(batch) == self._most_rows or (wastes_work if self._has_mask else length != shortest):
                    yield batch
                    batch = []
            batch.append(number)
        yield batch

    def feeds(self, texts: Sequence[Sequence[int]]) -> dict[str, Array]:
        """Returns the model's inputs for one batch."""
        rows = max(len(texts), self._least_rows)
        length = max(self._least_length, *map(len, texts))
        tokens = np.full((rows, length), self._embedding.pad_token)
        mask = np.zeros_like(tokens)
        for row in range(rows):
            text = texts[min(row, len(texts) - 1)]  # A spare row that was all padding could divide by zero.
            tokens[row, : len(text)], mask[row, : len(text)] = text, 1
        positions = (np.arange(length) + self._embedding.first_position) * mask
        values = {TOKENS: tokens, MASK: mask, TYPES: np.zeros_like(tokens), POSITIONS: positions}
        return {name: values[name].astype(dtype) for name, dtype in self._types.items()}

    def vectors(self, outputs: Mapping[str, Array], lengths: Sequence[int]) -> NDArray[np.float32]:
        """Returns a vector for each of a batch's texts, which have these lengths."""
        results, pooling = outputs[self._embedding.output], self._embedding.pooling
        if len(results) < len(lengths) or (pooling and results.shape[1] < max(lengths)):
            raise unusable(f"the output {self._embedding.output!r:.60} lacks a row for some text or token")
        pairs = zip(results, lengths, strict=False)
        vectors: Any = np.stack(
            [_pool(result.astype(np.float64), length, pooling) for result, length in pairs]
        )
        if not np.isfinite(vectors).all():
            raise InputError("the model's results for this input are not finite; use another model")
        if self._embedding.normalise:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _LEAST_NORM)
        return np.asarray(vectors, np.float32)


def _pool(result: Array, length: int, pooling: str | None) -> Any:
    if pooling == "mean":
        return result[:length].mean(axis=0)
    return result[0 if pooling == "cls" else length - 1] if pooling else result
