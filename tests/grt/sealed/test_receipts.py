"""Receipts of sealed inference, before a third party that has only the authority's root."""

import base64
import contextlib
import hashlib
import io
import json
import struct
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import msgspec
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grt
from grt.home.folder import Home
from grt.language.tokeniser import Tokeniser
from grt.sealed import new_manifest, prompt_records, verify_receipt
from grt.sealed.receipt_file import Receipt
from grt.tee import attestation_report
from grt.tee.client import Tee
from grt.tensors.arrays import little_endian
from grt.tensors.npz import save_outputs
from grt_models import language
from grt_trust.attestation.authority import load_authority
from grt_trust.attestation_token import sign_token
from grt_trust.boot.certificates import Credential, Role, certify
from grt_trust.jobs import receipts
from grt_trust.jobs.approval import JOB_REPORT
from grt_trust.jobs.manifest import MAX_PARTIES
from grt_trust.signed_file import sign, unverified_body
from support.commands import Device
from support.networks import graph_model
from support.parties import booted, trust
from support.sealed import INPUT, WEIGHT, World, tiny_checkpoint
from support.training import node


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """One TEE process serves all its jobs."""
    world = World(tmp_path_factory.mktemp("world"))
    with world.recorder, Tee(world.host) as tee, pytest.MonkeyPatch.context() as patch:
        patch.setattr("grt.sealed.job.Tee", lambda *_: contextlib.nullcontext(tee))
        yield world


@pytest.fixture
def auditor(world, tmp_path):
    Home((auditor := Device(tmp_path)).home).ensure()
    trust(auditor.home, world.maker.folder)
    return auditor


def acting_as(world, name, folder):
    (actor := Device(folder)).home = world.folder / name
    return actor


def receive(party, manifest, sealed):
    results = party.open(manifest, io.BytesIO(sealed))
    return SimpleNamespace(steps=list(results), receipt=results.receipt())


def body(receipt):
    return unverified_body(receipts.RECEIPT, base64.b64decode(json.loads(receipt)["evidence"]))


@pytest.fixture(scope="module")
def served(world):
    """Two requests with the same inputs, and a third that fails."""
    job = world.approved(manifest := world.manifest())
    requests = [world.requests(manifest, [INPUT, -INPUT], index) for index in (0, 0, 9)]
    sealed = [world.run(job, request) for request in requests]
    alice, bob = (receive(party, manifest, sealed[0][party.name]) for party in (world.alice, world.bob))
    return SimpleNamespace(manifest=manifest, requests=requests, sealed=sealed, alice=alice, bob=bob)


def test_a_third_party_checks_a_result_and_only_the_inputs_that_it_is_shown(world, served, auditor, tmp_path):
    (tmp_path / "job.json").write_bytes(served.manifest)
    (tmp_path / "results").write_bytes(served.sealed[0]["alice"])
    (tmp_path / "request").write_bytes(served.requests[0]["alice"])
    alice = acting_as(world, "alice", tmp_path)
    alice.run("job", "open", "job.json", "results", "-o", "out.npz", "--receipt", "receipt")
    alice.run("job", "disclose", "job.json", "request", "-o", "shown.npz")
    assert np.array_equal(np.load(tmp_path / "shown.npz")["x"], [INPUT, -INPUT])
    (tmp_path / "receipt").write_text((tmp_path / "receipt").read_text(), "utf-16", newline="\r\n")
    verifying = "job", "verify", "job.json", "receipt", "out.npz"
    facts = auditor.report(*verifying, "--inputs", "shown.npz")
    assert (facts["receiver"], facts["request"], facts["disclosed"]) == ("alice", 1, ["alice"])
    assert facts["device"] == world.host.device and not (auditor.home / "party").exists()
    auditor.run("trust", "revoke", facts["device"])
    assert "revoked" in auditor.refusal(3, *verifying)


