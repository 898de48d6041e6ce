"""What a sealed job is, down to the last shader, and who gives and gets what. Each party approves it."""

from typing import Annotated, Literal

import msgspec

from grt_trust.errors import Malformed, Refused
from grt_trust.jobs.documents import Document, Hex20, Hex32, Name, Part, Printable, Signed

MAX_PARTIES = 64
MAX_STAGES = 16
MAX_ENDINGS = 16

Count = Annotated[int, msgspec.Meta(ge=1, lt=1 << 32)]


class PartyKey(Document, frozen=True, tag="grt party"):
    name: Name
    key: Hex32  # Ed25519


class NamedTensor(Part, frozen=True):
    name: Printable
    dtype: Printable
    shape: tuple[int, ...]


class Stage(Part, frozen=True):
    """One entry of the recording. The first runs once for each record of the inputs, and the others after it.

    `state` maps outputs to the inputs that they become. Those start as zeros, and never leave the TEE.
    A stage with `until` repeats until that output is not zero. `endings` name that output's values from 1
    upwards, and the receivers are told the name of the one that ended the stage.
    """

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    state: dict[str, str] = msgspec.field(default_factory=dict)
    until: str | None = None
    endings: Annotated[tuple[Name, ...], msgspec.Meta(max_length=MAX_ENDINGS)] = ()

    @property
    def results(self) -> tuple[str, ...]:
        return (*self.outputs, *self.state, *filter(None, [self.until]))


class Recipe(Part, frozen=True):
    """How a training step was derived from a model."""

    loss: Literal["cross-entropy", "squared-error"]
    optimiser: Literal["sgd", "adam"]
    classes: Annotated[int, msgspec.Meta(ge=0)]  # 0 for squared error


class ModelCard(Signed, frozen=True, tag="grt model card"):
    """All that is public of a sealed model, in its owner's own words."""

    owner: PartyKey
    salt: Hex32
    skeleton_hash: Hex32
    inputs: tuple[NamedTensor, ...]
    outputs: tuple[NamedTensor, ...]
    stages: Annotated[tuple[Stage, ...], msgspec.Meta(min_length=1, max_length=MAX_STAGES)]
    recipe: Recipe | None = None  # if it is sealed for training

    def check(self) -> None:
        if not self.is_signed_by(self.owner.key):
            raise Refused("the model's card is not as its owner signed it; get the sealed model again")
        check_stages(self.stages, self.inputs, self.outputs)


class Agreement(Document, frozen=True):
    """What the manifest of every kind of job has."""

    id: Hex32  # random, so that no two jobs share keys
    device: Hex20
    recording: Hex32  # the SHA-256 of its file
    parties: Annotated[dict[Name, Hex32], msgspec.Meta(max_length=MAX_PARTIES)]
    allow_unconfined: bool
    model: ModelCard

    def check(self) -> None:
        self.model.check()
        owner = self.model.owner
        if self.parties.get(owner.name) != owner.key:
            raise Refused(f"the model's owner, {owner.name}, is not among the parties; make a new manifest")


class Manifest(Agreement, frozen=True, tag="grt manifest"):
    """Of inference."""

    owners: dict[str, Name]  # of each input
    receivers: dict[str, tuple[Name, ...]]  # of each output
    max_requests: Count
    max_steps: Count  # in one request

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
            if odd := set(listed) ^ set(wanted):
                raise Malformed(
                    f"the manifest has a missing or needless {noun} for {min(odd)!a:.200}; correct it"
                )
        if strangers := {*self.owners.values(), *self.all_receivers()} - self.parties.keys():
            raise Malformed(f"the manifest names {min(strangers)}, who is no party; add that party")

    def all_receivers(self) -> list[str]:
        return sorted({party for parties in self.receivers.values() for party in parties})

    def inputs_of(self, party: str) -> list[str]:
        return [name for name in self.model.stages[0].inputs if self.owners[name] == party]

    def outputs_for(self, party: str, stage: Stage) -> list[str]:
        return [name for name in stage.outputs if party in self.receivers[name]]


def check_stages(
    stages: tuple[Stage, ...], inputs: tuple[NamedTensor, ...], outputs: tuple[NamedTensor, ...]
) -> None:
    taken, given = ({port.name: port for port in ports} for ports in (inputs, outputs))
    if (len(taken), len(given)) != (len(inputs), len(outputs)):
        raise Malformed("two of the model's inputs, or two of its outputs, have one name; rename one")
    state = {name for stage in stages for name in stage.state.values()}
    if sorted(name for stage in stages for name in stage.results) != sorted(port.name for port in outputs):
        raise Malformed("each of the model's outputs must be one stage's result or state; check their names")
    if sorted([*stages[0].inputs, *state]) != sorted(port.name for port in inputs):
        raise Malformed("each of the model's inputs must be the first stage's, or state; check their names")
    if not stages[0].inputs or stages[0].until or any(stage.inputs for stage in stages[1:]):
        raise Malformed("the first stage, and no other, must take inputs, and it cannot repeat")
    for stage in stages:
        if stage.until and "float" in given[stage.until].dtype:  # the TEE looks at bytes, and -0.0 has some
            raise Malformed(f"output {stage.until!r} ends a stage, so make it a bool or an integer")
        if stage.endings and not (stage.until and set(given[stage.until].shape) <= {1}):
            raise Malformed("a stage with `endings` needs an `until` that is a single number")
        for source, target in stage.state.items():
            if (given[source].dtype, given[source].shape) != (taken[target].dtype, taken[target].shape):
                raise Malformed(
                    f"output {source!r} cannot become input {target!r}; choose two of one type and shape"
                )
        if len(set(stage.state.values())) < len(stage.state):
            raise Malformed("two outputs of one stage cannot become the same input; name each input once")
