"""Turns a model into a card and weights, and records into bytes and back. It handles no key."""

import hashlib
import math
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from gpuspec.shaders import ITEM_SIZES
from grt import model as onnx_model
from grt.errors import InputError, TrustError, as_user_errors
from grt.model import Model, Split
from grt.model.inputs import conform_ports
from grt.tensors.arrays import Array, listing
from grt_trust.jobs import documents
from grt_trust.jobs.manifest import Manifest, ModelCard, NamedTensor, PartyKey, Recipe, Stage, check_stages
from grt_trust.jobs.sealed_streams import FILLER

STAGES_KEY = "grt.stages"  # in a model's metadata


def stages_of(model: Model, state: Mapping[str, str], pinned: Iterable[str] = ()) -> tuple[Stage, ...]:
    if (text := model.metadata.custom_metadata_map.get(STAGES_KEY)) is None:
        if unknown := set(state.values()) - set(known := [port.name for port in model.inputs]):
            raise InputError(f"the model has no input {listing(unknown)}; it has {listing(known)}")
        hidden = {*state.values(), *pinned}
        inputs = tuple(port.name for port in model.inputs if port.name not in hidden)
        return (
            Stage(inputs, tuple(port.name for port in model.outputs if port.name not in state), dict(state)),
        )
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
    inputs, outputs = (
        tuple(
            NamedTensor(port.name, port.dtype, tuple(int(size or 0) for size in port.shape or ()))
            for port in ports
        )
        for ports in (split.inputs, split.outputs)
    )
    for port in (*inputs, *outputs):
        try:
            msgspec.convert(port.name, documents.Printable)
        except msgspec.ValidationError:
            raise InputError(
                f"the model's input or output {port.name[:60]!a} cannot be named in a manifest; "
                "rename it, with 1 to 200 printable characters"
            ) from None
    digest = hashlib.sha256(split.skeleton).hexdigest()
    card = ModelCard(documents.VERSION, owner, secrets.token_hex(32), digest, inputs, outputs, stages, recipe)
    with as_user_errors():
        check_stages(stages, inputs, outputs)
        return documents.decode(card.canonical(), ModelCard)  # what nobody could read is not sealed


def record_bytes(manifest: Manifest, party: str, feeds: Mapping[str, ArrayLike]) -> bytes:
    ports = _named(manifest.model.inputs, manifest.inputs_of(party))
    arrays = conform_ports(feeds, [onnx_model.ValueInfo(port.name, port.dtype, port.shape) for port in ports])
    return b"".join(array.tobytes() for array in arrays)


def results_in(manifest: Manifest, party: str, plaintext: Iterable[bytes]) -> Iterator[dict[str, Array]]:
    """Each record is its stage's number in a byte, and then the party's outputs of that stage."""
    card, unread = manifest.model, bytearray()
    layouts = [_named(card.outputs, manifest.outputs_for(party, stage)) for stage in card.stages]
    for piece in plaintext:
        unread += piece
        while (
            unread and unread[0] < len(layouts) and len(unread) > sum(map(_size, ports := layouts[unread[0]]))
        ):
            del unread[0]
            record = {}
            for port in ports:
                kind = np.dtype(port.dtype).newbyteorder("<")
                record[port.name] = np.frombuffer(unread[: _size(port)], kind).reshape(port.shape)
                del unread[: _size(port)]
            yield record
        if unread.startswith(FILLER):
            unread.clear()
    if unread:
        raise TrustError(
            "the results do not fit the manifest; open them with the one that they were made for"
        )


def _named(ports: Sequence[NamedTensor], names: Sequence[str]) -> list[NamedTensor]:
    by_name = {port.name: port for port in ports}
    if odd := [name for name in names if by_name[name].dtype not in ITEM_SIZES]:
        raise InputError(f"the manifest gives {odd[0]!r} an unknown type; get a new one")
    return [by_name[name] for name in names]


def _size(port: NamedTensor) -> int:
    return math.prod(port.shape) * ITEM_SIZES[port.dtype]
