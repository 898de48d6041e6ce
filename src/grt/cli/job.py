"""Implements the `grt job` commands that set up a sealed job and open its results.

In order of use they are `new`, `show`, `challenge`, `attest`, `approve` and `open`, and `end` stops a waiting
TEE. `job_run` has `run` and `resume`. Each public function is one command. Its docstring is the help text,
and begins with who runs it.
"""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from grt.cli import job_cluster, job_training, language_options, options
from grt.cli.options import ManifestFile, read_document
from grt.cli.output import check_output, emit
from grt.errors import InputError
from grt.files import reading, whole_file
from grt.home.folder import Home
from grt.recordings.recording import Recording
from grt.tee.platforms import DEFAULT_PLATFORM, require_process

if TYPE_CHECKING:
    from grt.tensors.arrays import Array

_Recording = Annotated[
    list[Path],
    Option(
        metavar="FILE",
        help="The host's recording of the sealed model. For several devices, repeat it, or name a folder.",
    ),
]
_Files = list[Path] | None
_ENDINGS = {  # what to print for each `finish_reason` of a language model
    "stop": "the answer is complete",
    "length": "THE ANSWER WAS CUT at its limit of new tokens; seal the prompt with a higher --max-new-tokens",
    "context": "THE ANSWER WAS CUT because the context is full; shorten the prompt, or have the model "
    "sealed with a larger --context",
}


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


def open_(
    manifest: ManifestFile,
    results: Annotated[Path, Argument(metavar="RESULTS", help="A file, or a pipe, from `grt job run`.")],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="An .npz by output name, the trained ONNX model, or an adapter's folder.",
        ),
    ] = None,
    stacked: Annotated[
        bool, Option("--stacked", help="Give each array a first axis of steps, even if one.")
    ] = False,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME", help="Print text, by this hub name, folder or .gguf file.")
    ] = None,
    number: Annotated[
        int | None, Option(metavar="N", help="Refuse the results of any other request.")
    ] = None,
) -> None:
    """A receiver: decrypt its results."""
    from grt.sealed.manifests import parse_manifest

    if not (output or tokenizer):
        raise InputError("name a file for the outputs with -o, or a --tokenizer for text")
    if output and not output.is_dir():  # A folder suits an adapter, and only the result says if it is one.
        check_output(output, manifest, results, language_options.local_path(tokenizer or ""))
    text = read_document(manifest, "manifest")
    if parse_manifest(text).model.recipe:
        job_training.refuse_options("a trained model", stacked=stacked, tokenizer=tokenizer, number=number)
        if output:
            job_training.open_model(text, results, output)
    else:
        if output:
            check_output(output)
        _open_results(text, results, output, stacked, tokenizer, number)


def _open_results(
    manifest: bytes,
    results: Path,
    output: Path | None,
    stacked: bool,
    tokenizer: str | None,
    number: int | None,
) -> None:
    """Decrypts the results of inference: prints their text with a tokeniser, and saves them to `output`."""
    from grt.sealed import Party
    from grt.tensors.npz import save_outputs

    steps: dict[str, list[Array]] = {}
    with reading(results, "results") as file:
        party = Party()
        tokeniser = language_options.tokeniser(tokenizer) if tokenizer else None
        records = party.open(manifest, file, number)

        def collect(record: "dict[str, Array]") -> None:
            for name, array in record.items():
                steps.setdefault(name, []).append(array)

        def tokens() -> Iterator[int]:
            for record in records:
                collect(record)
                if "token" not in record:
                    raise InputError("these results are not a language model's; use -o, and no --tokenizer")
                yield from record["token"].ravel().tolist()

        try:
            if tokeniser:
                for piece in tokeniser.decode(tokens()):
                    emit(_printable(piece), end="")
            else:
                for record in records:
                    collect(record)
        finally:
            if tokeniser and steps:  # so that whatever follows, even an error, starts on a line of its own
                emit("")
    if output:
        save_outputs(output, _arrays_to_save(manifest, steps, stacked))
    # The host could have handed over an earlier request's results, which open just as well.
    print(f"opened the results of request {records.number}", file=sys.stderr)
    reason = records.finish_reason
    if "token" in steps and reason in _ENDINGS:
        print(_ENDINGS[reason], file=sys.stderr)
    elif reason:
        print(f"the model's reason for ending was {reason!r}", file=sys.stderr)
    elif tokeniser:
        print("the model does not say whether its answer was cut; seal it again for that", file=sys.stderr)


def _arrays_to_save(manifest: bytes, steps: "dict[str, list[Array]]", stacked: bool) -> "dict[str, Array]":
    """Stacks each output's steps, if there are several. Where shapes can vary, it numbers them instead.

    The card decides that, and not the shapes at hand, so that a script always finds the same names.
    """
    import numpy as np

    from grt.sealed.manifests import parse_manifest

    if not stacked and all(len(arrays) == 1 for arrays in steps.values()):
        return {name: arrays[0] for name, arrays in steps.items()}
    outputs = parse_manifest(manifest).model.outputs
    if not stacked and any(tensor.capacity is not None for tensor in outputs if tensor.name in steps):
        return {f"{name}.{n}": array for name, arrays in steps.items() for n, array in enumerate(arrays)}
    for name, arrays in steps.items():
        if len({array.shape for array in arrays}) > 1:
            raise InputError(f"the records of output {name!r} differ in shape; leave out --stacked")
    return {
        name: np.stack(arrays) if stacked or len(arrays) > 1 else arrays[0] for name, arrays in steps.items()
    }


def _printable(text: str) -> str:
    """Replaces control characters, so that a model's text cannot send commands to a terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in text)
