"""Describes a sealed job's manifest and its TEE in sentences, for a party to read before it approves.

That text is all that the party's consent rests on, so it must be complete, and what is risky is in capitals.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from grt.sealed.manifests import parse_manifest
from grt.sealed.plaintext import value_info
from grt.tensors.arrays import shape_text
from grt_trust.attestation.appraisal import Claims
from grt_trust.attestation.roots import is_development
from grt_trust.boot.certificates import subject_id
from grt_trust.jobs.approval import Offer
from grt_trust.jobs.checkpoints import Build, Resumption
from grt_trust.jobs.hosting import Budget, HostingManifest, RecorderPolicy, Terms
from grt_trust.jobs.manifest import Manifest, ModelCard, NamedTensor, Range
from grt_trust.jobs.training_manifest import TrainingManifest, example_fields

DEVELOPMENT_AUTHORITY = "THAT IS A DEVELOPMENT AUTHORITY, which endorses any code"

_UNCONFINED = "THE TEE MAY BE UNCONFINED"


def describe(manifest: bytes) -> str:
    """Returns what a manifest would allow, with one statement on each line. Read it before approving."""
    job = parse_manifest(manifest)
    card = job.model
    lines = [
        f"manifest {job.digest()}",
        *(
            f"device {device} runs recording {recording[:16]} of skeleton {card.skeleton_hash[:16]}"
            for device, recording in job.recordings.items()
        ),
        *(f"party {name} has the key {key}" for name, key in sorted(job.parties.items())),
        f"{card.owner.name} gives the weights of model {card.digest()[:16]}",
        *(_inference_lines(job) if isinstance(job, Manifest) else _training_lines(job)),
    ]
    if job.allow_unconfined:
        lines.append(_UNCONFINED)
    return "\n".join(lines)


def describe_hosting(job: HostingManifest, own_authority: str) -> str:
    """Returns what the release of a model to a host would allow, as `describe` does for a job.

    `own_authority` is the id of the one that certified the reader's home.
    """
    card = job.model
    lines = [
        f"manifest {job.digest()}",
        f"device {job.device} serves skeleton {card.skeleton_hash[:16]}",
        *_given_lines(job),
        *_served_lines(job),
        *_recorder_lines(job.recorders, own_authority),
        *terms_lines(job.terms),
    ]
    if job.allow_unconfined:
        lines.append(_UNCONFINED)
    return "\n".join(lines)


def describe_tee(tee: Claims, offer: Offer) -> str:
    """Describes what `Party.examine` returns: the TEE, and any checkpoint that it would resume from."""
    lines = []
    if resumes := offer.resumes:
        lines.append(f"IT RESUMES after step {resumes.step:,}; the host could be hiding a later checkpoint")
        if change := build_change(resumes, build_of(tee)):
            lines.append(change)
    return "\n".join([*lines, *tee_lines(tee)])


def describe_tees(manifest: bytes, tees: Sequence[tuple[Claims, Offer]]) -> str:
    """Describes what `Party.examine_all` returns, and names any device of the manifest that is absent."""
    devices = parse_manifest(manifest).devices
    if len(devices) == 1:
        return describe_tee(*tees[0])
    alike: dict[str, list[str]] = {}
    for tee, offer in tees:
        alike.setdefault(describe_tee(tee, offer), []).append(tee.id)
    lines = [
        f"attested by {counted(len(ids), 'device')}, {', '.join(ids)}:\n{text}" for text, ids in alike.items()
    ]
    attested = {tee.id for tee, _ in tees}
    absent = [
        f"device {device} has not attested, and gets no key" for device in devices if device not in attested
    ]
    return "\n".join([*lines, *absent])


def tee_lines(tee: Claims) -> Iterator[str]:
    yield f"the TEE runs {tee.measurement} with the {tee.configuration.engine} engine"
    yield f"its policy is {tee.configuration.policy}, and its authority {tee.authority}"
    if tee.development:
        yield DEVELOPMENT_AUTHORITY


def terms_lines(terms: Terms) -> Iterator[str]:
    """Says who may use a hosted model, how much, and until when."""
    for name, user in sorted(terms.users.items()):
        yield f"{name}, with the key {user.key}, is admitted with {budget_text(user.budget)}"
    if terms.anyone is not None:
        yield (
            "ANYONE WHO CAN REACH THE HOST IS ADMITTED; all who are not named share one budget, with "
            f"{budget_text(terms.anyone)}"
        )
    if terms.expires is None:
        yield "THE RELEASE NEVER EXPIRES"
    else:
        yield f"the release expires at {time_text(terms.expires)}, by the TEE's clock, which is the host's"


def budget_text(budget: Budget) -> str:
    return f"a limit of {amounts}" if (amounts := amounts_text(budget)) else "NO LIMIT"


def amounts_text(budget: Budget) -> str:
    """Returns a budget's limits, such as "5 requests and 1 token", or "" if it has none."""
    limits = {"request": budget.requests, "token": budget.tokens}
    return " and ".join(counted(limit, noun) for noun, limit in limits.items() if limit is not None)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def time_text(unix_time: float) -> str:
    """Returns the local time with its offset from UTC, such as "2031-05-17 18:00:00+02:00"."""
    return datetime.fromtimestamp(unix_time).astimezone().isoformat(" ", "seconds")


