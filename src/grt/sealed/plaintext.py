"""Lays out the plaintext of a sealed job, before `Party` encrypts it and after it decrypts it.

It drafts a model's card, which is the model's public description, packs records of inputs into bytes, and
parses results back into arrays. It handles no key.
"""

import hashlib
import math
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from gpuspec.shaders import ITEM_SIZES
from grt.errors import InputError, TrustError, as_user_errors
from grt.model import Model, Split, ValueInfo
from grt.model.inputs import conform_to
from grt.tensors.arrays import Array, listing
from grt_trust.jobs import documents
from grt_trust.jobs.manifest import Manifest, ModelCard, NamedTensor, PartyKey, Recipe, Stage, check_stages
from grt_trust.jobs.sealed_streams import FILLER

STAGES_KEY = "grt.stages"  # in a model's metadata


def stages_of(model: Model, state: Mapping[str, str], pinned: Iterable[str] = ()) -> tuple[Stage, ...]:
    """Returns the stages that the model's metadata names, or else one stage that runs the whole model.

    `state` maps outputs to the inputs that they are fed back to. `pinned` names inputs with fixed values,
    which no party supplies.
    """
    text = model.metadata.custom_metadata_map.get(STAGES_KEY)
    if text is None:
        known = [tensor.name for tensor in model.inputs]
        if unknown := set(state.values()) - set(known):
            raise InputError(f"the model has no input {listing(unknown)}; it has {listing(known)}")
        hidden = {*state.values(), *pinned}
        inputs = tuple(name for name in known if name not in hidden)
        outputs = tuple(tensor.name for tensor in model.outputs if tensor.name not in state)
        return (Stage(inputs, outputs, dict(state)),)
    if state:
        raise InputError(
            f"the model's metadata, {STAGES_KEY}, names its state already; leave that option out"
        )
    try:
        return msgspec.json.decode(text, type=tuple[Stage, ...]) or (Stage(),)
    except (ValueError, RecursionError) as error:
        cause = documents.in_plain_words(error)
        raise InputError(f"the model's metadata, {STAGES_KEY}, is unusable ({cause}); correct it") from None


def draft_card(
    owner: PartyKey, split: Split, stages: tuple[Stage, ...], recipe: Recipe | None = None
) -> ModelCard:
    """Returns the unsigned card of a split model, with a fresh salt."""
    inputs = tuple(map(_named_tensor, split.inputs))
    outputs = tuple(map(_named_tensor, split.outputs))
    for tensor in (*inputs, *outputs):
        try:
            msgspec.convert(tensor.name, documents.Printable)
        except msgspec.ValidationError:
            raise InputError(
                f"the model's input or output {tensor.name[:60]!a} cannot be named in a manifest; "
                "rename it, with 1 to 200 printable characters"
            ) from None
    digest = hashlib.sha256(split.skeleton).hexdigest()
    card = ModelCard(documents.VERSION, owner, secrets.token_hex(32), digest, inputs, outputs, stages, recipe)
    with as_user_errors():
        check_stages(stages, inputs, outputs)
        return documents.decode(card.canonical(), ModelCard)  # refuses a card that nobody could read


def _named_tensor(info: ValueInfo) -> NamedTensor:
    return NamedTensor(info.name, info.dtype, tuple(int(size or 0) for size in info.shape or ()))


def record_bytes(manifest: Manifest, party: str, feeds: Mapping[str, ArrayLike]) -> bytes:
    """Checks one record of the party's inputs, and returns them end to end in the model's order."""
    tensors = _select(manifest.model.inputs, manifest.inputs_of(party))
    arrays = conform_to(feeds, [ValueInfo(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors])
    return b"".join(array.tobytes() for array in arrays)


def parse_results(manifest: Manifest, party: str, plaintext: Iterable[bytes]) -> Iterator[dict[str, Array]]:
    """Yields the party's outputs of each step, by name, from the decrypted pieces of its results.

    Each record is its stage's number in one byte, and then the party's outputs of that stage.
    """
    card = manifest.model
    unread = bytearray()
    layouts = [_select(card.outputs, manifest.outputs_for(party, stage)) for stage in card.stages]
    for piece in plaintext:
        unread += piece
        while unread and unread[0] < len(layouts):
            tensors = layouts[unread[0]]
            if len(unread) < 1 + sum(map(_size, tensors)):
                break
            del unread[0]
            record = {}
            for tensor in tensors:
                dtype = np.dtype(tensor.dtype).newbyteorder("<")
                record[tensor.name] = np.frombuffer(unread[: _size(tensor)], dtype).reshape(tensor.shape)
                del unread[: _size(tensor)]
            yield record
        if unread.startswith(FILLER):  # it stands in for the records that a failure lost
            unread.clear()
    if unread:
        raise TrustError(
            "the results do not fit the manifest; open them with the one that they were made for"
        )


def _select(tensors: Sequence[NamedTensor], names: Sequence[str]) -> list[NamedTensor]:
    """Returns the tensors with these names, in that order. Raises InputError if one has an unknown type."""
    by_name = {tensor.name: tensor for tensor in tensors}
    if unknown := [name for name in names if by_name[name].dtype not in ITEM_SIZES]:
        raise InputError(f"the manifest gives {unknown[0]!r} an unknown type; get a new one")
    return [by_name[name] for name in names]


def _size(tensor: NamedTensor) -> int:
    return math.prod(tensor.shape) * ITEM_SIZES[tensor.dtype]
