"""A job that release 0.1 left at step 16 of 18 must resume for ever, and be what docs/formats.md says it is.

Never regenerate these files: a new format gets a new folder. They are of `Venture`, and their secrets guard
nothing.
"""

import hashlib
import io
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA512
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

import grt
import grt.tee.client
from client_tee.protocol.shuffle import Shuffle
from grt.bench.parties import approved
from grt.home.folder import Home
from grt.sealed import Party, SealedData, SealedModel, verify_receipt
from support.training import stored

KEPT = Path(__file__).with_name("release_0_1")
NAMES = ("alice", "bob", "carol")
MANIFEST = (KEPT / "job.json").read_bytes()


def test_its_checkpoint_resumes_to_the_model_that_it_gave_then(tmp_path):
    host, parties = Home(shutil.copytree(KEPT / "host", tmp_path / "host")), []
    with grt.tee.client.Tee(host):  # the authority endorses today's code
        pass
    for name in NAMES:
        Home(tmp_path / name).ensure(maker=host.folder, recorder=False)
        shutil.copytree(KEPT / name, tmp_path / name / "party")
        parties.append(party := Party(tmp_path / name))
        for other in NAMES:
            party.add((KEPT / other / "own.json").read_bytes())
    checkpoint, files = (
        Path(shutil.copy(KEPT / "checkpoint", tmp_path)),
        {name: io.BytesIO() for name in NAMES[:2]},
    )
    model, data = SealedModel(KEPT / "model.sealed"), [SealedData(KEPT / f"{name}.data") for name in NAMES]
    with approved(MANIFEST, grt.Recording.load(KEPT / "recording"), host, parties, checkpoint) as job:
        assert [each.step for each in job.train(model, data, files, checkpoint, resume=True)] == [17, 18]
    now, then = (
        parties[1].open_model(MANIFEST, io.BytesIO(result))
        for result in (files["bob"].getvalue(), (KEPT / "bob.result").read_bytes())
    )
    assert verify_receipt(MANIFEST, now.receipt(), now.model, home=host).statement.resumed_after == 16
    with pytest.raises(grt.InputError, match="an earlier release of grt sealed it"):
        then.receipt()
    np.testing.assert_allclose(now.losses, then.losses, rtol=1e-5)
    for name, tensor in stored(then.model).items():
        np.testing.assert_allclose(stored(now.model)[name], tensor, atol=1e-5)


def test_the_order_stays():
    assert Shuffle([9, 11, 6], 4, 0).examples(7) == [(1, 2), (2, 3), (0, 1), (0, 2)]
    assert [position for _, position in Shuffle([50000], 4, 3).examples(12345)] == [
        21844,
        19062,
        22173,
        47172,
    ]


def derive(secret, salt, info):
    return HKDF(SHA512(), 32, salt, info).derive(secret)


def digest(document):
    return hashlib.sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).digest()


def test_a_data_set_and_a_checkpoint_open_by_the_docs_alone():
    secrets = {name: (KEPT / name / "secret").read_bytes() for name in NAMES}
    data, card = (KEPT / "bob.data").read_bytes(), json.loads(MANIFEST)["data"][1]
    key = derive(derive(secrets["bob"], digest(card), b"grt data"), b"", b"grt stream: examples")
    last = AESGCM(key).decrypt(struct.pack("<IQ", 0, card["examples"] - 1), data[-40:], None)
    assert data.startswith(b"GRT-DAT\n\1\0\0\0") and last[16:] == struct.pack("<q", 1)

    saved = (KEPT / "checkpoint").read_bytes()
    magic, version, manifest, run, epoch, step = struct.unpack_from("<8sI32s32sIQ", saved)
    assert (magic, version, epoch, step) == (b"GRT-CKP\n", 1, 2, 16)
    nonces = b"".join(derive(secrets[name], manifest + run, b"grt nonce") for name in NAMES)
    key, stream = derive(derive(nonces, manifest, b"grt run"), saved[:88], b"grt checkpoint"), saved[88:]
    cipher = AESGCM(derive(key, stream[:48], b"grt stream: checkpoint"))
    first, second, _, bad = struct.unpack("<4d", cipher.decrypt(bytes(12), stream[52:100], stream[48:52]))
    assert first > second > bad == 0
