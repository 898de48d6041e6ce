"""Turns a prompt's tokens into the input records of a sealed language model.

It serves the prompt's owner, for the models that `grt seal model hf:NAME` makes. Those take a prompt in
chunks of a fixed length, one chunk in each record.
"""

from collections.abc import Sequence

import numpy as np

from client_tee.protocol.match_manifest import MAX_RECORD_SIZE
from grt.errors import InputError
from grt.sealed.manifests import parse_manifest
from grt.tensors.arrays import Array

_MAX_CHUNK = MAX_RECORD_SIZE // 8  # a token takes 8 bytes


def prompt_records(manifest: bytes, tokens: Sequence[int], max_new_tokens: int) -> list[dict[str, Array]]:
    """Returns the records that `Party.seal_inputs` takes for this prompt, sized for the manifest's model."""
    shapes = {tensor.name: tensor.shape for tensor in parse_manifest(manifest).model.inputs}
    match shapes:
        case {"tokens": (chunk,), "count": _, "budget": _, "key.0": (_, context, _)} if (
            0 < chunk <= _MAX_CHUNK
        ):
            return chunks(tokens, max_new_tokens, chunk, context)
    raise InputError("the manifest's model is not a language model that grt built; use `grt seal inputs`")


def chunks(tokens: Sequence[int], max_new_tokens: int, chunk: int, context: int) -> list[dict[str, Array]]:
    """Splits a prompt into records of `chunk` tokens, padding the last.

    In each record, `count` is the number of real tokens, and `budget` is how many may be generated:
    `max_new_tokens`, or as many as the context has room for.
    """
    if not 0 < len(tokens) < context:
        raise InputError(f"the prompt has {len(tokens)} tokens, and this model takes 1 to {context - 1}")
    if max_new_tokens < 1:
        raise InputError(f"ask for at least one new token, not {max_new_tokens}")
    budget = np.array([min(max_new_tokens, context - len(tokens))], np.int64)
    pieces = [np.array(tokens[at : at + chunk], np.int64) for at in range(0, len(tokens), chunk)]
    return [
        {"tokens": np.pad(piece, (0, chunk - len(piece))), "count": np.array([len(piece)]), "budget": budget}
        for piece in pieces
    ]
