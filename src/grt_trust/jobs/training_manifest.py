"""Defines the manifest of joint training, a sealed job in which several parties' data trains one model.

The manifest says whose data is used, in what order, with which hyperparameters, and who receives the trained
model. Every party approves it, and the TEE follows it. A data card is the public, signed description of one
party's encrypted data set.

A training step has three stages. The first turns one *share* of a step's examples into a vector: the gradient
of its summed loss, its new running statistics, that loss, its count of labels, and a 1. The second updates
the weights from the total of the shares' vectors. The third scores held-out examples. A step that release 0.1
sealed has one stage, which fuses the first two.
"""

import math
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from grt_trust.errors import Malformed, Refused
from grt_trust.jobs.documents import (
    VERSION,
    VERSION_WITH_SHARES,
    DocumentPart,
    Hex20,
    Hex32,
    Name,
    Printable,
    Signed,
)
from grt_trust.jobs.manifest import MAX_PARTIES, Count, JobManifest, ModelCard, NamedTensor, PartyKey, Version
from grt_trust.jobs.naming import Naming, require_same_naming

MAX_EPOCHS = 100_000
MAX_SHARES = 4096
MAX_DEVICES = 256
IGNORED_LABEL = -100  # as in PyTorch

# A training step's inputs are a batch's fields, then the settings, then its state: the weights, the
# optimiser's moments, and the total of the shares.
SETTINGS, WEIGHTS, LOSS = "grt.settings", "grt.weights", "grt.loss"
SHARE, TOTAL, SCORES = "grt.share", "grt.total", "grt.scores"
FUSED_SETTING_NAMES = ("rate", "momentum", "weight_decay", "beta2", "epsilon", "correction1", "correction2")
SETTING_NAMES = (*FUSED_SETTING_NAMES, "clip_norm")
SCORE_NAMES = ("loss", "correct", "counted")  # the sums that SCORES has for each example

_Epoch = Annotated[int, Meta(ge=1, le=MAX_EPOCHS)]
_Fraction = Annotated[float, Meta(ge=0, lt=1)]
_Positive = Annotated[float, Meta(ge=1e-30, le=1e6)]


class Plan(DocumentPart, frozen=True, omit_defaults=False):
    """The hyperparameters of training, which have the same meanings as in PyTorch."""

    epochs: _Epoch
    learning_rate: _Positive
    schedule: Literal["constant", "cosine", "step"] = "cosine"
    warmup_steps: Annotated[int, Meta(ge=0, lt=1 << 32)] = 0
    drops: Annotated[tuple[_Epoch, ...], Meta(max_length=100)] = ()  # "step" divides by 10 after these epochs
    momentum: _Fraction = 0.9  # SGD's momentum, or Adam's beta1
    weight_decay: _Fraction = 0.0
    beta2: _Fraction = 0.999
    epsilon: _Positive = 1e-8
    seed: Annotated[int, Meta(ge=0, lt=1 << 53)] = 0  # decides the order of the examples, and Dropout
    # These two are left out of a manifest unless they are set, so that earlier manifests keep their digests.
    shares: Annotated[int, Meta(ge=1, le=MAX_SHARES)] | UnsetType = UNSET  # the batches that a step adds up
    clip_norm: _Positive | UnsetType = UNSET  # the greatest norm of a step's gradient

    @property
    def share_count(self) -> int:
        return self.shares or 1

    def check(self) -> None:
        """Checks that `drops` fits the schedule and the number of epochs."""
        if bool(self.drops) != (self.schedule == "step"):
            raise Malformed("the schedule `step`, and no other, needs epochs after which to drop the rate")
        if max(self.drops, default=0) >= self.epochs:
            raise Malformed(
                f"the rate cannot drop after epoch {max(self.drops)} of {self.epochs}; correct it"
            )

    def settings(self, step: int, epoch_steps: int) -> tuple[float, ...]:
        """Returns the optimiser's settings at a step, counted from 0.

        They are the learning rate, `momentum`, `weight_decay`, `beta2`, `epsilon`, and the factors of Adam's
        two bias corrections.
        """
        drops_passed = sum(step >= epoch * epoch_steps for epoch in self.drops)
        rate = self.learning_rate * 0.1**drops_passed
        if step < self.warmup_steps:
            rate *= (step + 1) / self.warmup_steps
        elif self.schedule == "cosine":
            done = (step - self.warmup_steps) / (self.epochs * epoch_steps - self.warmup_steps)
            rate *= (1 + math.cos(math.pi * done)) / 2
        corrections = (1 / (1 - beta ** (step + 1)) for beta in (self.momentum, self.beta2))
        return (rate, self.momentum, self.weight_decay, self.beta2, self.epsilon, *corrections)


