"""Implements the `grt job` commands that set up a sealed job.

In order of use they are `new`, `show`, `challenge`, `attest` and `approve`, and `end` stops a waiting TEE.
`job_run` has `run` and `resume`, and `job_results` the rest. Each public function is one command. Its
docstring is the help text, and begins with who runs it.
"""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from grt.cli import job_cluster, job_training, options
from grt.cli.options import ManifestFile, read_document
from grt.cli.output import check_output, emit
from grt.errors import InputError
from grt.files import whole_file
from grt.home.folder import Home
from grt.recordings.recording import Recording
from grt.tee.platforms import DEFAULT_PLATFORM, require_process

_Recording = Annotated[
    list[Path],
    Option(
        metavar="FILE",
        help="The host's recording of the sealed model. For several devices, repeat it, or name a folder.",
    ),
]
_Files = list[Path] | None


def _write(output: Path, data: bytes) -> None:
    with whole_file(output) as file:
        file.write(data)


def new(
    model: options.SealedModelFile,
    recording: _Recording,
    output: options.Output,
    party: Annotated[_Files, Option(metavar="FILE", help="A party's public file; may be repeated.")] = None,
    owner: Annotated[list[str] | None, Option(metavar="INPUT=PARTY", help="Who gives an input.")] = None,
    receiver: Annotated[
        list[str] | None,
        Option(metavar="[OUTPUT=]PARTY", help="Who gets an output, or the trained model; may be repeated."),
    ] = None,
    max_requests: Annotated[
        int | None, Option(min=1, max=10**9, metavar="N", help="For one approval. [default: 100]")
    ] = None,
    max_steps: Annotated[
        int | None, Option(min=1, max=10**9, metavar="N", help="In one request. [default: 100000]")
    ] = None,
    allow_unconfined: Annotated[bool, Option("--allow-unconfined", help="As the cuda engine needs.")] = False,
    pad: Annotated[
        bool, Option("--pad", help="Pad records to their largest size. Timing still tells their sizes.")
    ] = False,
    data: job_training.Data = None,
    epochs: job_training.Epochs = None,
    learning_rate: job_training.Rate = None,
    schedule: job_training.Schedule = None,
    warmup_steps: job_training.Warmup = None,
    momentum: job_training.Momentum = None,
    weight_decay: job_training.Decay = None,
    beta2: job_training.Beta2 = None,
    epsilon: job_training.Epsilon = None,
    seed: job_training.Seed = None,
    shares: job_training.Shares = None,
    clip_norm: job_training.ClipNorm = None,
    checkpoint_steps: job_training.CheckpointSteps = None,
    show_loss: job_training.ShowLoss = False,
) -> None:
    """Anyone: draft a manifest. For inference, one party beside the model's owner gives and gets all."""
    from grt.sealed import SealedData, SealedModel, describe, manifests

    recording = job_cluster.recording_files(recording)
    check_output(output, model, *recording, *(party or ()), *(data or ()))
    sealed = SealedModel(model)
    parties = [read_document(file, "party file") for file in party or ()]
    plan = {
        "epochs": epochs,
        "learning_rate": learning_rate,
        "schedule": schedule,
        "warmup_steps": warmup_steps,
        "momentum": momentum,
        "weight_decay": weight_decay,
        "beta2": beta2,
        "epsilon": epsilon,
        "seed": seed,
        "shares": shares,
        "clip_norm": clip_norm,
    }
    if recipe := sealed.card.recipe:
        job_training.refuse_options(
            "training", owner=owner, max_requests=max_requests, max_steps=max_steps, pad=pad
        )
        if recipe.optimiser == "sgd":
            job_training.refuse_options("a model that is sealed for sgd", beta2=beta2, epsilon=epsilon)
        manifest = manifests.new_training_manifest(
            sealed,
            list(map(Recording.load, recording)),
            list(map(SealedData, data or ())),
            job_training.parse_plan(plan),
            receiver or (),
            parties=parties,
            checkpoint_steps=checkpoint_steps,
            show_loss=show_loss,
            allow_unconfined=allow_unconfined,
        )
    else:
        kind = "a model that is sealed without --train"
        job_training.refuse_options(
            kind, data=data, checkpoint_steps=checkpoint_steps, show_loss=show_loss, **plan
        )
        if len(recording) > 1:
            raise InputError("inference runs on one device; give one --recording")
        receivers: dict[str, list[str]] = {}
        for name, party_name in options.parse_pairs(receiver, "--receiver OUTPUT=PARTY", unique=False):
            receivers.setdefault(name, []).append(party_name)
        manifest = manifests.new_manifest(
            sealed,
            Recording.load(recording[0]),
            parties,
            owners=dict(options.parse_pairs(owner, "--owner INPUT=PARTY")),
            receivers=receivers,
            max_requests=max_requests or manifests.DEFAULT_REQUESTS,
            max_steps=max_steps or manifests.DEFAULT_STEPS,
            pad=pad,
            allow_unconfined=allow_unconfined,
        )
    _write(output, manifest)
    emit(describe(manifest))


