"""Sealed files that release 0.1 wrote must open for ever, and are what docs/formats.md says they are.

Never regenerate them: a new format gets a new folder. They are of `tally`, and their secrets guard nothing.
"""

import base64
import hashlib
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA512
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

import grt
from gpustack import skeleton
from grt.home.folder import Home
from grt.sealed import Party, SealedModel
from grt_trust.jobs import documents
from grt_trust.jobs.approval import Approval, read_manifest
from grt_trust.jobs.sealed_streams import Purpose, StreamReader
from support.commands import Device
from support.sealed import WEIGHT, opened

KEPT = Path(__file__).with_name("release_0_1")
RECORDS = [np.full(4, n, "<f4").tobytes() + struct.pack("<q", 1) for n in (1, 2)]


def kept(name):
    return (KEPT / name).read_bytes()


def party(name, folder):
    Home(folder / name).ensure()
    shutil.copytree(KEPT / name, folder / name / "party")
    return Party(folder / name)


def test_a_party_a_model_a_manifest_a_request_and_results_still_open(tmp_path):
    owner, alice, job = party("owner", tmp_path), party("alice", tmp_path), read_manifest(kept("job.json"))
    model = SealedModel(KEPT / "model.sealed")
    assert model.card == job.model and len(skeleton.decode(model.skeleton).outputs) == 4
    with model.weights() as file:
        assert StreamReader(owner._model_key(job.model.digest()), Purpose.WEIGHTS, "it").feed(
            file.read()
        ) == [WEIGHT.tobytes()]
    assert StreamReader(alice._job_key(job), Purpose.INPUTS, "it").feed(kept("request.sealed")) == RECORDS
    assert documents.decode(kept("alice.approval"), Approval).is_signed_by(job.parties["alice"])
    results = opened(alice, kept("job.json"), kept("results.sealed"), number=1)
    assert [record["total"].tolist() for record in results] == [[11] * 4, [23] * 4]
    with pytest.raises(grt.InputError, match="index is out of range"):
        opened(alice, kept("job.json"), kept("failed.sealed"), number=2)


def test_results_from_before_receipts_say_so_and_leave_nothing_half_written(tmp_path):
    party("alice", tmp_path)
    (alice := Device(tmp_path)).home = tmp_path / "alice"
    opening = "job", "open", KEPT / "job.json", KEPT / "results.sealed", "-o", "out.npz"
    assert "an earlier release of grt" in alice.refusal(2, *opening, "--receipt", "receipt")


def canonical(document):
    return json.dumps(document, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def frames(stream, whose, document, key_info, stream_info):
    key = HKDF(SHA512(), 32, hashlib.sha256(canonical(document)).digest(), key_info).derive(
        kept(f"{whose}/secret")
    )
    cipher = AESGCM(HKDF(SHA512(), 32, stream[:48], b"grt stream: " + stream_info).derive(key))
    assert stream[:12] == b"GRT-STR\n\1\0\0\0"
    found, rest = [], stream[48:]
    while rest:
        end = 4 + int.from_bytes(rest[:4], "little") % (1 << 31) + 16
        found.append(cipher.decrypt(stream[12:16] + struct.pack("<Q", len(found)), rest[4:end], rest[:4]))
        rest = rest[end:]
    return found


def test_they_can_be_opened_by_the_manual_alone():
    job, model = json.loads(kept("job.json")), kept("model.sealed")
    magic, version, card_size, skeleton_size = struct.unpack_from("<8sIII", model)
    card = json.loads(model[20 : 20 + card_size])
    assert (magic, version, card) == (b"GRT-MDL\n", 1, job["model"])
    weights = frames(model[20 + card_size + skeleton_size :], "owner", card, b"grt model", b"weights")
    assert weights == [WEIGHT.tobytes(), b""]
    signature = base64.b64decode(card.pop("signature"))
    Ed25519PublicKey.from_public_bytes(bytes.fromhex(card["owner"]["key"])).verify(signature, canonical(card))

    assert frames(kept("request.sealed"), "alice", job, b"grt job", b"inputs") == [*RECORDS, b""]
    first, _, note = frames(kept("results.sealed"), "alice", job, b"grt job", b"results")
    assert (first, note) == (
        b"\0" + struct.pack("<4f", *[11] * 4) + WEIGHT.tobytes() + RECORDS[0][:16],
        bytes(128),
    )
    filler, note = frames(kept("failed.sealed"), "alice", job, b"grt job", b"results")
    assert (filler, len(note)) == (b"\xff" * len(first), 128)
