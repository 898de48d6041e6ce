"""Checks a sealed job's receipt against its manifest and its opened result. That needs no party's key."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx

from client_tee.protocol.record_layout import RecordLayout
from grt.errors import InputError, TrustError, as_user_errors
from grt.files import StrPath, read_file, reading
from grt.home.folder import Home
from grt.sealed import disclosure, saved_model, saved_records
from grt.sealed.manifests import parse_manifest
from grt.sealed.offers import require_confinement
from grt.sealed.receipt_file import Receipt, read_statement
from grt.tensors.arrays import Array, little_endian
from grt.tensors.npz import load_saved
from grt_trust.attestation.appraisal import Claims, Occasion
from grt_trust.attestation.policy import load_policy
from grt_trust.jobs import documents
from grt_trust.jobs.manifest import Manifest, NamedTensor
from grt_trust.jobs.receipts import RECEIPT, InferenceStatement, TrainingStatement, inputs_hash
from grt_trust.jobs.training_manifest import TrainingManifest
from grt_trust.os.text import decode_text, printable
from grt_trust.signed_file import open_signed

if TYPE_CHECKING:
    from grt.language.tokeniser import Tokeniser

TOKEN = "token"  # a language model's output

_MAX_TEXT_SIZE = 64 << 20

Result = StrPath | Iterable[Mapping[str, Array]] | onnx.ModelProto


class VerifiedReceipt(NamedTuple):
    """What a receipt proves."""

    tee: Claims  # of the TEE that signed it
    statement: InferenceStatement | TrainingStatement
    disclosed: list[str]  # the parties whose inputs were checked too


def verify_receipt(
    manifest: bytes,
    receipt: bytes,
    result: Result,
    *,
    inputs: Sequence[StrPath] = (),
    tokeniser: "Tokeniser | None" = None,
    home: Home | StrPath | None = None,
) -> VerifiedReceipt:
    """Raises TrustError unless a TEE that the home trusts gave exactly this result under this manifest.

    `result` is the file or folder that `grt job open` saved, or the steps from `Party.open`, or a trained
    `model`. With a `tokeniser` it is a file of text. `inputs` are files from `Party.disclose`.
    """
    job, home = parse_manifest(manifest), Home.of(home)
    home.ensure()
    with as_user_errors():
        file, policy = documents.decode(receipt, Receipt), load_policy(home.folder)
        opened = open_signed(RECEIPT, file.evidence, policy, Occasion.KEPT)
        tee, statement = opened.signer, read_statement(opened.body)
    if statement.manifest != job.digest():
        raise TrustError("the receipt is of another manifest; get the one that this job ran under")
    if tee.id not in job.devices:
        raise TrustError(f"the receipt is from device {tee.id}, and not the manifest's; do not trust it")
    # The others may have computed shares or checkpoints. No manifest names their authorities, so all count.
    denied = policy.denied_ids.union(*(listed.ids for listed in policy.revocations))
    if revoked := denied.intersection(job.devices) - {tee.id}:
        raise TrustError(f"the manifest's device {min(revoked)} is revoked; do not trust the result")
    require_confinement(job, tee)
    if isinstance(job, Manifest) and isinstance(statement, InferenceStatement):
        with _refusing("the result"):
            _require_same(_outputs_hash(job, statement, file, result, tokeniser), statement.result)
        return VerifiedReceipt(tee, statement, [_check_inputs(job, statement, path) for path in inputs])
    if not (isinstance(job, TrainingManifest) and isinstance(statement, TrainingStatement)):
        raise TrustError("the receipt is of another kind of job than its manifest; do not trust it")
    if inputs or tokeniser:
        raise InputError("a trained model's receipt needs no inputs and no tokeniser; leave them out")
    with _refusing("the result"):
        _require_same(saved_model.model_hash(_model(file, result), job.weight_count), statement.result)
    return VerifiedReceipt(tee, statement, [])


def text_of(tokeniser: "Tokeniser", tokens: Iterable[int]) -> Iterator[str]:
    """Yields an answer as it is shown: with no control character, which could command a terminal."""
    for piece in tokeniser.decode(tokens):
        yield "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in piece)


def _received(job: Manifest, party: str) -> list[NamedTensor]:
    """Returns the outputs that the party gets."""
    return [tensor for tensor in job.model.outputs if party in job.receivers.get(tensor.name, ())]


@contextlib.contextmanager
def _refusing(noun: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError, RecursionError) as error:
        raise TrustError(f"{noun} does not match the receipt: {printable(str(error))}") from None


def _require_same(found: str, signed: str) -> None:
    if found != signed:
        raise ValueError("its contents differ from those that the TEE signed for")


def _outputs_hash(
    job: Manifest, statement: InferenceStatement, file: Receipt, result: Result, tokeniser: "Tokeniser | None"
) -> str:
    tensors = _received(job, statement.receiver)
    if isinstance(result, onnx.ModelProto):
        raise ValueError("it is a model, and the job was inference")
    if not isinstance(result, str | os.PathLike):
        steps: Mapping[str, Sequence[Array] | Array] = saved_records.by_name(result)
        if tokeniser or steps.keys() != {tensor.name for tensor in tensors}:
            raise ValueError("it is not the receiver's outputs")
    elif tokeniser:
        steps = _steps_of_text(tensors, file.tokens, result, tokeniser)
    else:
        advice = "; for text, name a tokeniser" if file.tokens else ""
        steps = saved_records.saved_steps(tensors, _arrays(result, [each.name for each in tensors], advice))
    if file.tokens and list(file.tokens) != np.ravel(steps.get(TOKEN, ())).tolist():
        raise ValueError("the receipt has other tokens")
    digest = hashlib.sha256()
    for number, stage in enumerate(job.model.stages):
        layout = RecordLayout.of_outputs(job, statement.receiver, stage)
        for record in saved_records.packed(layout, steps, job.max_steps):
            digest.update(bytes([number]) + record)
    return digest.hexdigest()


def _steps_of_text(
    tensors: Sequence[NamedTensor], tokens: Sequence[int], path: StrPath, tokeniser: "Tokeniser"
) -> dict[str, Array]:
    if not tokens or [tensor.name for tensor in tensors] != [TOKEN]:
        raise InputError("this receipt serves no text; have the receiver open the results with --tokenizer")
    text = decode_text(read_file(path, _MAX_TEXT_SIZE, "text"))
    steps = np.array(tokens, little_endian(tensors[0].dtype)).reshape(-1, *tensors[0].shape)
    try:
        answer = "".join(text_of(tokeniser, steps.ravel().tolist()))
    except InputError as error:
        raise ValueError(error) from None
    if text not in (answer, f"{answer}\n"):
        raise ValueError("the text is not what this tokeniser makes of the receipt's tokens")
    return {TOKEN: steps}


def _arrays(path: StrPath, names: Sequence[str], advice: str = "") -> dict[str, Array]:
    """A file that cannot be read is the caller's mistake, and one that holds no arrays is another result."""
    with reading(path, "file"):
        try:
            return load_saved(path, names)
        except InputError:
            raise ValueError(f"it is not a whole .npz or .npy file of these tensors{advice}") from None


def _check_inputs(job: Manifest, statement: InferenceStatement, path: StrPath) -> str:
    """Returns the party whose part of the request the file holds."""
    with _refusing(f"the file {path}"):
        party, salt, arrays = disclosure.split(job, _arrays(path, ()))
        layout, digest = RecordLayout.of_inputs(job, party), inputs_hash(salt)
        steps = saved_records.saved_steps(layout.tensors, arrays)
        for record in saved_records.packed(layout, steps, job.max_steps):
            digest.update(record)
        _require_same(digest.hexdigest(), statement.inputs.get(party, ""))
    return party


def _model(file: Receipt, result: Result) -> onnx.ModelProto:
    if isinstance(result, onnx.ModelProto):
        return result
    if not isinstance(result, str | os.PathLike):
        raise ValueError("it is no model, and the job was training")
    if not Path(result).is_dir():
        return saved_model.load_model(Path(result))
    if not file.template:
        raise ValueError("it is a folder, and the job trained no adapter")
    return saved_model.load_adapter(Path(result), file.template)