class Storage(DocumentPart, frozen=True):
    """A field that is stored in a narrower type. The TEE casts it to the model's, and then divides it."""

    field: Printable
    dtype: Printable
    divisor: Annotated[int, Meta(ge=1, le=65535)] = 1


class DataCard(Signed, frozen=True, tag="grt data card"):
    """The public description of a sealed data set, signed by its owner."""

    latest_version = VERSION_WITH_SHARES

    version: Version
    owner: PartyKey
    salt: Hex32  # random, so that each sealing has its own digest and key
    examples: Count
    fields: tuple[NamedTensor, ...]  # the tensors that make up one example
    classes: Annotated[int, Meta(ge=0)]  # every label is less than this, if the data has labels
    stored: tuple[Storage, ...] = ()  # the fields that are stored in a narrower type than the model takes
    held_out: Annotated[int, Meta(ge=0)] = (
        0  # The last so many of the examples are scored, and not trained on.
    )
    naming: Naming | None = None  # if it was read from a table, a text or a folder

    @property
    def trained_on(self) -> int:
        return self.examples - self.held_out

    @property
    def least_version(self) -> int:
        """The earliest version that has all of this card's keys, which is the one that it must state."""
        return VERSION_WITH_SHARES if self.held_out or self.naming else VERSION

    def check(self) -> None:
        """Checks the owner's signature, and that the card is consistent. Raises Refused or Malformed."""
        if not self.is_signed_by(self.owner.key):
            raise Refused(
                f"the card of {self.owner.name}'s data does not match its signature; get the data again"
            )
        if self.version != self.least_version or self.trained_on < 0:
            raise Malformed(f"the card of {self.owner.name}'s data contradicts itself; have it sealed again")


