"""Holds a sealed training step against the one that follows from its architecture.

The skeleton's hash covers every operator of the step, but no number in it, not even the constants of the loss
and the optimiser. So the card also states those that the architecture decides, and the TEE checks them.
"""

import contextlib
import hashlib
import math

import msgspec

from grt.errors import InputError, TrustError
from grt.sealed import plaintext
from grt.sealed.manifests import parse_manifest, require_training
from grt.training.architecture import derive_from
from grt.training.derivation import StepGraph
from grt_trust.jobs.manifest import ModelCard, OpenWeights

UNCHECKED = (
    "THE STEP WAS NOT CHECKED: only the model's owner says what it computes; "
    "to derive it yourself, ask for its architecture, and give --architecture"
)

_PARTS = {
    "recipe": "loss or optimiser",
    "inputs": "inputs",
    "outputs": "outputs",
    "stages": "stages",
    "skeleton_hash": "operators",
    "open_weights": "constants",
}


def bound_to(draft: ModelCard, architecture: bytes) -> ModelCard:
    """Returns the owner's draft card with the constants that the architecture decides."""
    derived = derive_from(architecture).derived
    card = msgspec.structs.replace(draft, open_weights=_open_weights(derived))
    if part := _first_difference(card, derived, card.open_weights):
        raise InputError(f"the architecture gives other {part} than the step has; give this step's own")
    return card


def check_step(manifest: bytes, architecture: bytes) -> str:
    """Derives a training step from its architecture, and raises TrustError unless that is the manifest's.

    Returns lines that say what has been checked, and what is still the owner's secret.
    """
    card = require_training(parse_manifest(manifest)).model
    if card.open_weights is None:
        raise TrustError(
            "the model was sealed without --architecture, so the TEE would not check its step's constants; "
            "have it sealed again with that"
        )
    derived, trained = derive_from(architecture)
    if part := _first_difference(card, derived, _open_weights(derived)):
        raise TrustError(
            f"the manifest's step does not have the {part} that follow from this architecture; do not "
            "approve, unless another file, or the owner's release of grt, gives the same step"
        )
    secret = len(derived.split.weight_readers()) - len(card.open_weights.positions)
    return (
        f"the step was derived here from its architecture, and is the manifest's: it trains "
        f"{sum(map(math.prod, trained.values())):,} parameters in {len(trained):,} tensors, by the loss and "
        f"optimiser above\nonly the owner knows their first values, and those of {secret:,} fixed tensors"
    )


def _open_weights(derived: StepGraph) -> OpenWeights:
    positions, digest = [], hashlib.sha256()
    for position, read in enumerate(derived.split.weight_readers()):
        with contextlib.suppress(InputError):  # It needs a tensor whose values are withheld.
            digest.update(read().tobytes())
            positions.append(position)
    return OpenWeights(tuple(positions), digest.hexdigest())


def _first_difference(card: ModelCard, derived: StepGraph, open_weights: OpenWeights | None) -> str | None:
    draft = plaintext.draft_card(card.owner, derived.split, derived.stages, derived.recipe)
    wanted = msgspec.structs.replace(draft, open_weights=open_weights)
    return next((noun for key, noun in _PARTS.items() if getattr(card, key) != getattr(wanted, key)), None)
