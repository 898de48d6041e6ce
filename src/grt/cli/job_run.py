"""`grt job run` and `grt job resume`: the host drives the TEE that has attested."""

import contextlib
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO, NamedTuple

from typer import Option

from grt.cli import job_training, options
from grt.cli.options import ManifestFile, SealedModelFile, read_document
from grt.cli.output import ProgressDisplay, check_output, report
from grt.errors import Error, InputError, TeeDied, as_user_errors
from grt.files import Draft, draft_file, reading, reserve, trim, whole_file, writing
from grt.home.folder import Home

if TYPE_CHECKING:
    from grt.sealed import Job
    from grt.tee.keepalive import AttachedTee

_Targets = Annotated[
    list[str],
    Option("--output", "-o", metavar="[PARTY=]FILE", help="For each receiver; a pipe gets each step."),
]
_Approvals = Annotated[
    list[Path] | None, Option(metavar="FILE", help="One from each party, unless this TEE has it already.")
]


class _Given(NamedTuple):
    manifest: Path
    text: bytes
    model: Path
    outputs: Sequence[str]
    approvals: Sequence[Path]

    def targets(self, receivers: Collection[str], *sources: Path) -> dict[str, Path]:
        targets = _by_party(self.outputs, receivers, "--output")
        for target in targets.values():
            check_output(target, self.manifest, self.model, *self.approvals, *sources)
        return targets


