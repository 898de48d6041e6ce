"""Turns a prompt's tokens into the input records of a sealed language model.

It serves the prompt's owner, for the models that `grt seal model hf:NAME` makes. Those take a prompt in
chunks of a fixed length, one chunk in each record.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from gpuspec.shaders import Shape
from grt.errors import InputError
from grt.sealed import language_inputs
from grt.sealed.manifests import parse_manifest
from grt.sealed.sampling import Sampling
from grt.tensors.arrays import Array


def prompt_records(
    manifest: bytes, tokens: Sequence[int], max_new_tokens: int, sampling: Sampling | None = None
) -> list[dict[str, Array]]:
    """Returns the records that `Party.seal_inputs` takes for this prompt, sized for the manifest's model."""
    shapes = {tensor.name: tensor.shape for tensor in parse_manifest(manifest).model.inputs}
    return records_for(shapes, tokens, max_new_tokens, sampling)


def records_for(
    shapes: Mapping[str, Shape], tokens: Sequence[int], max_new_tokens: int, sampling: Sampling | None
) -> list[dict[str, Array]]:
    """Does the work of `prompt_records`, for a model whose inputs have these shapes."""
    if not (sizes := language_inputs.sizes(shapes)):
        raise InputError("the manifest's model is not a language model that grt built; use `grt seal inputs`")
    settings = (sampling or Sampling()).inputs()
    if not language_inputs.samples(shapes):
        if settings["sampling"].any():
            raise InputError(
                "this model takes only the likeliest token, since it was sealed from ONNX or by release 0.1; "
                "leave out the settings of sampling, or have it sealed again from its own files"
            )
        settings = {}
    return [record | settings for record in chunks(tokens, max_new_tokens, *sizes)]


def require_room(tokens: Sequence[int], context: int) -> None:
    """Refuses a prompt that is empty, or leaves no room for an answer."""
    if not len(tokens):
        raise InputError("the prompt has no tokens; give some text")
    if len(tokens) >= context:
        raise InputError(
            f"the prompt has {len(tokens)} tokens, and a context of {context} takes 1 to {context - 1}; "
            "shorten it, or run or seal the model with a larger --context, up to its own"
        )


def chunks(tokens: Sequence[int], max_new_tokens: int, chunk: int, context: int) -> list[dict[str, Array]]:
    """Splits a prompt into records of `chunk` tokens, padding the last.

    In each record, `count` is the number of real tokens, and `budget` is how many may be generated:
    `max_new_tokens`, or as many as the context has room for.
    """
    require_room(tokens, context)
    if max_new_tokens < 1:
        raise InputError(f"ask for at least one new token, not {max_new_tokens}")
    budget = np.array([min(max_new_tokens, context - len(tokens))], np.int64)
    pieces = [np.array(tokens[at : at + chunk], np.int64) for at in range(0, len(tokens), chunk)]
    return [
        {"tokens": np.pad(piece, (0, chunk - len(piece))), "count": np.array([len(piece)]), "budget": budget}
        for piece in pieces
    ]