def show(manifest: ManifestFile, architecture: job_training.Architecture = None) -> None:
    """Anyone: say what a manifest would allow."""
    from grt.sealed import describe

    text = read_document(manifest, "manifest")
    checked = [job_training.check_step(text, architecture)] if architecture else []
    emit("\n".join([describe(text), *checked]))


def challenge(manifest: ManifestFile, output: options.Output) -> None:
    """Each party: choose a nonce, by which it will know that the attestation is fresh. It lasts an hour."""
    from grt.sealed import Party

    check_output(output, manifest)
    _write(output, Party().challenge(read_document(manifest, "manifest")))


def attest(
    manifest: ManifestFile,
    recording: _Recording,
    output: options.Output,
    challenge: Annotated[_Files, Option(metavar="FILE", help="One from each party.")] = None,
    checkpoint: Annotated[Path | None, Option(metavar="FILE", help="Training will resume from this.")] = None,
    engine: options.Engine = None,
    platform: options.Platform = DEFAULT_PLATFORM,
    cluster: options.Cluster = None,
) -> None:
    """The host: start a TEE for the job, and have it attest. It waits for `grt job run`, for an hour."""
    from grt.sealed import Job
    from grt.sealed.manifest_summary import build_change
    from grt.sealed.manifests import parse_manifest, recordings_of
    from grt.sealed.training_host import resumption
    from grt.tee import keepalive
    from grt.tee.client import Tee
    from grt_trust.jobs.approval import claimed_build, reports_in

    require_process(platform, "run sealed jobs")
    recording = job_cluster.recording_files(recording)
    sources = [manifest, *recording, *(challenge or ())]
    if checkpoint:
        sources.append(checkpoint)
    check_output(output, *sources)
    text = read_document(manifest, "manifest")
    challenges = [read_document(file, "challenge") for file in challenge or ()]
    recordings, home = list(map(Recording.load, recording)), Home.locate()
    if cluster is not None:
        with (
            job_cluster.joined(cluster) as devices,
            devices.attest(text, recordings, challenges, engine=engine, checkpoint=checkpoint) as waiting,
        ):
            _write(output, attestation := waiting.attestation)
            waiting.give_back()
    else:
        if len(recordings) > 1:
            recordings = recordings_of(parse_manifest(text), [home.device], recordings)
        with Job.attest(
            text, recordings[0], challenges, engine=engine, detached=True, checkpoint=checkpoint
        ) as job:
            _write(output, attestation := job.attestation)
            if isinstance(job.tee, Tee):
                keepalive.keep(home, parse_manifest(text).digest(), job.tee)
    first, *others = reports_in(attestation) or (attestation,)
    if checkpoint:
        resumes = resumption(parse_manifest(text), checkpoint)
        emit(f"checkpoint {resumes.checkpoint} is of step {resumes.step:,}; each party must name it")
        if change := build_change(resumes, claimed_build(first)):
            emit(change)
    if cluster is None and len(parse_manifest(text).devices) > 1:
        emit("without --cluster, this device alone will compute every share")
    emit(f"{f'{len(others) + 1} TEEs are' if others else 'a TEE is'} waiting; give {output} to each party")


def approve(
    manifest: ManifestFile,
    attestation: Annotated[Path, Option(metavar="FILE", help="From `grt job attest`.")],
    recording: _Recording,
    output: options.Output,
    checkpoint: Annotated[
        str | None,
        Option(metavar="HASH", help="The SHA-256 of the checkpoint from which training may resume."),
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask.")] = False,
    architecture: job_training.Architecture = None,
) -> None:
    """Each party: check the TEE and the recording by its own policy, and release its keys to that TEE."""
    from grt.sealed import BuildChanged, Party, describe, describe_tees
    from grt.sealed.manifests import parse_manifest

    recording = job_cluster.recording_files(recording)
    check_output(output, manifest, attestation, *recording, architecture or manifest)
    party = Party()
    text = read_document(manifest, "manifest")
    recordings = list(map(Recording.load, recording))
    evidence = (text, read_document(attestation, "attestation"), recordings, checkpoint)
    tees = party.examine_all(*evidence)
    is_training = parse_manifest(text).model.recipe
    checked = [job_training.check_step(text, architecture)] if architecture or is_training else []
    emit("\n".join([describe(text), *checked, describe_tees(text, tees)]))
    if not (yes or (sys.stdin.isatty() and typer.confirm(f"Approve this as {party.name}?", err=True))):
        raise InputError("nothing was approved; if you agree to all the above, confirm it, or give --yes")
    with warnings.catch_warnings(action="ignore", category=BuildChanged):  # It is printed above.
        _write(output, party.approve(*evidence))


def end(manifest: ManifestFile, cluster: options.Cluster = None) -> None:
    """The host: end the TEE that is waiting for this job, and with it the keys."""
    from grt.sealed.manifests import parse_manifest
    from grt.tee.keepalive import AttachedTee

    text, where = read_document(manifest, "manifest"), ""
    if cluster is None:
        AttachedTee(Home.locate(), parse_manifest(text).digest()).close()
    else:
        with job_cluster.joined(cluster, warn=lambda _: None) as devices, devices.attach(text) as job:
            where = f" on {len(job.devices)} of its {len(parse_manifest(text).devices)} devices"
    emit(f"the job is over{where}")