def build_of(tee: Claims) -> Build:
    return Build(tee.configuration.engine, tee.measurement)


def build_change(resumes: Resumption, now: Build) -> str:
    """Returns a warning if resuming on the build `now` may not match an unbroken run, or else ""."""
    then = resumes.build
    outcome = "the model may not be bit for bit what an unbroken run would give"
    if then is None:
        return (
            f"the checkpoint does not name its engine; unless that was this build of {now.engine}, {outcome}"
        )
    if then.engine != now.engine:
        return (
            f"THE ENGINE CHANGES: the checkpoint is from the {then.engine} engine, and this TEE has the "
            f"{now.engine} engine, so {outcome}; the host can attest again with --engine {then.engine}"
        )
    if then != now:
        return (
            f"THE BUILD CHANGES: the checkpoint is from {then.measurement[:16]}, and this TEE runs "
            f"{now.measurement[:16]}, another build of grt or of its {now.engine} engine, so {outcome}"
        )
    return ""


def _given_lines(job: HostingManifest) -> Iterator[str]:
    owner, model = job.model.owner.name, f"model {job.model.digest()[:16]}"
    if not job.adapter:
        yield f"{owner} gives the weights of {model}"
        return
    other, adapter = job.adapter.owner.name, f"adapter {job.adapter.digest()[:16]}"
    if job.released is job.adapter:
        yield f"{other} gives the weights of {adapter}, to be served only on {owner}'s {model}"
        risk = f"THE MODEL COULD BE MADE TO REVEAL THE ADAPTER: {owner} has chosen the graph that reads it"
    else:
        yield f"{owner} gives the weights of {model}, to be served only with {other}'s {adapter}"
        risk = (
            f"THE ADAPTER COULD BE MADE TO PROBE THE WEIGHTS: {other} has chosen what it adds to each layer"
        )
    if job.adapter.owner != job.model.owner:
        yield f"{risk}, and can learn from the answers, or from their lengths and times at the host"
    yield "a user must be admitted by both releases, and the stricter budget and expiry hold"


def _served_lines(job: HostingManifest) -> Iterator[str]:
    card = job.model
    if card.batching:
        yield f"each user alone gets the answers to its prompts, in a context of {card.batching.context:,}"
    else:
        outputs = ", ".join(_describe_tensors(card.outputs, card.ranges).values())
        yield f"each user gives its own inputs, and alone gets {outputs}"
    if job.released is job.adapter:  # Whether the architecture is hidden is for the model's owner to say.
        return
    if job.cover.hidden:
        yield "the architecture is hidden from the host, which sees sizes and timing; the recorder sees it"
    else:
        yield "THE HOST SEES THE ARCHITECTURE, since the model is sealed without --hide-architecture"


def _recorder_lines(recorders: RecorderPolicy, own_authority: str) -> Iterator[str]:
    which = f"recorder {' or '.join(recorders.only)}" if recorders.only else "any recorder"
    for root in recorders.as_policy().recorders.roots:
        if (authority := subject_id(root)) not in recorders.denied_ids:
            kind = "DEVELOPMENT AUTHORITY" if is_development(root) else "authority"
            whose = "this home's" if authority == own_authority else "the"
            yield f"{which} under {whose} {kind} {authority} may record it"


def _inference_lines(job: Manifest) -> Iterator[str]:
    card = job.model
    inputs = _describe_tensors(card.inputs, card.ranges)
    outputs = _describe_tensors(card.outputs, card.ranges)
    for name, party in sorted(job.owners.items()):
        yield f"{party} gives {inputs[name]}"
    for name, receivers in sorted(job.receivers.items()):
        yield f"{outputs[name]} goes to {', '.join(receivers) or 'nobody'}"
    if card.sizes_vary:
        yield from _size_lines(job, inputs)
    yield f"in all, results go to {', '.join(job.all_receivers()) or 'nobody'}"
    if card.owner.name in job.all_receivers() and set(job.owners.values()) != {card.owner.name}:
        yield "THE MODEL'S OWNER GETS RESULTS, which can hold the others' inputs"
    yield f"one approval serves {job.max_requests:,} requests of up to {job.max_steps:,} steps"
    if any(stage.until for stage in card.stages):
        yield "the model chooses how many steps it takes, and the host sees that"
    if endings := [name for stage in card.stages for name in stage.endings]:
        yield f"every receiver learns why it ended: {', '.join(endings)}"