CHANGES = {
    "a value": lambda it: it | {"total": np.nextafter(it["total"], np.float32(0))},
    "the order": lambda it: {name: array[::-1] for name, array in it.items()},
    "a step less": lambda it: {name: array[:1] for name, array in it.items()},
    "a step less in one": lambda it: it | {"total": it["total"][:1]},
    "a step more": lambda it: {name: array[[0, 1, 1]] for name, array in it.items()},
    "an output less": lambda it: {"total": it["total"]},
    "an output more": lambda it: it | {"picked": it["total"]},
    "the type": lambda it: it | {"total": it["total"].view("i4")},
    "the shape": lambda it: it | {"total": it["total"].reshape(2, 2, 2)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_result_is_refused(world, served, tmp_path, change):
    def verify(arrays):
        np.savez_compressed(tmp_path / "out.npz", **arrays)
        return verify_receipt(served.manifest, served.alice.receipt, tmp_path / "out.npz", home=world.maker)

    arrays = {name: np.stack([step[name] for step in served.alice.steps]) for name in ("total", "joined")}
    assert verify(arrays).statement.request == 1
    with pytest.raises(grt.TrustError, match="the result does not match the receipt"):
        verify(CHANGES[change](arrays))


def test_a_missing_file_is_a_mistake_and_a_damaged_one_another_result(world, served, tmp_path):
    def verify():
        return verify_receipt(served.manifest, served.bob.receipt, tmp_path / "out.npy", home=world.maker)

    with pytest.raises(grt.InputError, match="cannot read"):
        verify()
    save_outputs(tmp_path / "out.npy", {"total": np.stack([step["total"] for step in served.bob.steps])})
    assert verify().statement.receiver == "bob"
    (tmp_path / "out.npy").write_bytes((tmp_path / "out.npy").read_bytes()[:-1])
    with pytest.raises(grt.TrustError, match="not a whole"):
        verify()


def test_another_manifest_receiver_or_signer_is_refused(world, served, auditor, tmp_path):
    def verify(receipt=served.alice.receipt, manifest=served.manifest, home=auditor.home):
        return verify_receipt(manifest, receipt, served.alice.steps, home=home)

    def signed_by(home, kind=receipts.RECEIPT):
        signer = booted(home.folder, "device").leaf(Role.DEVICE_REPORTS)
        return Receipt(1, sign(kind, body(served.alice.receipt), signer)).encode()

    assert verify().tee.id == verify(signed_by(world.host)).tee.id
    with Tee(world.maker):  # It gets an endorsement of its code.
        pass
    for cause, changes in {
        "another manifest": {"manifest": world.manifest()},
        "not the receiver's outputs": {"receipt": served.bob.receipt},
        "not the manifest's": {"receipt": signed_by(world.maker)},
        "unknown authority": {"home": tmp_path / "stranger"},
    }.items():
        with pytest.raises(grt.TrustError, match=cause):
            verify(**changes)
    with pytest.raises(grt.InputError, match="not a grt receipt"):
        verify(signed_by(world.host, JOB_REPORT))


def test_a_receipt_outlasts_its_signers_certificate_and_a_report_does_not(world, served):
    signer = booted(world.host.folder, "device").leaf(Role.DEVICE_REPORTS)
    *upper, device = signer.chain
    yesterday = datetime.now(UTC) - timedelta(days=1)
    expired = certify(Role.DEVICE, device.public_key(), load_authority(world.maker.folder), expires=yesterday)
    signer = Credential(signer.key, (*upper, expired))
    receipt = Receipt(1, sign(receipts.RECEIPT, body(served.bob.receipt), signer)).encode()
    assert verify_receipt(
        served.manifest, receipt, served.bob.steps, home=world.maker
    ).tee.certificate_expires
    with pytest.raises(grt.TrustError, match="has expired"):
        attestation_report.verify(world.maker, sign_token("5f1c9e07", signer).encode(), "5f1c9e07")


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.data())
def test_no_altered_receipt_passes(world, served, data):
    evidence = bytearray(base64.b64decode(json.loads(served.bob.receipt)["evidence"]))
    evidence[data.draw(st.integers(0, len(evidence) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(grt.Error):
        verify_receipt(served.manifest, Receipt(1, evidence).encode(), served.bob.steps, home=world.maker)


def test_the_hashes_are_as_the_manual_says_and_a_guess_at_inputs_cannot_be_checked(world, served, tmp_path):
    first = json.loads(body(served.alice.receipt))
    again = json.loads(body(receive(world.alice, served.manifest, served.sealed[1]["alice"]).receipt))
    steps = (b"\0" + step["total"].tobytes() + WEIGHT.tobytes() for step in served.alice.steps)
    plaintext = b"".join(step + x.tobytes() for step, x in zip(steps, (INPUT, -INPUT), strict=True))
    assert first["result"] == again["result"] == hashlib.sha256(plaintext).hexdigest()
    assert len({*first["inputs"].values(), *again["inputs"].values()}) == 4

    def verify(path):
        receipt, steps = served.alice.receipt, served.alice.steps
        return verify_receipt(served.manifest, receipt, steps, inputs=[tmp_path / path], home=world.maker)

    for number, requests in enumerate(served.requests[:2], 1):
        path = tmp_path / f"{number}.npz"
        assert world.bob.disclose(served.manifest, io.BytesIO(requests["bob"]), path) == number
    shown = dict(np.load(tmp_path / "1.npz"))
    salted = shown["grt.salt.bob"].tobytes() + struct.pack("<8f", *[10] * 8)
    assert first["inputs"]["bob"] == hashlib.sha256(salted).hexdigest() and verify("1.npz").disclosed == [
        "bob"
    ]
    np.savez(tmp_path / "other.npz", **shown | {"z": shown["z"] + 1})
    np.savez(tmp_path / "guess.npz", z=shown["z"])
    for path in ("2.npz", "other.npz", "guess.npz"):
        with pytest.raises(grt.TrustError, match=f"{path} does not match the receipt"):
            verify(path)
    with pytest.raises(grt.TrustError, match="another party's"):
        world.alice.disclose(served.manifest, io.BytesIO(served.requests[0]["bob"]), tmp_path / "no.npz")


def test_a_failed_or_cut_request_has_no_receipt_and_the_host_cannot_tell(world, served):
    good, _, failed = (each["alice"] for each in served.sealed)
    assert len(good) == len(failed) and receipts.RECEIPT.magic not in good
    limited = world.manifest(max_steps=1)
    too_long = world.run(world.approved(limited), world.requests(limited, [INPUT] * 2))["alice"]
    for manifest, sealed in ((served.manifest, failed), (served.manifest, good[:-1]), (limited, too_long)):
        results = world.alice.open(manifest, io.BytesIO(sealed))
        with pytest.raises(grt.Error, match=r"stopped early|cut short"):
            list(results)
        with pytest.raises(grt.InputError, match="ended without an error"):
            results.receipt()
        assert receipts.RECEIPT.magic not in (results._reader.closing_message or b"")


def test_the_longest_statement_fits_its_enclosure(world):
    signer = booted(world.host.folder, "device").leaf(Role.DEVICE_REPORTS)
    for owners in (1, MAX_PARTIES):
        inputs = {f"{n:040}": "f" * 64 for n in range(owners)}
        statement = receipts.InferenceStatement(1, "f" * 64, "r" * 40, "f" * 64, 2**32 - 1, inputs, "e" * 40)
        size = receipts.enclosure_size(lambda kind, data: sign(kind, data, signer), owners)
        uncompressed = len(sign(receipts.RECEIPT, b"", signer)) + len(statement.canonical())
        assert uncompressed + 32 < size <= receipts.MAX_ENCLOSURE_SIZE


def serve_alice(world, network, name, records):
    model, recording = world.seal(network, name)
    options = {"allow_unconfined": True, "home": world.host}
    manifest = new_manifest(model, recording, [world.alice.public], **options)
    parties = world.owner, world.alice
    job = grt.sealed.Job.attest(manifest, recording, [party.challenge(manifest) for party in parties])
    for party in parties:
        job.add(party.approve(manifest, job.attestation, recording))
    request = world.request(manifest, world.alice, records(manifest))
    return manifest, world.run(job, {"alice": request}, model)["alice"]


def test_bfloat16_counts_as_it_is_saved_and_not_as_it_rounds(world, tmp_path):
    network = graph_model([node("Cast", "x", to=onnx.TensorProto.BFLOAT16)], {"x": INPUT})
    manifest, sealed = serve_alice(world, network, "narrow", lambda _: [{"x": INPUT}])
    got = receive(world.alice, manifest, sealed)
    assert got.steps[0]["y"].dtype == little_endian("bfloat16")
    save_outputs(path := tmp_path / "out.npz", got.steps[0])
    assert verify_receipt(manifest, got.receipt, path, home=world.maker).statement.receiver == "alice"
    np.savez(path, y=np.nextafter(np.load(path)["y"], np.float32(np.inf)))
    with pytest.raises(grt.TrustError, match="not bfloat16"):
        verify_receipt(manifest, got.receipt, path, home=world.maker)


def test_a_language_models_receipt_serves_for_its_text(world, auditor, tmp_path):
    folder = tiny_checkpoint(tmp_path / "words", "gpt2")
    manifest, sealed = serve_alice(
        world, language.build(folder), "language", lambda manifest: prompt_records(manifest, [7, 8], 5)
    )
    (tmp_path / "job.json").write_bytes(manifest)
    (tmp_path / "results").write_bytes(sealed)
    opening = "job", "open", "job.json", "results", "--tokenizer", "words", "-o", "out.npz"
    text = acting_as(world, "alice", tmp_path).run(*opening, "--receipt", "receipt")
    (tmp_path / "answer").write_text(text, "utf-16", newline="\r\n")
    said = auditor.run("job", "verify", "job.json", "receipt", "answer", "--tokenizer", "words")
    assert len(text.split()) == 5 and "ending was 'length'" in said and "inputs are not shown" in said

    receipt, words = (
        msgspec.json.decode((tmp_path / "receipt").read_bytes(), type=Receipt),
        Tokeniser(str(folder)),
    )

    def verify(tokens, result, tokeniser=words):
        shown = msgspec.structs.replace(receipt, tokens=tokens).encode()
        return verify_receipt(manifest, shown, tmp_path / result, tokeniser=tokeniser, home=auditor.home)

    assert verify(receipt.tokens, "out.npz", None).statement.ending == "length"
    (tmp_path / "cut").write_text(" ".join(text.split()[:4]))
    for cause, arguments in {
        "not what this tokeniser makes": (receipt.tokens, "cut"),
        "contents differ": (receipt.tokens[:4], "cut"),
        "other tokens": (receipt.tokens[:4], "out.npz", None),
        "name a tokeniser": (receipt.tokens, "answer", None),
    }.items():
        with pytest.raises(grt.TrustError, match=cause):
            verify(*arguments)
