"""Lays out the plaintext of a sealed job, before `Party` encrypts it and after it decrypts it.

It drafts a model's card, which is the model's public description, packs records of inputs into bytes, and
parses results back into arrays. It handles no key.
"""

import hashlib
import math
import secrets
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from client_tee.protocol.record_layout import RecordLayout
from gpuspec.shaders import ITEM_SIZES, Shape
from gpuspec.sizes import Cell, bounds, size_in, varies
from gpustack import skeleton
from grt.errors import InputError, TrustError, as_user_errors
from grt.model import Model, Split, ValueInfo
from grt.model.inputs import conform_to, explain_misfit
from grt.sealed import language_inputs
from grt.tensors.arrays import Array, listing, little_endian
from grt_trust.jobs import documents
from grt_trust.jobs.hosting import MAX_TOKENISER_SIZE
from grt_trust.jobs.manifest import (
    Batching,
    Manifest,
    ModelCard,
    NamedTensor,
    PartyKey,
    Range,
    Recipe,
    Stage,
    check_stages,
)
from grt_trust.jobs.sealed_streams import FILLER

STAGES_KEY = "grt.stages"  # in a model's metadata, like the next
BATCHING_KEY = "grt.batching"

_Value = TypeVar("_Value")
_MISFIT = "the results do not fit the manifest; open them with the one that they were made for"


def stages_of(model: Model, state: Mapping[str, str], pinned: Iterable[str] = ()) -> tuple[Stage, ...]:
    """Returns the stages that the model's metadata names, or else one stage that runs the whole model.

    `state` maps outputs to the inputs that they are fed back to. `pinned` names inputs with fixed values,
    which no party supplies.
    """
    metadata = model.metadata.custom_metadata_map
    if not metadata.keys() & {STAGES_KEY, BATCHING_KEY}:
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
    if STAGES_KEY not in metadata:
        return ()
    return _from_metadata(model, STAGES_KEY, tuple[Stage, ...]) or (Stage(),)


def batching_of(model: Model) -> Batching | None:
    """Returns what the model's metadata says of its entry point for batches, if it has one."""
    has_batches = BATCHING_KEY in model.metadata.custom_metadata_map
    return _from_metadata(model, BATCHING_KEY, Batching) if has_batches else None


def _from_metadata(model: Model, key: str, kind: type[_Value]) -> _Value:
    try:
        return msgspec.json.decode(model.metadata.custom_metadata_map[key], type=kind)
    except (ValueError, RecursionError) as error:
        cause = documents.in_plain_words(error)
        raise InputError(f"the model's metadata, {key}, is unusable ({cause}); correct it") from None


def draft_card(
    owner: PartyKey,
    split: Split,
    stages: tuple[Stage, ...],
    recipe: Recipe | None = None,
    batching: Batching | None = None,
    tokeniser: bytes = b"",
) -> ModelCard:
    """Returns the unsigned card of a split model, with a fresh salt."""
    if len(tokeniser) > MAX_TOKENISER_SIZE:
        raise InputError(f"the tokeniser is above {MAX_TOKENISER_SIZE >> 20} MiB; use another model")
    plan = skeleton.decode(split.skeleton)
    if not recipe:  # Training draws from the plan's seed, which is public anyway.
        _warn_of_own_seeds(plan)
    inputs, outputs, ranges = _named_tensors(split)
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
    if plan.cells:
        card = msgspec.structs.replace(card, ranges=ranges, bound_checks=split.bound_checks)
    tokeniser_hash = hashlib.sha256(tokeniser).hexdigest() if tokeniser else None
    card = msgspec.structs.replace(card, batching=batching, tokeniser=tokeniser_hash)
    card = msgspec.structs.replace(card, version=card.least_version)
    with as_user_errors():
        check_stages(card)
        return documents.decode(card.canonical(), ModelCard)  # refuses a card that nobody could read


def _warn_of_own_seeds(plan: skeleton.Skeleton) -> None:
    if any(node.op == "RandomDraw" and "seed" in node.attributes for node in plan.nodes):
        warnings.warn(
            "a Random operator has a seed of its own, which the host can read, and so knows its numbers; "
            "remove that attribute to have them drawn from the TEE's secret seed",
            stacklevel=1,
        )