def _size_lines(job: Manifest, inputs: dict[str, str]) -> Iterator[str]:
    """Says what follows from sizes that vary. `inputs` has the phrase for each input."""
    card = job.model
    sharing: dict[int, list[str]] = {}
    for tensor in card.inputs:
        for position, axis in enumerate(tensor.shape):
            if axis < 0:
                sharing.setdefault(axis, []).append(f"axis {position} of {_quote_if_unusual(tensor.name)}")
    yield from _state_lines(card, inputs)
    for axes in sharing.values():
        if len(axes) > 1:
            yield f"in each record, {' and '.join(axes)} must be equal"
    if card.bound_checks:
        yield "a size or a loop that depends on data has a bound, and a record that passes it fails"
    if job.padded:
        yield "every record is padded to its largest size"
    elif card.ranges:
        yield "THE HOST SEES THE LENGTH OF EACH RECORD, and so its sizes, even those that depend on data"
    yield "THE TIME OF A RUN TELLS THE HOST about its sizes and branches, even those that depend on data"


def _state_lines(card: ModelCard, inputs: dict[str, str]) -> Iterator[str]:
    """Counts tensors that are alike, since a language model's two for each layer would bury all else."""
    state = {name for stage in card.stages for name in stage.state.values()}
    alike: dict[object, list[str]] = {}
    for tensor in card.inputs:
        if tensor.name in state:
            alike.setdefault((tensor.dtype, tensor.shape), []).append(tensor.name)
    for first, *others in alike.values():
        more = f" and {len(others):,} more like it" if others else ""
        yield f"the TEE keeps {inputs[first]}{more} as state"


def _training_lines(job: TrainingManifest) -> Iterator[str]:
    owner = job.model.owner.name
    plan = job.plan
    recipe = job.model.recipe
    for card in job.data:
        held_out = f", of which {card.held_out:,} are held out" if card.held_out else ""
        size = f"{card.examples:,} examples{held_out}"
        yield f"{card.owner.name} gives data set {card.digest()[:16]}, of {size}"
    yield f"an example is {', '.join(_describe_tensors(example_fields(job.model)).values())}"
    shares = f", in {plan.shares} shares of {job.batch}" if plan.share_count > 1 else ""
    batches = f"batches of {job.batch * plan.share_count}{shares}"
    yield f"{plan.epochs:,} epochs of {job.epoch_steps:,} steps, on {batches}"
    if job.more_devices:
        yield "any of the devices may compute any share, so each gets all the keys"
    if plan.share_count < len(job.devices):
        yield "a step has fewer shares than there are devices, so some only stand by"
    yield f"all the examples are shuffled together, by seed {plan.seed}"
    if recipe:
        settings = f"momentum {plan.momentum}, weight decay {plan.weight_decay}"
        if recipe.optimiser != "sgd":
            settings += f", beta2 {plan.beta2}, epsilon {plan.epsilon}"
        if plan.clip_norm:
            settings += f", and gradients clipped to a norm of {plan.clip_norm}"
        yield f"{recipe.loss} by {recipe.optimiser}, with {settings}"
    schedule = {
        "constant": "stays so",
        "cosine": "falls to 0 along a cosine",
        "step": f"drops to a tenth after epoch {', '.join(map(str, plan.drops))}",
    }[plan.schedule]
    warm_up = f" after a warm-up of {plan.warmup_steps:,} steps" if plan.warmup_steps else ""
    yield f"the learning rate is {plan.learning_rate}{warm_up}, and {schedule}"
    yield f"a checkpoint comes every {job.checkpoint_steps:,} steps; resuming takes every party's approval"
    yield f"the trained model and each epoch's loss go to {', '.join(job.receivers)}"
    if job.held_out:
        yield "so do the loss and accuracy on all the held-out examples, before training and after each epoch"
    if owner in job.receivers and any(card.owner.name != owner for card in job.data):
        yield "THE MODEL'S OWNER GETS THE TRAINED MODEL, which it could have made to hold the others' data"
    yield (
        "THE HOST SEES EACH STEP'S LOSS, which the model computes"
        if job.show_loss
        else "the host sees no loss"
    )


def _describe_tensors(
    tensors: Iterable[NamedTensor], ranges: Sequence[Range] | None = None
) -> dict[str, str]:
    """Maps each tensor's name to a phrase with that name, its type and its shape."""
    phrases = {}
    for tensor in tensors:
        name = _quote_if_unusual(tensor.name)
        dtype = _quote_if_unusual(tensor.dtype)
        phrases[tensor.name] = f"{name} ({dtype} {shape_text(value_info(tensor, ranges).shape or ())})"
    return phrases


def _quote_if_unusual(text: str) -> str:
    """Escapes an unusual name, which the model's owner could choose to read as the rest of a sentence."""
    return text if re.fullmatch(r"[\w./:-]+", text, re.ASCII) else ascii(text).replace(" ", r"\x20")
