"""Implements `grt job run` and `grt job resume`, by which the host runs a sealed job.

`grt job attest` has left a TEE waiting. These commands attach to it, give it the parties' approvals, and then
pass it encrypted requests or training data and store its encrypted results. A mistake in the files leaves the
TEE waiting where possible, since a new one would need every party's approval again.
"""

import contextlib
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO, NamedTuple

from typer import Option

from grt.cli import job_cluster, job_training, options
from grt.cli.options import ManifestFile, SealedModelFile, read_document
from grt.cli.output import ProgressDisplay, check_output, report
from grt.errors import Error, InputError, TeeDied, as_user_errors
from grt.files import Draft, draft_file, reading, reserve, trim, whole_file, writing
from grt.home.folder import Home

if TYPE_CHECKING:
    from grt.cluster import Cluster
    from grt.cluster.cluster_job import ClusterJob
    from grt.sealed import Job
    from grt.tee.keepalive import AttachedTee

_Targets = Annotated[
    list[str],
    Option("--output", "-o", metavar="[PARTY=]FILE", help="For each receiver; a pipe gets each step."),
]
_Approvals = Annotated[
    list[Path] | None, Option(metavar="FILE", help="One from each party, unless this TEE has it already.")
]


class _JobFiles(NamedTuple):
    """The files that `run` and `resume` take for any kind of sealed job."""

    manifest: Path
    text: bytes  # of the manifest
    model: Path
    outputs: Sequence[str]
    approvals: Sequence[Path]

    def targets(self, receivers: Collection[str], *sources: Path) -> dict[str, Path]:
        """Returns each receiver's output file, after checking that it can be written and is not an input."""
        targets = _files_by_party(self.outputs, receivers, "--output")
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
    cluster: options.Cluster = None,
) -> None:
    """The host: serve one request, or train, in the TEE that has attested, once every party has approved."""
    from grt.sealed.manifests import parse_manifest

    job_files = _JobFiles(manifest, read_document(manifest, "manifest"), model, output, approval or ())
    if not parse_manifest(job_files.text).model.recipe:
        job_training.refuse_options("inference", data=data, checkpoint=checkpoint, cluster=cluster)
        return _serve(job_files, request or (), keep, as_json)
    job_training.refuse_options("training", request=request, keep=keep)
    if not checkpoint:
        raise InputError("training needs a file for its checkpoints; name one with --checkpoint")
    return _train(job_files, data or (), checkpoint, resuming=False, as_json=as_json, cluster=cluster)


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
    cluster: options.Cluster = None,
) -> None:
    """The host: go on training, once every party has approved that very checkpoint."""
    job_files = _JobFiles(manifest, read_document(manifest, "manifest"), model, output, approval or ())
    _train(job_files, data or (), checkpoint, resuming=True, as_json=as_json, cluster=cluster)


def _serve(job_files: _JobFiles, request: Sequence[str], keep: bool, as_json: bool) -> None:
    """Serves one request of sealed inference."""
    from grt.sealed import RequestRefused, SealedModel
    from grt.sealed.disk_space import results_size
    from grt.sealed.manifests import parse_manifest, require_inference

    manifest = require_inference(parse_manifest(job_files.text))
    sealed = SealedModel(job_files.model)
    sources = _files_by_party(request, set(manifest.owners.values()), "--request")
    targets = job_files.targets(manifest.all_receivers(), *sources.values())
    _check_requests(sources.values())
    streaming = any(path.is_fifo() for path in targets.values())
    with contextlib.ExitStack() as stack:
        requests = {party: stack.enter_context(reading(path, "request")) for party, path in sources.items()}
        drafts = {party: stack.enter_context(draft_file(path)) for party, path in targets.items()}
        sizes = {party: path.stat().st_size for party, path in sources.items() if path.is_file()}
        for party, draft in drafts.items():
            reserve(draft.file, results_size(manifest, party, sizes))
        progress = stack.enter_context(ProgressDisplay())
        with _attach_to_tee(job_files, manifest.digest(), stack) as (job, tee):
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
    """A receiver's file could not be written, but the TEE has finished the request and can serve another."""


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
    def catching_failure(party: str) -> Iterator[BinaryIO]:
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
            with catching_failure(party) as file:
                file.write(results[party])
                file.flush()
    for party in drafts.keys() - failures.keys():
        with catching_failure(party) as file:
            trim(file)
            drafts[party].publish()
    if failures:
        raise _Undelivered(f"{failures[min(failures)]}, and have the request sealed again")
    return count


