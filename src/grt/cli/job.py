"""`grt job`: a sealed job, from its manifest to its results."""

import contextlib
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from grt.cli import options
from grt.cli.options import ManifestFile, read_document
from grt.cli.output import Progress, check_output, emit, report
from grt.errors import Error, InputError, TeeDied, as_user_errors
from grt.files import reading, whole_file
from grt.home import Home
from grt.recording import Recording

if TYPE_CHECKING:
    from grt.tensors import Array

_SealedModel = Annotated[Path, Option("--model", metavar="FILE", help="The sealed model.")]
_Recording = Annotated[Path, Option(metavar="FILE", help="The host's recording of the sealed model.")]
_Files = list[Path] | None


def _write(output: Path, data: bytes) -> None:
    with whole_file(output) as file:
        file.write(data)


def new(
    model: _SealedModel,
    recording: _Recording,
    output: options.Output,
    party: Annotated[_Files, Option(metavar="FILE", help="A party's public file; may be repeated.")] = None,
    owner: Annotated[list[str] | None, Option(metavar="INPUT=PARTY", help="Who gives an input.")] = None,
    receiver: Annotated[
        list[str] | None, Option(metavar="OUTPUT=PARTY", help="Who gets an output; may be repeated.")
    ] = None,
    max_requests: Annotated[int, Option(min=1, max=10**9, metavar="N", help="For one approval.")] = 100,
    max_steps: Annotated[int, Option(min=1, max=10**9, metavar="N", help="In one request.")] = 100_000,
    allow_unconfined: Annotated[bool, Option("--allow-unconfined", help="As the cuda engine needs.")] = False,
) -> None:
    """Anyone: draft a manifest. If one party stands beside the model's owner, it gives and gets all."""
    from grt.sealed import SealedModel, describe, new_manifest

    check_output(output, model, recording, *party or ())
    receivers: dict[str, list[str]] = {}
    for name, whom in options.parse_pairs(receiver, "--receiver OUTPUT=PARTY", unique=False):
        receivers.setdefault(name, []).append(whom)
    manifest = new_manifest(
        SealedModel(model),
        Recording.load(recording),
        [read_document(file, "party file") for file in party or ()],
        owners=dict(options.parse_pairs(owner, "--owner INPUT=PARTY")),
        receivers=receivers,
        max_requests=max_requests,
        max_steps=max_steps,
        allow_unconfined=allow_unconfined,
    )
    _write(output, manifest)
    emit(describe(manifest))


def show(manifest: ManifestFile) -> None:
    """Anyone: say what a manifest would allow."""
    from grt.sealed import describe

    emit(describe(read_document(manifest, "manifest")))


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
    engine: options.Engine = None,
) -> None:
    """The host: start a TEE for the job, and have it attest. It waits for `grt job run`, for an hour."""
    from grt import keeper
    from grt.sealed import Job
    from grt.sealed.manifests import parsed
    from grt.tee import Tee

    check_output(output, manifest, recording, *challenge or ())
    text, challenges = (
        read_document(manifest, "manifest"),
        [read_document(f, "challenge") for f in challenge or ()],
    )
    with Job.attest(text, Recording.load(recording), challenges, engine=engine, detached=True) as job:
        _write(output, job.attestation)
        if isinstance(job.tee, Tee):
            keeper.keep(Home.locate(), parsed(text).digest(), job.tee)
    emit(f"a TEE is waiting; give {output} to each party")


