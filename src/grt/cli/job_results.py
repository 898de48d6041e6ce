"""Implements the `grt job` commands that follow a sealed job: `open`, `verify` and `disclose`.

Each public function is one command. Its docstring is the help text, and begins with who runs it.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from grt.cli import job_training, language_options, options
from grt.cli.options import ManifestFile, read_document
from grt.cli.output import check_output, emit, report
from grt.errors import InputError
from grt.files import reading, whole_file

if TYPE_CHECKING:
    from grt.sealed.receipts import VerifiedReceipt
    from grt.tensors.arrays import Array

_ENDINGS = {  # what to print for each `finish_reason` of a language model
    "stop": "the answer is complete",
    "length": "THE ANSWER WAS CUT at its limit of new tokens; seal the prompt with a higher --max-new-tokens",
    "context": "THE ANSWER WAS CUT because the context is full; shorten the prompt, or have the model "
    "sealed with a larger --context",
}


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
    receipt: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the TEE's receipt, for `grt job verify`.")
    ] = None,
) -> None:
    """A receiver: decrypt its results."""
    from grt.sealed.manifests import parse_manifest

    if not (output or tokenizer):
        raise InputError("name a file for the outputs with -o, or a --tokenizer for text")
    sources = manifest, results, language_options.local_path(tokenizer or "")
    if output and not output.is_dir():  # A folder suits an adapter, and only the result says if it is one.
        check_output(output, *sources)
    if receipt:
        check_output(receipt, *sources)
        if output and receipt.resolve() == output.resolve():
            raise InputError("the result and its receipt cannot share a file; name another")
    text = read_document(manifest, "manifest")
    if parse_manifest(text).model.recipe:
        job_training.refuse_options("a trained model", stacked=stacked, tokenizer=tokenizer, number=number)
        if output:
            _open_model(text, results, output, receipt)
    else:
        if output:
            check_output(output)
        _open_results(text, results, output, stacked, tokenizer, number, receipt)


def verify(
    manifest: ManifestFile,
    receipt: Annotated[Path, Argument(metavar="RECEIPT", help="From `grt job open --receipt`.")],
    result: Annotated[
        Path, Argument(metavar="RESULT", help="The .npz, text, ONNX model or adapter's folder, as opened.")
    ],
    tokenizer: Annotated[
        str | None, Option(metavar="NAME", help="The result is text, by this hub name, folder or .gguf file.")
    ] = None,
    inputs: Annotated[
        list[Path] | None, Option(metavar="FILE", help="From `grt job disclose`; may be repeated.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Anyone: check that a TEE which this home trusts gave this very result under the manifest."""
    from grt.sealed import verify_receipt

    verified = verify_receipt(
        read_document(manifest, "manifest"),
        read_document(receipt, "receipt"),
        result,
        inputs=inputs or (),
        tokeniser=language_options.tokeniser(tokenizer) if tokenizer else None,
    )
    report(as_json, _facts(verified), "\n".join(_sentences(verified)))


def disclose(
    manifest: ManifestFile,
    request: Annotated[Path, Argument(metavar="REQUEST", help="This party's own sealed request.")],
    output: options.Output,
) -> None:
    """An owner of inputs: write them as an .npz that `grt job verify --inputs` can hold to a receipt."""
    from grt.sealed import Party

    check_output(output, manifest, request)
    with reading(request, "request") as file:
        number = Party().disclose(read_document(manifest, "manifest"), file, output)
    emit(f"wrote the inputs of request {number} to {output}, unencrypted")


@contextlib.contextmanager
def _with_receipt(path: Path | None, make: Callable[[], bytes]) -> Iterator[None]:
    """Writes any receipt if the block saves the result, and runs that only if there is a receipt to write."""
    with contextlib.ExitStack() as stack:
        if path:
            stack.enter_context(whole_file(path)).write(make())
        yield


