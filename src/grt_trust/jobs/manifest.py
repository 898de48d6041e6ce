"""Defines a sealed job's manifest, and the model card inside it.

The manifest is what every party approves. It names the device, the exact recording that will run, who
supplies each input and who receives each output. The card is the public description of an encrypted model,
signed by its owner. `training_manifest` and `hosting` have the other kinds of manifest.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from grt_trust.errors import Malformed, Refused
from grt_trust.jobs.documents import (
    VERSION,
    VERSION_WITH_ADAPTER,
    VERSION_WITH_RANGES,
    VERSION_WITH_SHARES,
    VERSION_WITH_TEXT,
    Document,
    DocumentPart,
    Hex20,
    Hex32,
    Name,
    Printable,
    Signed,
)

MAX_PARTIES = 64
MAX_STAGES = 16
MAX_ENDINGS = 16

Count = Annotated[int, msgspec.Meta(ge=1, lt=1 << 32)]
_Size = Annotated[int, msgspec.Meta(ge=0)]
Version = Annotated[int, msgspec.Meta(ge=1, le=VERSION_WITH_SHARES)]
Range = tuple[_Size, _Size]  # the least and the greatest size of an axis


class PartyKey(Document, frozen=True, tag="grt party"):
    """A party's name and public key, as `grt party new` prints them."""

    name: Name
    key: Hex32  # the party's Ed25519 public key


class NamedTensor(DocumentPart, frozen=True):
    """The name, type and shape of a model's input or output, or of a field of an example.

    In a shape, -N stands for a size that varies within the Nth of the card's `ranges`. Axes of inputs that
    have the same N must be equal in each run.
    """

    name: Printable
    dtype: Printable
    shape: tuple[int, ...]
    capacity: _Size | None = None  # the most elements that it has, if its shape varies

    @property
    def most_elements(self) -> int:
        return math.prod(self.shape) if self.capacity is None else self.capacity

    def limits(self, ranges: Sequence[Range] | None) -> list[Range]:
        """Returns the range of each axis, given the card's `ranges`."""
        return [ranges[-axis - 1] if ranges and axis < 0 else (axis, axis) for axis in self.shape]


class Stage(DocumentPart, frozen=True):
    """A sealed model's use of one entry point of its recording, with the tensors given by name.

    The first stage runs once for each record of the inputs, and the others run after it. `state` maps outputs
    to the inputs that they become. Those start as zeros, and never leave the TEE. A stage with `until`
    repeats until that output is not zero. `endings` name that output's values from 1 upwards, and the
    receivers get the name of the one that ended the stage.
    """

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    state: dict[str, str] = msgspec.field(default_factory=dict)
    until: str | None = None
    endings: Annotated[tuple[Name, ...], msgspec.Meta(max_length=MAX_ENDINGS)] = ()

    @property
    def results(self) -> tuple[str, ...]:
        """The names of all the model's outputs that this stage computes."""
        names = (*self.outputs, *self.state)
        return (*names, self.until) if self.until else names


class AdapterSlots(DocumentPart, frozen=True):
    """The room for an adapter in a model's input, from which an adapter's owner lays out its values."""

    rank: Count
    modules: tuple[tuple[Printable, Count, Count], ...]  # each one's name in PEFT, its inputs and its outputs


class Batching(DocumentPart, frozen=True):
    """A language model's last entry point, with which a host serves several conversations in one run."""

    stage: Stage  # with the inputs that `client_tee.hosting.batch_tensors` fills, and the caches as state
    context: Count  # the most tokens in a prompt and its answer
    end_tokens: tuple[_Size, ...]
    reuses_answers: bool  # whether an answer leaves in the caches what a prompt with its tokens would
    adapter: AdapterSlots | None = None


class Recipe(DocumentPart, frozen=True):
    """The loss and the optimiser with which a training step was derived from a model."""

    loss: Literal["cross-entropy", "token-cross-entropy", "binary-cross-entropy", "squared-error"]
    optimiser: Literal["sgd", "adam", "adamw"]
    classes: Annotated[int, msgspec.Meta(ge=0)]  # the number of classes, or 0 if there are targets


class OpenWeights(DocumentPart, frozen=True):
    """Those of a training step's fixed weights that follow from its architecture, such as a loss's constants.

    They are sealed with the others, so a party that derives the step needs the TEE to check them.
    """

    positions: tuple[_Size, ...]  # among the recording's weights
    digest: Hex32  # the SHA-256 of their bytes, end to end


