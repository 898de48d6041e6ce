"""Recognises a language model that grt built by its inputs, and fills in what a record may leave out."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from client_tee.protocol.match_manifest import MAX_RECORD_SIZE
from gpuspec.shaders import Shape
from grt.sealed.sampling import Sampling
from grt.tensors.arrays import as_array

SAMPLING_INPUTS = ("sampling", "seed")

_MAX_CHUNK = MAX_RECORD_SIZE // 8  # a token takes 8 bytes


def sizes(shapes: Mapping[str, Shape]) -> tuple[int, int] | None:
    """Returns the tokens in a chunk and in the context, or None if these are no language model's inputs."""
    match shapes:
        case {"tokens": (chunk,), "count": _, "budget": _, "key.0": (_, context, _)} if (
            0 < chunk <= _MAX_CHUNK
        ):
            return chunk, context
    return None


def samples(shapes: Mapping[str, Shape]) -> bool:
    """Returns whether these are the inputs of a language model that takes settings for sampling."""
    return sizes(shapes) is not None and all(name in shapes for name in SAMPLING_INPUTS)


def completed(shapes: Mapping[str, Shape], feeds: Mapping[str, ArrayLike]) -> Mapping[str, ArrayLike]:
    """Pads a short chunk, and adds greedy settings if there are none. Any other record stays as it is."""
    if not (samples(shapes) and "tokens" in feeds):
        return feeds
    tokens = as_array("tokens", feeds["tokens"])
    if tokens.ndim == 1:
        tokens = np.pad(tokens, (0, max(0, shapes["tokens"][0] - len(tokens))))
    return {**Sampling().inputs(), **feeds, "tokens": tokens}
