"""Files that release 0.1 wrote must open for ever, and are what docs/formats.md says they are.

Never regenerate them: a new format gets a new folder. Their authority's key was thrown away.
"""

import base64
import hashlib
import json
import shutil
import struct
from pathlib import Path

import pytest
import zstandard
from cryptography import x509
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA512
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from gpuspec.skus import SKUS
from grt_trust.attestation.policy import load_policy
from grt_trust.boot import dice
from grt_trust.boot.measurement import CodeHashes
from grt_trust.identity import DeviceIdentity
from grt_trust.signed_file import signer_chain
from grt_trust.signed_report import REPORT, verify_report
from replayer.verify import open_recording, verify
from simgpu.gpu import SimulatedGpu

KEPT = Path(__file__).with_name("release_0_1")
DEVICE = "389f5a018bdf8da6c6d0a8c7dae27a642dc6b9b7"


def kept(name):
    return (KEPT / name).read_bytes()


def extension(certificate, oid):
    return certificate.extensions.get_extension_for_oid(x509.ObjectIdentifier(oid)).value.value


def code_hashes(chain):
    return [dice.parse(extension(chain[layer], "1.3.6.1.4.1.11129.2.1.24")).code for layer in (2, 1)]


@pytest.fixture
def old_home(tmp_path):
    return shutil.copytree(KEPT / "home", tmp_path / "home")


def test_a_home_a_report_a_recording_and_sealed_data_still_open(old_home):
    policy = load_policy(old_home)
    assert DeviceIdentity.load(old_home).id == verify_report(kept("report"), "a nonce", policy).id == DEVICE
    verify(
        open_recording(kept("recording"), policy),
        DEVICE,
        SKUS["g71-mp8"],
        SimulatedGpu(SKUS["g71-mp8"]).memory,
    )
    endorsed = CodeHashes("device", *code_hashes(signer_chain(REPORT, kept("report"))))
    assert DeviceIdentity.load(old_home, endorsed).decrypt_for_device("notes", kept("sealed")) == b"kept"


def test_a_signed_file_can_be_checked_by_the_manual_alone():
    data, root = kept("report"), x509.load_pem_x509_certificate(kept("home/root.pem"))
    magic, version, size = struct.unpack_from("<8sII", data)
    assert (magic, version) == (b"GRT-ATT\n", 1)
    chain, at = [], 16
    while at < 16 + size:
        (length,) = struct.unpack_from("<H", data, at)
        chain.append(x509.load_der_x509_certificate(data[at + 2 : at + 2 + length]))
        at += 2 + length
    chain[0].public_key().verify(data[-64:], data[:-64])
    for certificate, issuer in zip(chain, [*chain[1:], root], strict=True):
        certificate.verify_directly_issued_by(issuer)
    assert zstandard.decompress(data[at:-64]) == b"a nonce"

    update = json.loads(extension(chain[0], "2.25.163427905133587152396310481720594466171"))
    lines = ["grt update certificate", "1", update["authority"], *update["measurements"]]
    root.public_key().verify(base64.b64decode(update["signature"]), "\n".join(lines).encode())
    assert hashlib.sha256(b"".join([b"device\0", *code_hashes(chain)])).hexdigest() in update["measurements"]


def test_sealed_data_can_be_opened_by_the_manual_alone():
    root = x509.load_pem_x509_certificate(kept("home/root.pem"))
    authority = hashlib.sha512(root.public_key().public_bytes_raw()).digest()
    secret, sealed = kept("home/hardware/secret"), kept("sealed")
    for _layer in ("boot", "main"):
        salt = hashlib.sha512(authority + b"\1" + bytes(64)).digest()
        secret = HKDF(SHA512(), 32, salt, b"CDI_Seal").derive(secret)
    key = HKDF(SHA512(), 32, sealed[12:44], b"grt sealed data: notes").derive(secret)
    assert sealed[:12] == b"GRT-SLD\n\1\0\0\0"
    assert AESGCM(key).decrypt(bytes(12), sealed[44:], sealed[:44]) == b"kept"