class ModelCard(Signed, frozen=True, tag="grt model card"):
    """The public description of a sealed model, signed by its owner."""

    latest_version = VERSION_WITH_SHARES

    version: Version
    owner: PartyKey
    salt: Hex32  # random, so that each sealing has its own digest and key
    skeleton_hash: Hex32
    inputs: tuple[NamedTensor, ...]
    outputs: tuple[NamedTensor, ...]
    stages: Annotated[tuple[Stage, ...], msgspec.Meta(max_length=MAX_STAGES)]  # those that a job runs
    recipe: Recipe | None = None  # None unless the model is sealed for training
    # This is None if all sizes are fixed, and empty if only sizes or branches inside the model vary.
    ranges: tuple[Range, ...] | None = None
    bound_checks: tuple[Count, ...] = ()  # the numbers of the recording's checks that enforce a bound
    batching: Batching | None = None
    tokeniser: Hex32 | None = None  # the SHA-256 of the one in the sealed file, with its chat template
    open_weights: OpenWeights | None = None  # if the parties can have the training step's architecture

    @property
    def entries(self) -> tuple[Stage, ...]:
        """The use of each entry point of the model's recording."""
        return (*self.stages, self.batching.stage) if self.batching else self.stages

    @property
    def least_version(self) -> int:
        """The earliest version that has all of this card's keys, which is the one that it must state."""
        if self.has_shares or self.open_weights:
            return VERSION_WITH_SHARES
        if self.batching and self.batching.adapter:
            return VERSION_WITH_ADAPTER
        if self.batching or self.tokeniser:
            return VERSION_WITH_TEXT
        return VERSION_WITH_RANGES if self.sizes_vary else VERSION

    @property
    def has_shares(self) -> bool:
        """Whether this is a training step with a stage of its own for the gradient, unlike release 0.1's."""
        return self.recipe is not None and len(self.stages) > 1

    @property
    def sizes_vary(self) -> bool:
        return self.ranges is not None

    def state_positions(self, stage: Stage) -> list[tuple[int, int]]:
        """Returns the position of each output that the stage feeds back, with that of its input."""
        inputs, outputs = ([tensor.name for tensor in side] for side in (self.inputs, self.outputs))
        return [(outputs.index(source), inputs.index(target)) for source, target in stage.state.items()]

    def check(self) -> None:
        """Checks the owner's signature, and that the stages fit the tensors. Raises Refused or Malformed."""
        if not self.is_signed_by(self.owner.key):
            raise Refused("the model's card does not match its owner's signature; get the sealed model again")
        self._check_ranges()
        check_stages(self)

    def _check_ranges(self) -> None:
        ranges = self.ranges or ()
        least_axes = [(min(tensor.shape, default=0), tensor) for tensor in (*self.inputs, *self.outputs)]
        if (
            self.version != self.least_version
            or any(low > high for low, high in ranges)
            or any(-axis > len(ranges) for axis, _ in least_axes)
            or any((axis < 0) == (tensor.capacity is None) for axis, tensor in least_axes)
        ):
            raise Malformed("the ranges in the model's card do not fit its shapes; have it sealed again")
        if (self.sizes_vary and self.recipe) or (ranges and (len(self.stages) > 1 or self.batching)):
            raise Malformed("training, and a model with stages, need fixed sizes; have it sealed with those")


class AdapterCard(Signed, frozen=True, tag="grt adapter card"):
    """The public description of a sealed adapter, signed by its owner. It serves one sealed model."""

    owner: PartyKey
    salt: Hex32  # random, so that each sealing has its own digest and key
    model: Hex32  # the digest of the base's card

    def check(self, model: str) -> None:
        """Checks the signature, and that the adapter is for the card with this digest. Raises Refused."""
        if not self.is_signed_by(self.owner.key):
            raise Refused(
                "the adapter's card does not match its owner's signature; get the sealed adapter again"
            )
        if self.model != model:
            raise Refused(
                f"the adapter is sealed for model {self.model[:16]}, not {model[:16]}; "
                "have it sealed again for this one"
            )


class BaseManifest(Document, frozen=True):
    """The fields that all kinds of manifest share."""

    id: Hex32  # random, so that no two jobs share keys
    device: Hex20
    parties: Annotated[dict[Name, Hex32], msgspec.Meta(max_length=MAX_PARTIES)]
    allow_unconfined: bool
    model: ModelCard

    @property
    def released(self) -> ModelCard | AdapterCard:
        """The card of the weights whose key their owner's approval holds."""
        return self.model

    @property
    def devices(self) -> list[str]:
        return [self.device]

    @property
    def proper_version(self) -> int:
        return self.model.version

    def check(self) -> None:
        """Checks that the manifest is consistent and its cards are intact. Raises Malformed or Refused."""
        self.model.check()
        if self.version != self.proper_version:
            raise Malformed("the manifest's version is not that of its model's card; make a new manifest")
        owner = self.released.owner
        if self.parties.get(owner.name) != owner.key:
            raise Refused(f"the model's owner, {owner.name}, is not among the parties; make a new manifest")


