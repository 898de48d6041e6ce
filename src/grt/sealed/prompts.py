"""The data owner's side of a language model, as `grt seal model hf:NAME` makes them."""

from collections.abc import Sequence

import numpy as np

from client_tee.protocol.check_recording import MAX_RECORD_SIZE
from grt.errors import InputError
from grt.sealed.manifests import parse_manifest
from grt.tensors.arrays import Array

_MAX_CHUNK = MAX_RECORD_SIZE // 8


def prompt_records(manifest: bytes, tokens: Sequence[int], max_new_tokens: int) -> list[dict[str, Array]]:
    shapes = {port.name: port.shape for port in parse_manifest(manifest).model.inputs}
    match shapes:
        case {"tokens": (chunk,), "count": _, "budget": _, "key.0": (_, context, _)} if (
            0 < chunk <= _MAX_CHUNK
        ):
            return chunks(tokens, max_new_tokens, chunk, context)
    raise InputError("the manifest's model is not a language model of grt's; use `grt seal inputs`")


def chunks(tokens: Sequence[int], max_new_tokens: int, chunk: int, context: int) -> list[dict[str, Array]]:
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