def run(
    manifest: ManifestFile,
    model: SealedModelFile,
    output: _Targets,
    request: Annotated[
        list[str] | None, Option(metavar="[PARTY=]FILE", help="Each input owner's sealed request.")
    ] = None,
    approval: _Approvals = None,
    keep: Annotated[bool, Option("--keep", help="Leave the TEE waiting for another request.")] = False,
    data: job_training.Data = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Training: where to keep the latest.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """The host: serve one request, or train, in the TEE that has attested, once every party has approved."""
    from grt.sealed.manifests import parse_manifest

    given = _Given(manifest, read_document(manifest, "manifest"), model, output, approval or ())
    if not parse_manifest(given.text).model.recipe:
        job_training.refuse_options("inference", data=data, checkpoint=checkpoint)
        return _serve(given, request or (), keep, as_json)
    job_training.refuse_options("training", request=request, keep=keep)
    if not checkpoint:
        raise InputError("training needs a file for its checkpoints; name one with --checkpoint")
    return _train(given, data or (), checkpoint, False, as_json)


def resume(
    manifest: ManifestFile,
    model: SealedModelFile,
    output: _Targets,
    checkpoint: Annotated[
        Path, Option(metavar="FILE", help="The one that was attested. Later ones replace it.")
    ],
    data: job_training.Data = None,
    approval: _Approvals = None,
    as_json: options.Json = False,
) -> None:
    """The host: go on training, once every party has approved that very checkpoint."""
    given = _Given(manifest, read_document(manifest, "manifest"), model, output, approval or ())
    _train(given, data or (), checkpoint, True, as_json)


def _serve(given: _Given, request: Sequence[str], keep: bool, as_json: bool) -> None:
    from grt.sealed import RequestRefused, SealedModel
    from grt.sealed.disk_space import results_size
    from grt.sealed.manifests import of_inference, parse_manifest

    plan, sealed = of_inference(parse_manifest(given.text)), SealedModel(given.model)
    sources = _by_party(request, set(plan.owners.values()), "--request")
    targets = given.targets(plan.all_receivers(), *sources.values())
    _check_requests(sources.values())
    streaming = any(path.is_fifo() for path in targets.values())
    with contextlib.ExitStack() as stack:
        requests = {party: stack.enter_context(reading(path, "request")) for party, path in sources.items()}
        drafts = {party: stack.enter_context(draft_file(path)) for party, path in targets.items()}
        sizes = {party: path.stat().st_size for party, path in sources.items() if path.is_file()}
        for party, draft in drafts.items():
            reserve(draft.file, results_size(plan, party, sizes))
        progress = stack.enter_context(ProgressDisplay())
        with _starting(given, plan.digest(), stack) as (job, tee):
            steps = job.run(sealed, requests)
        progress.stage("loading the weights")
        try:
            count = _deliver(steps, drafts, progress, streaming)
        except (RequestRefused, _Undelivered) as error:
            tee.give_back()
            raise type(error)(f"{error}; the TEE is still waiting, with its approvals") from None
        if keep:
            tee.give_back()
    # The reader of a pipe may still be printing its answer, on this very terminal.
    if as_json or not (streaming and sys.stdout.isatty()):
        report(as_json, {"steps": count}, f"ran {count} steps for {', '.join(targets) or 'nobody'}")


class _Undelivered(InputError):
    """A receiver's file failed, and the TEE has finished the request all the same."""


def _deliver(
    steps: Iterable[Mapping[str, bytes]],
    drafts: Mapping[str, Draft],
    progress: ProgressDisplay,
    streaming: bool,
) -> int:
    """Writes each receiver's results, and returns the number of steps.

    A file that fails stops neither the other receivers' files nor the request, since a TEE that is left
    half way through a request can serve no other.
    """
    failures: dict[str, InputError] = {}

    @contextlib.contextmanager
    def noting_failure(party: str) -> Iterator[BinaryIO]:
        try:
            with writing(drafts[party].file):
                yield drafts[party].file
        except InputError as error:
            failures[party] = error

    for count, results in enumerate(steps):
        progress.stage(f"step {count + 1}")
        if streaming and results:  # from here on, progress would land inside the reader's answer
            progress.stop()
        for party in results.keys() - failures.keys():
            with noting_failure(party) as file:
                file.write(results[party])
                file.flush()
    for party in drafts.keys() - failures.keys():
        with noting_failure(party) as file:
            trim(file)
            drafts[party].publish()
    if failures:
        raise _Undelivered(f"{failures[min(failures)]}, and have the request sealed again")
    return count


def _train(given: _Given, data: Sequence[Path], checkpoint: Path, resuming: bool, as_json: bool) -> None:
    from grt.sealed import SealedData, SealedModel
    from grt.sealed.manifests import of_training, parse_manifest

    plan, sealed = of_training(parse_manifest(given.text)), SealedModel(given.model)
    sets, targets = list(map(SealedData, data)), given.targets(plan.receivers, *data)
    if checkpoint.resolve() in {target.resolve() for target in targets.values()}:
        raise InputError("the checkpoint and a result cannot share a file; name another")
    check_output(checkpoint, given.manifest, given.model, *given.approvals, *data)
    with contextlib.ExitStack() as begun, contextlib.ExitStack() as stack:
        files = {party: stack.enter_context(whole_file(path)) for party, path in targets.items()}
        progress = stack.enter_context(ProgressDisplay())
        with _starting(given, plan.digest(), stack) as (job, _):
            steps = job.train(sealed, sets, files, checkpoint, resuming, warn=progress.say)
        progress.stage("loading the model")
        begun.enter_context(_advising(checkpoint))
        facts = job_training.follow(steps, plan.epoch_steps, progress)
    report(as_json, facts, f"trained for {plan.steps:,} steps, and sealed the model for {', '.join(targets)}")


@contextlib.contextmanager
def _advising(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except (Error, KeyboardInterrupt) as error:
        if checkpoint.is_file() and not str(error).startswith("the checkpoint"):  # unless that is at fault
            print(
                f"to go on from {checkpoint}, attest with --checkpoint, and then `grt job resume`",
                file=sys.stderr,
            )
        raise


@contextlib.contextmanager
def _starting(given: _Given, name: str, stack: contextlib.ExitStack) -> "Iterator[tuple[Job, AttachedTee]]":
    """The waiting TEE, with the approvals, until `stack` closes.

    After a slip in this block it goes on waiting, so that the right files can follow.
    """
    from grt.sealed import Job
    from grt.tee.keepalive import AttachedTee

    tee = AttachedTee(Home.locate(), name)
    job = stack.enter_context(Job(given.text, tee))
    try:
        for file in given.approvals:
            job.add(read_document(file, "approval"))
        yield job, tee
    except TeeDied:
        raise
    except Error:
        tee.give_back()
        raise


def _check_requests(paths: Iterable[Path]) -> None:
    """Names the file at fault. For one that is no request at all, the TEE would end the job."""
    from grt_trust.jobs.sealed_streams import claimed_number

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