class JobManifest(BaseManifest, frozen=True):
    """The fields that the manifests of inference and of training share."""

    recording: Hex32  # the SHA-256 of its file

    @property
    def devices(self) -> list[str]:
        return list(self.recordings)

    @property
    def recordings(self) -> dict[str, str]:
        """Maps each device that may run the job to the hash of its own recording."""
        return {self.device: self.recording}

    def check(self) -> None:
        super().check()
        if not self.model.stages:
            raise Malformed("the model is sealed only for `grt host`; have it sealed again for jobs")


class Manifest(JobManifest, frozen=True, tag="grt manifest"):
    """The manifest of sealed inference, which says who supplies each input and who receives each output."""

    latest_version = VERSION_WITH_SHARES

    version: Version  # the same as its card's
    owners: dict[str, Name]  # of each input
    receivers: dict[str, tuple[Name, ...]]  # of each output
    max_requests: Count  # that one approval serves
    max_steps: Count  # in one request
    padded: bool = False  # whether every record is as long as the card's ranges allow

    def check(self) -> None:
        super().check()
        if self.model.recipe:
            raise Malformed("the model is sealed for training; make a manifest with data sets")
        stages = self.model.stages
        outputs = [name for stage in stages for name in stage.outputs]
        for noun, listed, wanted in (
            ("owner", self.owners, stages[0].inputs),
            ("receiver", self.receivers, outputs),
        ):
            if mismatched := set(listed) ^ set(wanted):
                raise Malformed(
                    f"the manifest has a missing or extra {noun} for {min(mismatched)!a:.200}; correct it"
                )
        named = {*self.owners.values(), *self.all_receivers()}
        if unknown := named - self.parties.keys():
            raise Malformed(f"the manifest names {min(unknown)}, who is not a party; add that party")

    def all_receivers(self) -> list[str]:
        return sorted({party for parties in self.receivers.values() for party in parties})

    def inputs_of(self, party: str) -> list[str]:
        """Returns the names of the inputs that the party supplies, in the model's order."""
        return [name for name in self.model.stages[0].inputs if self.owners[name] == party]

    def outputs_for(self, party: str, stage: Stage) -> list[str]:
        """Returns the names of the stage's outputs that the party receives, in the stage's order."""
        return [name for name in stage.outputs if party in self.receivers[name]]


def check_stages(card: ModelCard) -> None:
    """Checks that the stages cover every input and output, in a way that a TEE can run. Raises Malformed."""
    stages, inputs, outputs, ranges = card.entries, card.inputs, card.outputs, card.ranges
    input_named = {tensor.name: tensor for tensor in inputs}
    output_named = {tensor.name: tensor for tensor in outputs}
    if len(input_named) != len(inputs) or len(output_named) != len(outputs):
        raise Malformed("two of the model's inputs, or two of its outputs, have the same name; rename one")
    state = {name for stage in stages for name in stage.state.values()}
    if sorted(name for stage in stages for name in stage.results) != sorted(output_named):
        raise Malformed("each of the model's outputs must be one stage's result or state; check their names")
    starts = [*card.stages[:1], *stages[len(card.stages) :]]  # A batch starts on its own too.
    if sorted([*(name for stage in starts for name in stage.inputs), *state]) != sorted(input_named):
        raise Malformed("each of the model's inputs must be the first stage's, or state; check their names")
    can_start = bool(starts) and all(stage.inputs and not stage.until for stage in starts)
    if not can_start or any(stage.inputs for stage in card.stages[1:]):
        raise Malformed("the first stage, and no other, must take inputs, and it cannot repeat")
    for stage in stages:
        # The TEE tests for a non-zero byte, which -0.0 has.
        if stage.until and "float" in output_named[stage.until].dtype:
            raise Malformed(f"output {stage.until!r} ends a stage, so make it a bool or an integer")
        if stage.endings and not (stage.until and set(output_named[stage.until].shape) <= {1}):
            raise Malformed("a stage with `endings` needs an `until` that is a single number")
        for source, target in stage.state.items():
            if not _may_become(output_named[source], input_named[target], ranges):
                raise Malformed(
                    f"output {source!r} cannot become input {target!r}; their types and shapes must be "
                    "equal, or the input needs a range for each axis in which the state grows"
                )
        if len(set(stage.state.values())) < len(stage.state):
            raise Malformed("two outputs of one stage cannot become the same input; name each input once")


def _may_become(output: NamedTensor, target: NamedTensor, ranges: Sequence[Range] | None) -> bool:
    """Returns whether an output has an input's type, and in some runs a shape that the input can take."""
    axes = zip(output.limits(ranges), target.limits(ranges), strict=False)
    return (output.dtype, len(output.shape)) == (target.dtype, len(target.shape)) and all(
        low <= most and least <= high for (low, high), (least, most) in axes
    )