def _train(
    job_files: _JobFiles,
    data: Sequence[Path],
    checkpoint: Path,
    resuming: bool,
    as_json: bool,
    cluster: str | None,
) -> None:
    """Runs joint training to its end, from the start or from the checkpoint."""
    from grt.sealed import SealedData, SealedModel
    from grt.sealed.manifests import parse_manifest, require_training

    manifest = require_training(parse_manifest(job_files.text))
    sealed = SealedModel(job_files.model)
    data_sets = [SealedData(path) for path in data]
    targets = job_files.targets(manifest.receivers, *data)
    if checkpoint.resolve() in {target.resolve() for target in targets.values()}:
        raise InputError("the checkpoint and a result cannot share a file; name another")
    check_output(checkpoint, job_files.manifest, job_files.model, *job_files.approvals, *data)
    with contextlib.ExitStack() as after_cleanup, contextlib.ExitStack() as stack:
        files = {party: stack.enter_context(whole_file(path)) for party, path in targets.items()}
        progress = stack.enter_context(ProgressDisplay())
        devices = None if cluster is None else stack.enter_context(job_cluster.joined(cluster, progress.say))
        with _attach_to_tee(job_files, manifest.digest(), stack, devices) as (job, _):
            steps = job.train(sealed, data_sets, files, checkpoint, resuming, warn=progress.say)
        progress.stage("loading the model")
        # On the outer stack, the advice is printed once the progress display has closed.
        after_cleanup.enter_context(_advise_resuming(checkpoint))
        facts = job_training.show_progress(steps, manifest.epoch_steps, progress)
    report(
        as_json, facts, f"trained for {manifest.steps:,} steps, and sealed the model for {', '.join(targets)}"
    )


@contextlib.contextmanager
def _advise_resuming(checkpoint: Path) -> Iterator[None]:
    """Prints how to resume from the checkpoint, if the block fails or is interrupted."""
    try:
        yield
    except (Error, KeyboardInterrupt) as error:
        checkpoint_at_fault = str(error).startswith("the checkpoint")
        if checkpoint.is_file() and not checkpoint_at_fault:
            print(
                f"to go on from {checkpoint}, attest with --checkpoint, and then `grt job resume`",
                file=sys.stderr,
            )
        raise


@contextlib.contextmanager
def _attach_to_tee(
    job_files: _JobFiles, name: str, stack: contextlib.ExitStack, cluster: "Cluster | None" = None
) -> "Iterator[tuple[Job, AttachedTee | ClusterJob]]":
    """Attaches to the waiting TEE until `stack` closes, and gives it the approvals.

    If this block fails with a user's error, the TEE goes on waiting, so that the right files can follow.
    """
    from grt.sealed import Job
    from grt.tee.keepalive import AttachedTee

    tee = cluster.attach(job_files.text) if cluster else AttachedTee(Home.locate(), name)
    job = stack.enter_context(tee if isinstance(tee, Job) else Job(job_files.text, tee))
    try:
        for file in job_files.approvals:
            job.add(read_document(file, "approval"))
        yield job, tee
    except TeeDied:
        raise
    except Error:
        tee.give_back()
        raise


def _check_requests(paths: Iterable[Path]) -> None:
    """Checks that the files are requests with the same number, and names any that is at fault.

    The TEE would end the job on a file that is not a request at all.
    """
    from grt_trust.jobs.sealed_streams import claimed_number

    numbers = {}
    for path in filter(os.path.isfile, paths):  # a pipe can be read only once
        with reading(path, "request") as file, as_user_errors():
            numbers[path] = claimed_number(file.read1(), str(path))
    if len(set(numbers.values())) > 1:
        found = ", ".join(f"{path} is request {number}" for path, number in numbers.items())
        raise InputError(f"{found}; give files with one number, which `grt seal inputs --number` can set")


def _files_by_party(texts: Sequence[str], parties: Collection[str], option: str) -> dict[str, Path]:
    """Parses an option's PARTY=FILE values, one for each party. A sole party's name may be left out."""
    files = {}
    for text in texts:
        party, separator, path = text.partition("=")
        if not (separator and party in parties):
            party = next(iter(parties)) if len(parties) == 1 else ""
            path = text
        files[party] = Path(path)
    if set(files) != set(parties) or len({path.resolve() for path in files.values()}) != len(texts):
        raise InputError(
            f"give {option} PARTY=FILE once, with a file of its own, for each of {', '.join(sorted(parties))}"
        )
    return files
