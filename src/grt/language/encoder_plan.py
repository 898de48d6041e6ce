"""Decides, as an ONNX encoder is sealed, which shapes it takes and how its results become vectors.

Nothing that could give wrong vectors is guessed: what neither the model nor its files say, its owner must.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast, get_args

from numpy.typing import ArrayLike

from client_tee.protocol.match_manifest import MAX_RECORD_SIZE
from gpuspec.shaders import Shape
from gpustack.skeleton import tensor_size
from grt.errors import InputError
from grt.language.encoder import FLOAT_TYPES, MASK, POSITIONS, input_fault
from grt.language.encoder_files import EncoderFiles
from grt.language.packed_tokeniser import Embedding, Pooling
from grt.model import Model, Split, ValueInfo
from grt.model.flatten.walk import TooLarge
from grt.model.load.input_shapes import Dims, Shapes, SizeRange, resolve_inputs
from grt.tensors.arrays import listing

_USUAL_BATCH = 32
_USUAL_BATCH_TOKENS = 4096  # Attention's memory grows with the batch, and other users wait for a whole run.
_HEADER_ROOM = 4096  # in a record, for its shapes
_SENTENCE_OUTPUTS = ("sentence_embedding", "sentence_embeddings", "text_embeds")
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_NO_EMBEDDINGS = ("logits", "pooler_output")  # BERT's pooler is trained for another task.

_Size = int | SizeRange


class EncoderPlan(NamedTuple):
    shapes: Shapes  # of all the inputs that a user's side fills
    embedding: Embedding
    batch: int  # the most texts in one run


def plan_encoder(
    model: Model,
    files: EncoderFiles,
    pad_token: int,
    shapes: Shapes,
    dims: Dims,
    pins: Mapping[str, ArrayLike],
    bounds: Mapping[str, int],
    pooling: str | None = None,
    normalise: bool | None = None,
) -> EncoderPlan:
    """Completes what the owner has given, from the model and from the files beside its tokeniser."""
    if pooling not in (None, *get_args(Pooling)):
        raise InputError(f"--pooling must be mean, cls or last, not {pooling!r:.60}")
    inputs = [info for info in model.inputs if info.name not in pins]
    if fault := input_fault((info.name, info.dtype, len(_axes(info))) for info in inputs):
        raise InputError(
            f"the model is no encoder that tokens can fill, since {fault}; "
            "export it again, or leave out --tokenizer"
        )
    names = [info.name for info in inputs]
    if POSITIONS in names and files.first_position is None:
        raise InputError(
            f"the model takes {POSITIONS}, and the first one depends on its type; "
            "put its config.json beside the tokeniser"
        )
    given = resolve_inputs(model.inputs, shapes, dims, pins)
    batch, length = (_given_size(inputs, given.shapes, given.sizes, axis) for axis in range(2))
    most_length = _most_length(length, files, has_mask=MASK in names)
    most_batch = _high(batch) if batch else min(max(_USUAL_BATCH_TOKENS // most_length, 1), _USUAL_BATCH)
    wanted_length = most_length
    while True:
        shape = batch or SizeRange(1, most_batch, 0), length or SizeRange(1, most_length, 1)
        filled = dict.fromkeys(names, shape)
        try:
            split = _require_room(model.split(filled, {}, pins, (), bounds))
            break
        except TooLarge:
            if not batch and most_batch > 1:
                most_batch //= 2
            elif not length and most_length > 1:
                most_length //= 2
            else:
                raise
    if most_length < wanted_length:
        note = f"{wanted_length:,} tokens would need too much memory, so a text may have {most_length:,}"
        warnings.warn(f"note: {note}", stacklevel=1)
    if files.default_prompt:
        note = f"the model expects {files.default_prompt!r:.200} before each text, which its users must add"
        warnings.warn(f"note: {note}", stacklevel=1)
    output, rule = _choose_output(split.outputs, files, cast(Pooling | None, pooling))
    if normalise is None:  # OpenAI's clients expect a length of 1, and scaling changes no angle.
        normalise = files.normalises is not False
    first_position = files.first_position or 0
    embedding = Embedding(output, rule, normalise, most_length, pad_token, first_position, files.lower_case)
    return EncoderPlan(filled, embedding, most_batch)


def _axes(info: ValueInfo) -> tuple[int | str | None, ...]:
    return (None, None) if info.shape is None else info.shape


def _high(size: _Size) -> int:
    return size.high if isinstance(size, SizeRange) else size


def _given_size(
    inputs: Sequence[ValueInfo], shapes: Mapping[str, Sequence[_Size]], named: Mapping[str, _Size], axis: int
) -> _Size | None:
    """Returns the size that the owner or the model gives this axis of any input, which then holds for all."""
    found = {}
    for info in inputs:
        if len(shape := shapes.get(info.name, _axes(info))) != 2:
            raise InputError(f"input {info.name} has the axes [batch, length]; give --shape two sizes")
        declared = shape[axis]
        if (size := named.get(declared) if isinstance(declared, str) else declared) is not None:
            found[str(size)] = size
    if len(found) > 1 or not all(map(_high, found.values())):
        raise InputError(
            f"the inputs' {('batch', 'length')[axis]} is {' and '.join(found)}; give all one size, above 0"
        )
    size = next(iter(found.values()), None)
    return SizeRange(max(size.low, 1), size.high, axis) if isinstance(size, SizeRange) else size


def _most_length(given: _Size | None, files: EncoderFiles, has_mask: bool) -> int:
    if given is None:
        if files.usual_tokens is None:
            raise InputError(
                "the files beside the tokeniser do not say how many tokens the model takes; "
                "give that with --dim or --shape, as in --shape input_ids=1..8x1..512"
            )
        return files.usual_tokens
    if files.most_tokens and _high(given) > files.most_tokens:
        raise InputError(
            f"the model has positions for {files.most_tokens:,} tokens, not {_high(given):,}; give fewer"
        )
    if not has_mask and not (isinstance(given, SizeRange) and given.low == 1):
        raise InputError(
            f"the model has no input {MASK}, so shorter texts cannot be padded to its length of {given}; "
            "export it with one, or with a length that ranges from 1"
        )
    return _high(given)


def _require_room(split: Split) -> Split:
    for tensors in (split.inputs, split.outputs):
        size = sum(tensor_size(info.dtype, cast(Shape, info.shape)) for info in tensors)
        if size + _HEADER_ROOM > MAX_RECORD_SIZE:
            raise TooLarge(
                f"one batch's inputs or results are above {MAX_RECORD_SIZE >> 20} MiB at their largest; "
                "give a smaller batch or length"
            )
    return split


def _choose_output(
    outputs: Sequence[ValueInfo], files: EncoderFiles, pooling: Pooling | None
) -> tuple[str, Pooling | None]:
    """Returns the output that gives the vectors, and its pooling if it has a row for each token."""
    floats = [info for info in outputs if info.dtype in FLOAT_TYPES and info.name not in _NO_EMBEDDINGS]
    of_texts, of_tokens = ([info.name for info in floats if len(_axes(info)) == rank] for rank in (2, 3))
    # An output with an unusual name is trusted only if there is no other that it could be.
    sentences = [name for name in of_texts if name in _SENTENCE_OUTPUTS or len(outputs) == 1]
    tokens = [name for name in _TOKEN_OUTPUTS if name in of_tokens]
    if not tokens and len(of_tokens) == 1:
        tokens = of_tokens
    if sentences and not pooling:
        return sentences[0], None
    if sentences and not tokens:
        raise InputError(f"the model pools by itself, in its output {sentences[0]!r}; leave out --pooling")
    if not tokens:
        raise InputError(
            f"none of the model's outputs, {listing([info.name for info in outputs])}, is plainly its "
            f"embedding; export it with {_TOKEN_OUTPUTS[0]} or {_SENTENCE_OUTPUTS[0]}"
        )
    files.require_no_further_layers()
    if not (rule := pooling or files.pooling()):
        raise InputError(
            "no file beside the tokeniser says how the model's tokens are pooled; give --pooling mean, cls "
            "or last, as its description says, or name its sentence-transformers original in --tokenizer"
        )
    return tokens[0], rule