def _open_model(manifest: bytes, result: Path, output: Path, receipt: Path | None) -> None:
    """Decrypts a trained model into an ONNX file, or an adapter into a folder, and prints the losses."""
    from grt.sealed import Party

    with reading(result, "trained model") as file:
        trained = Party().open_model(manifest, file)
    with _with_receipt(receipt, trained.receipt):
        if adapter := trained.adapter:
            adapter.save(output)
        else:
            with whole_file(output) as target:
                target.write(trained.model.SerializeToString())
    job_training.show_outcome(trained, output)


def _open_results(
    manifest: bytes,
    results: Path,
    output: Path | None,
    stacked: bool,
    tokenizer: str | None,
    number: int | None,
    receipt: Path | None,
) -> None:
    """Decrypts the results of inference: prints their text with a tokeniser, and saves them to `output`."""
    from grt.sealed import Party
    from grt.sealed.manifests import parse_manifest
    from grt.sealed.receipts import TOKEN, text_of
    from grt.sealed.saved_records import arrays_to_save, by_name
    from grt.tensors.npz import save_outputs

    kept: list[dict[str, Array]] = []
    answer: list[int] = []
    with reading(results, "results") as file:
        party = Party()
        tokeniser = language_options.tokeniser(tokenizer) if tokenizer else None
        records = party.open(manifest, file, number)

        def tokens() -> Iterator[int]:
            for record in records:
                kept.append(record)
                if TOKEN not in record:
                    raise InputError("these results are not a language model's; use -o, and no --tokenizer")
                answer.extend(new := record[TOKEN].ravel().tolist())
                yield from new

        try:
            if tokeniser:
                for piece in text_of(tokeniser, tokens()):
                    emit(piece, end="")
            else:
                kept.extend(records)
        finally:
            if tokeniser and kept:  # so that whatever follows, even an error, starts on a line of its own
                emit("")
    steps = by_name(kept)
    text_is_all = list(steps) == [TOKEN]
    if receipt and not (output or text_is_all):
        raise InputError("the receipt covers outputs that the text leaves out; save them all with -o")
    with _with_receipt(receipt, lambda: records.receipt(answer if text_is_all else ())):
        if output:
            save_outputs(output, arrays_to_save(parse_manifest(manifest).model.outputs, steps, stacked))
    # The host could have handed over an earlier request's results, which open just as well.
    print(f"opened the results of request {records.number}", file=sys.stderr)
    reason = records.finish_reason
    if TOKEN in steps and reason in _ENDINGS:
        print(_ENDINGS[reason], file=sys.stderr)
    elif reason:
        print(f"the model's reason for ending was {reason!r}", file=sys.stderr)
    elif tokeniser:
        print("the model does not say whether its answer was cut; seal it again for that", file=sys.stderr)


def _facts(verified: "VerifiedReceipt") -> dict[str, Any]:
    import msgspec

    tee, statement, disclosed = verified
    stated = {key: value for key, value in msgspec.structs.asdict(statement).items() if key != "version"}
    signer = {"device": tee.id, "authority": tee.authority, "development": tee.development}
    build = {"measurement": tee.measurement, "engine": tee.configuration.engine}
    return {"verified": True} | stated | signer | build | {"disclosed": disclosed}


def _sentences(verified: "VerifiedReceipt") -> Iterator[str]:
    from grt_trust.jobs.receipts import InferenceStatement

    tee, statement, disclosed = verified
    yield f"the receipt is trusted: {statement.receiver} got this result under manifest {statement.manifest}"
    yield f"device {tee.id} signed it, with code {tee.measurement} and engine {tee.configuration.engine}"
    if isinstance(statement, InferenceStatement):
        ending = f", and the model's reason for ending was {statement.ending!r}" if statement.ending else ""
        yield f"it answers request {statement.request}{ending}"
        for party in sorted(statement.inputs):
            yield f"{party}'s inputs {'are those given' if party in disclosed else 'are not shown'}"
    else:
        if statement.resumed_after:
            yield f"it resumed after step {statement.resumed_after:,}, from an approved checkpoint"
        if statement.in_cluster:
            yield "it ran on a cluster, whose other TEEs only the parties have checked"
    if tee.development:
        yield "its authority is for development and endorses any code, so this vouches for no release of grt"