def _named_tensors(
    split: Split,
) -> tuple[tuple[NamedTensor, ...], tuple[NamedTensor, ...], tuple[Range, ...]]:
    """Returns a card's inputs and outputs, and the ranges to which their shapes refer."""
    ranges: list[Range] = []
    axes: dict[Hashable, int] = {}

    def card_axis(size: int, key: Hashable) -> int:
        if varies(size) and key not in axes:
            low, high = bounds(size)
            ranges.append((max(low, 0), max(high, 0)))
            axes[key] = -len(ranges)
        return axes[key] if varies(size) else int(size)

    def named(info: ValueInfo, is_input: bool) -> NamedTensor:
        sizes = cast(Shape, info.shape)
        # Only inputs share ranges, since nothing would check that claim of an output.
        shape = tuple(card_axis(size, size if is_input else (info.name, n)) for n, size in enumerate(sizes))
        capacity = skeleton.tensor_size(info.dtype, sizes) // ITEM_SIZES[info.dtype]
        return NamedTensor(info.name, info.dtype, shape, capacity if varies(*sizes) else None)

    inputs = tuple(named(info, is_input=True) for info in split.inputs)
    outputs = tuple(named(info, is_input=False) for info in split.outputs)
    return inputs, outputs, tuple(ranges)


def value_info(tensor: NamedTensor, ranges: Sequence[Range] | None = None) -> ValueInfo:
    """Returns a card's tensor as a split describes it, with a size that varies for each of its ranges."""
    axes = zip(tensor.shape, tensor.limits(ranges), strict=True)
    shape = tuple(size_in(Cell(-axis, *limits)) if axis < 0 else axis for axis, limits in axes)
    return ValueInfo(tensor.name, tensor.dtype, shape)


def record_bytes(manifest: Manifest, party: str, feeds: Mapping[str, ArrayLike]) -> bytes:
    """Checks one record of the party's inputs, and returns it as the TEE takes it."""
    feeds = language_inputs.completed({tensor.name: tensor.shape for tensor in manifest.model.inputs}, feeds)
    return pack_record(RecordLayout.of_inputs(manifest, party), manifest.model.ranges, feeds)


def pack_record(
    layout: RecordLayout, ranges: Sequence[Range] | None, feeds: Mapping[str, ArrayLike]
) -> bytes:
    """Checks a value for each of the layout's tensors, and returns them as a record."""
    infos = [value_info(tensor, ranges) for tensor in _with_known_types(layout).tensors]
    arrays = conform_to(feeds, infos)
    shapes = {info.name: array.shape for info, array in zip(infos, arrays, strict=True)}
    if misfit := explain_misfit(infos, shapes):
        raise InputError(misfit)
    return layout.pack(list(shapes.values()), b"".join(array.tobytes() for array in arrays))


def parse_results(manifest: Manifest, party: str, plaintext: Iterable[bytes]) -> Iterator[dict[str, Array]]:
    """Yields the party's outputs of each step, by name, from the decrypted pieces of its results.

    Each step gives its stage's number in one byte, and then a record of the party's outputs of that stage.
    """
    unread = bytearray()
    stages = manifest.model.stages
    layouts = [_with_known_types(RecordLayout.of_outputs(manifest, party, stage)) for stage in stages]
    for piece in plaintext:
        unread += piece
        while unread and unread[0] < len(layouts):
            record = _take_step(unread, layouts[unread[0]])
            if record is None:
                break
            yield record
        if unread.startswith(FILLER):  # it stands in for the records that a failure lost
            unread.clear()
    if unread:
        raise TrustError(_MISFIT)


def _take_step(unread: bytearray, layout: RecordLayout) -> dict[str, Array] | None:
    """Removes the first step from `unread` and returns its outputs, or returns None if it is incomplete."""
    start = 1 + layout.header_size
    if len(unread) < start:
        return None
    shapes = layout.read_shapes(unread, 1)
    if layout.header_size and layout.misfit(shapes):
        raise TrustError(_MISFIT)
    end = 1 + layout.size(shapes)
    if len(unread) < end:
        return None
    record = unpack_record(layout, unread[1:end])
    del unread[:end]
    return record


def unpack_record(layout: RecordLayout, record: bytes | bytearray) -> dict[str, Array]:
    """Returns the tensors in one whole record from a TEE, by name."""
    shapes = layout.read_shapes(record) if len(record) >= layout.header_size else None
    if shapes is None or layout.misfit(shapes) or len(record) != layout.size(shapes):
        raise TrustError("the results do not fit the model's card; run the same release of grt at both ends")
    arrays, start = {}, layout.header_size
    for tensor, shape in zip(_with_known_types(layout).tensors, shapes, strict=True):
        array = np.frombuffer(record, little_endian(tensor.dtype), math.prod(shape), start)
        arrays[tensor.name] = array.reshape(shape).copy()
        start += array.nbytes
    return arrays


def _with_known_types(layout: RecordLayout) -> RecordLayout:
    if unknown := [tensor.name for tensor in layout.tensors if tensor.dtype not in ITEM_SIZES]:
        raise InputError(f"the manifest gives {unknown[0]!r} an unknown type; get a new one")
    return layout
