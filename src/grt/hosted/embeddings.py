"""Defines `Embedder`, which turns texts into vectors with a hosted encoder.

The user's side tokenises, fills the model's inputs and pools its results. The TEE only runs the model.
"""

import asyncio
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from client_tee.protocol.record_layout import RecordLayout
from grt.errors import InputError
from grt.hosted.client import HostedClient, VerifiedModel
from grt.language.encoder import Encoder
from grt.language.tokeniser import Tokeniser
from grt.sealed import plaintext

MAX_INPUTS = 2048  # in one call, as at OpenAI


class Embedder:
    """A hosted encoder. With `pad`, all its records have one size, whatever the texts' lengths."""

    def __init__(self, client: HostedClient, attested: VerifiedModel, pad: bool) -> None:
        tensors = attested.welcome.tensors
        tokeniser = Tokeniser.unpack(client.tokeniser) if tensors and client.tokeniser else None
        if not (tensors and tokeniser and tokeniser.embedding) or tensors.state:
            raise InputError(
                "the hosted model is no encoder with a tokeniser, nor a language model; run it with "
                "`grt run URL` or `grt.Session(URL)`, or for embeddings have it sealed with --tokenizer"
            )
        self._client, self._pad = client, pad
        self._tokeniser, self._embedding = tokeniser, tokeniser.embedding
        self._ranges = tensors.ranges
        self._encoder = Encoder(self._embedding, tensors.inputs, tensors.outputs, tensors.ranges)
        self._inputs, self._outputs = (
            RecordLayout(among, [tensor.name for tensor in among], tensors.ranges, pad)
            for among in (tensors.inputs, tensors.outputs)
        )

    async def embed(self, inputs: Sequence[str | Sequence[int]]) -> tuple[NDArray[np.float32], int]:
        """Returns a row for each input, and their count of tokens. A list of tokens is taken as it is."""
        if isinstance(inputs, str) or not 0 < len(inputs) <= MAX_INPUTS:
            raise InputError(f"the input must be a list of 1 to {MAX_INPUTS:,} texts or lists of tokens")
        rows = await asyncio.to_thread(lambda: list(self._tokenise(inputs)))
        vectors: dict[int, NDArray[np.float32]] = {}
        for numbers in self._encoder.batches(list(map(len, rows)), self._pad):
            batch = [rows[number] for number in numbers]
            record = await asyncio.to_thread(self._record_of, batch)
            results = await self._client.infer(record, self._pad)
            vectors.update(
                zip(numbers, await asyncio.to_thread(self._vectors_in, results, batch), strict=True)
            )
        return np.stack([vectors[number] for number in range(len(rows))]), sum(map(len, rows))

    def _tokenise(self, inputs: Sequence[str | Sequence[int]]) -> Iterator[list[int]]:
        for number, each in enumerate(inputs, 1):
            if not len(each):
                raise InputError(f"input {number} is empty; leave it out")
            if isinstance(each, str):
                text = each.strip()  # as sentence-transformers does
                text = text.lower() if self._embedding.lower_case else text
                tokens = self._tokeniser.encode(text, chat=False, context=self._embedding.max_tokens)
            else:
                tokens = list(each)
            self._encoder.require_fit(len(tokens), f"input {number}")
            if unknown := [token for token in tokens if not self._tokeniser.knows(token)]:
                raise InputError(
                    f"input {number} has {unknown[0]!r:.40}, none of this model's tokens; send its text"
                )
            yield tokens

    def _record_of(self, batch: Sequence[Sequence[int]]) -> bytes:
        return plaintext.pack_record(self._inputs, self._ranges, self._encoder.feeds(batch))

    def _vectors_in(self, record: bytes, batch: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        return self._encoder.vectors(plaintext.unpack_record(self._outputs, record), list(map(len, batch)))