def approve(
    manifest: ManifestFile,
    attestation: Annotated[Path, Option(metavar="FILE", help="From `grt job attest`.")],
    recording: _Recording,
    output: options.Output,
    yes: Annotated[bool, Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Each party: check the TEE and the recording by its own policy, and release its keys to that TEE."""
    from grt.sealed import Party, describe

    check_output(output, manifest, attestation, recording)
    party, text = Party(), read_document(manifest, "manifest")
    evidence = (text, read_document(attestation, "attestation"), Recording.load(recording))
    tee, _ = party.examine(*evidence)
    emit(describe(text))
    emit(f"the TEE runs {tee.measurement} with the {tee.configuration.engine} engine")
    emit(f"its policy is {tee.configuration.policy}, and its authority {tee.authority}")
    if tee.development:
        emit("THAT IS A DEVELOPMENT AUTHORITY, which endorses any code")
    if not (yes or (sys.stdin.isatty() and typer.confirm(f"Approve this as {party.name}?", err=True))):
        raise InputError("nothing was approved; if you agree to all the above, confirm it, or give --yes")
    _write(output, party.approve(*evidence))


def run(
    manifest: ManifestFile,
    model: _SealedModel,
    request: Annotated[list[str], Option(metavar="[PARTY=]FILE", help="Each input owner's sealed request.")],
    output: Annotated[
        list[str],
        Option("--output", "-o", metavar="[PARTY=]FILE", help="For each receiver; a pipe gets each step."),
    ],
    approval: Annotated[
        _Files, Option(metavar="FILE", help="One from each party, for the first request.")
    ] = None,
    keep: Annotated[bool, Option("--keep", help="Leave the TEE waiting for another request.")] = False,
    as_json: options.Json = False,
) -> None:
    """The host: serve one request in the TEE that has attested, once every party has approved."""
    from grt.keeper import Borrowed
    from grt.sealed import Job, SealedModel
    from grt.sealed.manifests import parsed

    text, sealed = read_document(manifest, "manifest"), SealedModel(model)
    plan, approvals = parsed(text), [read_document(file, "approval") for file in approval or ()]
    sources = _by_party(request, set(plan.owners.values()), "--request")
    targets = _by_party(output, plan.all_receivers(), "--output")
    for target in targets.values():
        check_output(target, manifest, model, *sources.values(), *approval or ())
    _check_requests(sources.values())
    with contextlib.ExitStack() as stack:
        requests = {party: stack.enter_context(reading(path, "request")) for party, path in sources.items()}
        files = {party: stack.enter_context(whole_file(path)) for party, path in targets.items()}
        progress, tee = stack.enter_context(Progress()), Borrowed(Home.locate(), plan.digest())
        job = stack.enter_context(Job(text, tee))
        try:
            for each in approvals:
                job.add(each)
            steps = job.run(sealed, requests)
        except TeeDied:
            raise
        except Error:
            tee.give_back()  # nothing has run, so the right files can follow
            raise
        progress.stage("loading the weights")
        for count, results in enumerate(steps):
            progress.stage(f"step {count + 1}")
            for party, data in results.items():
                files[party].write(data)
                files[party].flush()
        if keep:
            tee.give_back()
    report(as_json, {"steps": count}, f"ran {count} steps for {', '.join(targets) or 'nobody'}")


def end(manifest: ManifestFile) -> None:
    """The host: end the TEE that is waiting for this job, and with it the keys."""
    from grt.keeper import Borrowed
    from grt.sealed.manifests import parsed

    Borrowed(Home.locate(), parsed(read_document(manifest, "manifest")).digest()).close()
    emit("the job is over")


def open_(
    manifest: ManifestFile,
    results: Annotated[Path, Argument(metavar="RESULTS", help="A file, or a pipe, from `grt job run`.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="An .npz by output name.")
    ] = None,
    stacked: Annotated[
        bool, Option("--stacked", help="Give each array a first axis of steps, even if one.")
    ] = False,
    tokenizer: Annotated[str | None, Option(metavar="NAME", help="Print a language model's text.")] = None,
    number: Annotated[
        int | None, Option(metavar="N", help="Refuse the results of any other request.")
    ] = None,
) -> None:
    """A receiver: decrypt its results."""
    import numpy as np

    from grt.sealed import Party
    from grt.sealed.language import Tokeniser
    from grt.tensors import write_npz

    if not (output or tokenizer):
        raise InputError("name a file for the outputs with -o, or a --tokenizer for text")
    if output:
        check_output(output, manifest, results)
    steps: dict[str, list[Array]] = {}
    with reading(results, "results") as file:
        party, text = Party(), read_document(manifest, "manifest")
        words = Tokeniser(tokenizer.removeprefix("hf:")) if tokenizer else None
        records = party.open(text, file, number)

        def tokens() -> Iterator[int]:
            for record in records:
                for name, array in record.items():
                    steps.setdefault(name, []).append(array)
                if words:
                    if "token" not in record:
                        raise InputError(
                            "these results are not a language model's; use -o, and no --tokenizer"
                        )
                    yield from record["token"].ravel().tolist()

        for piece in words.decode(tokens()) if words else map(str, tokens()):
            # The text is the model's, and must not be able to command a terminal.
            emit(
                "".join(each if each.isprintable() or each in "\n\t" else "\ufffd" for each in piece), end=""
            )
    if words:
        emit("")
    if output:
        with whole_file(output) as target:
            write_npz(target, {k: np.stack(v) if stacked or len(v) > 1 else v[0] for k, v in steps.items()})
    # The host could have handed over an earlier request's, which opens just as well.
    print(f"opened the results of request {records.number}", file=sys.stderr)


def _check_requests(paths: Iterable[Path]) -> None:
    """The TEE would end the job for these slips, and every party would have to approve again."""
    from trust.streams import claimed_number

    numbers = {}
    for path in filter(os.path.isfile, paths):  # a pipe can be read only once
        with reading(path, "request") as file, as_user_errors():
            numbers[path] = claimed_number(file.read1(), str(path))
    if len(set(numbers.values())) > 1:
        found = ", ".join(f"{path} is request {number}" for path, number in numbers.items())
        raise InputError(f"{found}; give files with one number, which `grt seal inputs --number` can set")


def _by_party(texts: Sequence[str], parties: Collection[str], option: str) -> dict[str, Path]:
    files = {}
    for text in texts:
        party, named, path = text.partition("=")
        if not (named and party in parties):
            party, path = (next(iter(parties)) if len(parties) == 1 else ""), text
        files[party] = Path(path)
    if set(files) != set(parties) or len({path.resolve() for path in files.values()}) != len(texts):
        raise InputError(
            f"give {option} PARTY=FILE once, with a file of its own, for each of {', '.join(sorted(parties))}"
        )
    return files