class TrainingManifest(JobManifest, frozen=True, tag="grt training manifest"):
    """The manifest of joint training, which names the data sets, the plan and the receivers."""

    latest_version = VERSION_WITH_SHARES

    version: Version  # the same as its model's card's
    data: Annotated[tuple[DataCard, ...], Meta(min_length=1, max_length=MAX_PARTIES)]
    receivers: Annotated[tuple[Name, ...], Meta(min_length=1)]  # of the trained model
    plan: Plan
    checkpoint_steps: Count  # the steps from one checkpoint to the next
    show_loss: bool  # whether the host sees each step's loss
    # The devices beside `device` that share the work, each with the hash of its own recording.
    more_devices: Annotated[dict[Hex20, Hex32], Meta(max_length=MAX_DEVICES - 1)] = msgspec.field(
        default_factory=dict
    )

    @property
    def recordings(self) -> dict[str, str]:
        return super().recordings | self.more_devices

    @property
    def batch(self) -> int:
        """The number of examples in a share."""
        return self.model.inputs[0].shape[0]

    @property
    def epoch_steps(self) -> int:
        """The number of steps in an epoch, which counts only whole batches."""
        return sum(card.trained_on for card in self.data) // (self.batch * self.plan.share_count)

    @property
    def held_out(self) -> int:
        return sum(card.held_out for card in self.data)

    @property
    def kept_state(self) -> list[NamedTensor]:
        """What a checkpoint keeps of the step's inputs: the weights, and the optimiser's moments."""
        state = self.model.inputs[len(self.model.stages[0].inputs) :]
        return [tensor for tensor in state if tensor.name != TOTAL]

    @property
    def weight_count(self) -> int:
        """The number of weights that training changes."""
        return math.prod(self.kept_state[0].shape)

    @property
    def steps(self) -> int:
        return self.plan.epochs * self.epoch_steps

    def data_of(self, party: str) -> DataCard | None:
        return next((card for card in self.data if card.owner.name == party), None)

    def check(self) -> None:
        super().check()
        self.plan.check()
        fields = example_fields(self.model)
        classes = self.model.recipe.classes if self.model.recipe else 0
        for card in self.data:
            card.check()
            name = card.owner.name
            if self.parties.get(name) != card.owner.key:
                raise Refused(f"{name}, who gives data, is not among the parties; make a new manifest")
            if self.data_of(name) is not card:
                raise Malformed(f"{name} gives two data sets; give one, sealed from all of its files")
            if card.fields != fields or card.classes > classes:
                raise Malformed(
                    f"{name}'s data was sealed for another kind of model; have it sealed for this one"
                )
        named = [(f"{card.owner.name}'s data", card.naming) for card in self.data if card.naming]
        require_same_naming([("the model", Naming(tokeniser=self.model.tokeniser)), *named])
        if unknown := set(self.receivers) - self.parties.keys():
            raise Malformed(f"the manifest names {min(unknown)}, who is not a party; add that party")
        if self.device in self.more_devices:
            raise Malformed(f"the manifest names device {self.device} twice; make a new manifest")
        needs_shares = self.plan.shares or self.plan.clip_norm or self.held_out or self.more_devices
        if needs_shares and not self.model.has_shares:
            raise Malformed(
                "the model was sealed by a release that had one device, and no shares, clipping or held-out "
                "data; have it sealed again"
            )
        if not self.epoch_steps:
            examples, shares = sum(card.trained_on for card in self.data), self.plan.share_count
            raise Malformed(
                f"there are only {examples:,} examples for a batch size of {self.batch * shares}; "
                f"{'give fewer --shares, or ' if shares > 1 else ''}seal the model with a lower --batch"
            )
        if self.plan.warmup_steps > self.steps:
            raise Malformed(f"the warm-up is longer than all {self.steps:,} steps; shorten it")


def example_fields(card: ModelCard) -> tuple[NamedTensor, ...]:
    """Returns the tensors of one example, with its label or target last.

    Raises Malformed if the card is not that of a training step.
    """
    if not card.recipe:
        raise Malformed("the model is sealed for inference; have it sealed with `grt seal model --train`")
    stage = card.entries[0]
    field_count = len(stage.inputs) - 1  # the stage's last input is the settings
    batches = card.inputs[:field_count]
    rest = card.inputs[field_count:]  # the settings, the weights, and the other state
    batch_sizes = {tensor.shape[0] if tensor.shape else 0 for tensor in batches}
    setting_names = SETTING_NAMES if card.has_shares else FUSED_SETTING_NAMES
    if (
        card.batching
        or [tensor.name for tensor in card.inputs]
        != [*stage.inputs, WEIGHTS, *(tensor.name for tensor in rest[2:])]
        or rest[0] != NamedTensor(SETTINGS, "float32", (len(setting_names),))
        or NamedTensor(LOSS, "float32", ()) not in card.outputs
        or len(batch_sizes) != 1
        or min(batch_sizes) < 1
        or not (_has_three_stages(card) if card.has_shares else stage.outputs == (LOSS,))
    ):
        raise Malformed("the sealed model is not a training step; have it sealed again")
    return tuple(msgspec.structs.replace(tensor, shape=tensor.shape[1:]) for tensor in batches)


def _has_three_stages(card: ModelCard) -> bool:
    """Returns whether the stages are those of a step with shares, of which only the update changes state."""
    if [(stage.outputs, stage.until) for stage in card.stages] != [
        ((), None),
        ((LOSS,), None),
        ((SCORES,), None),
    ]:
        return False
    gradient, update, evaluation = card.stages
    total = card.inputs[-1]
    return (
        gradient.state == {SHARE: TOTAL}
        and TOTAL not in update.state.values()
        and not evaluation.state
        and (total.name, total.dtype) == (TOTAL, "float32")
        and NamedTensor(SCORES, "float32", (card.inputs[0].shape[0], len(SCORE_NAMES))) in card.outputs
    )
