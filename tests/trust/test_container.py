import base64
import os
from datetime import datetime

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

from trust import container
from trust.certificates import Credential, Role, issue, subject_id
from trust.container import Kind, open_signed, sign
from trust.errors import Malformed, Refused
from trust.identity import Device, Recorder, add_root, export_root
from trust.keys import derive_key

KIND = Kind(b"GRT-TEST", 3, "note", 1 << 16)
ROOT = issue(Role.AUTHORITY, derive_key(b"root"), None)
SIGNER = issue(Role.RECORDER_SIGNING, derive_key(b"signer"), ROOT)
ROOTS = (ROOT.certificate,)
SIGNED = sign(KIND, b"a body " * 10, SIGNER)

# A warning would reach the user as more lines on stderr.
pytestmark = pytest.mark.filterwarnings("error")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def expected_failure(data):
    is_foreign = data[:8] != KIND.magic or int.from_bytes(data[8:12], "little") > KIND.version
    return Malformed if is_foreign else Refused


@seeded
@given(st.binary(max_size=300))
def test_a_signed_body_opens(body):
    opened = open_signed(KIND, sign(KIND, body, SIGNER), ROOTS)
    assert opened == (3, body, subject_id(SIGNER.certificate))


def test_every_flipped_bit_is_refused_before_decompression(monkeypatch):
    monkeypatch.setattr(container, "inflate", lambda *_: pytest.fail("unverified bytes were decompressed"))
    for bit in range(8 * len(SIGNED)):
        data = bytearray(SIGNED)
        data[bit // 8] ^= 1 << bit % 8
        with pytest.raises(expected_failure(data)):
            open_signed(KIND, bytes(data), ROOTS)


def test_every_truncation_is_refused():
    for kept in range(len(SIGNED)):
        with pytest.raises(Malformed if kept < 8 else Refused):
            open_signed(KIND, SIGNED[:kept], ROOTS)


@seeded
@given(st.integers(0, len(SIGNED)), st.integers(0, 20), st.binary(min_size=1, max_size=20))
def test_any_splice_is_refused(at, removed, inserted):
    data = SIGNED[:at] + inserted + SIGNED[at + removed :]
    if data != SIGNED:
        with pytest.raises(expected_failure(data)):
            open_signed(KIND, data, ROOTS)


@pytest.mark.parametrize("added", [1, KIND.max_file_size])
def test_an_addition_is_refused(added):
    with pytest.raises(Refused, match="altered"):
        open_signed(KIND, SIGNED + bytes(added), ROOTS)


def test_an_earlier_version_opens_and_a_later_one_asks_for_an_upgrade():
    assert open_signed(KIND._replace(version=4), SIGNED, ROOTS).version == 3
    with pytest.raises(Malformed, match="upgrade grt"):
        open_signed(KIND._replace(version=2), SIGNED, ROOTS)


def test_one_kind_cannot_pass_for_another():
    other = KIND._replace(magic=b"GRT-ELSE")
    with pytest.raises(Malformed, match="not a grt note"):
        open_signed(other, SIGNED, ROOTS)
    with pytest.raises(Refused, match="signature"):
        open_signed(other, other.magic + SIGNED[8:], ROOTS)


def test_the_size_limit_binds_a_trusted_signer_too():
    largest = os.urandom(KIND.max_size)
    assert open_signed(KIND, sign(KIND, largest, SIGNER), ROOTS).body == largest
    with pytest.raises(ValueError, match="above the limit"):
        sign(KIND, largest + b"\0", SIGNER)
    with pytest.raises(Refused, match="above the limit"):
        open_signed(KIND, sign(KIND._replace(max_size=1 << 20), bytes(1 << 20), SIGNER), ROOTS)


def test_another_homes_file_opens_once_its_root_is_added(home, new_home):
    other = new_home()
    data = sign(KIND, b"body", Recorder.load(other).signer)
    with pytest.raises(Refused, match="grt trust add"):
        open_signed(KIND, data, Device.load(home).roots)
    add_root(home, export_root(other).encode())
    assert open_signed(KIND, data, Device.load(home).roots).body == b"body"


@pytest.mark.parametrize("role", [role for role in Role if role is not Role.RECORDER_SIGNING])
def test_no_other_role_may_sign(role):
    signer = issue(role, Ed25519PrivateKey.generate(), ROOT)
    with pytest.raises(Refused, match="not certified for signing"):
        open_signed(KIND, sign(KIND, b"body", signer), ROOTS)


def test_a_device_cannot_certify_a_signer():
    device = issue(Role.DEVICE, Ed25519PrivateKey.generate(), ROOT)
    signer = issue(Role.RECORDER_SIGNING, Ed25519PrivateKey.generate(), device)
    with pytest.raises(Refused, match="not trusted"):
        open_signed(KIND, sign(KIND, b"body", signer), ROOTS)


def test_a_root_must_be_a_ca():
    signer = issue(Role.RECORDER_SIGNING, Ed25519PrivateKey.generate(), SIGNER)
    with pytest.raises(Refused, match="not trusted"):
        open_signed(KIND, sign(KIND, b"body", signer), (SIGNER.certificate,))


def test_a_trusted_name_is_not_enough():
    impostor = Credential(Ed25519PrivateKey.generate(), ROOT.certificate)
    signer = issue(Role.RECORDER_SIGNING, Ed25519PrivateKey.generate(), impostor)
    with pytest.raises(Refused, match="not trusted"):
        open_signed(KIND, sign(KIND, b"body", signer), ROOTS)


@pytest.mark.parametrize("years", [(2001, 2002), (9001, 9002)])
def test_the_dates_of_both_certificates_count(redate, years):
    dates = [datetime(year, 1, 1) for year in years]
    with pytest.raises(Refused, match="expired or is not valid yet"):
        open_signed(KIND, sign(KIND, b"body", redate(SIGNER, ROOT, *dates)), ROOTS)
    with pytest.raises(Refused, match="expired or is not valid yet"):
        open_signed(KIND, SIGNED, (redate(ROOT, ROOT, *dates).certificate,))


def test_a_file_from_the_first_release_still_opens():
    data = base64.b64decode(
        "R1JULVRFU1QBAAAA5gEAADCCAeIwggGUoAMCAQICFFeLyW+4xg5Rfjw8RkBbVjquIgT2MAUGAytlcDBXMSIwIAYDVQQDDBln"
        "cnQgZGV2ZWxvcG1lbnQgYXV0aG9yaXR5MTEwLwYDVQQFEyg1MGIzNTIwYzhmOWIyZGIyMGZiZTBjZDNmZTJmNTk2MzRmZTY4"
        "MmVjMCAXDTcwMDEwMTAwMDAwMFoYDzk5OTkxMjMxMjM1OTU5WjBSMR0wGwYDVQQDDBRncnQgcmVjb3JkaW5nIHNpZ25lcjEx"
        "MC8GA1UEBRMoNTc4YmM5NmZiOGM2MGU1MTdlM2MzYzQ2NDA1YjU2M2FhZTIyMDRmNjAqMAUGAytlcAMhABhaAkWxx4OkVG6w"
        "Gd/j1nr2ZBM/JRiqaIzCvVZq2kJWo3UwczAfBgNVHSMEGDAWgBRQs1IMj5stsg++DNP+L1ljT+aC7DAdBgNVHQ4EFgQUV4vJ"
        "b7jGDlF+PDxGQFtWOq4iBPYwDgYDVR0PAQH/BAQDAgeAMAwGA1UdEwEB/wQCMAAwEwYDVR0lBAwwCgYIKwYBBQUHAwMwBQYD"
        "K2VwA0EAK2RHyVrmQo1SLk6QrORwak/bwByJd0HzX2mCy9pcdYk5hlPeBL3Lv+s7Kvhrs6rZ12e7Ba0ondiqEnF5ruQABii1"
        "L/0gDnEAAGtlcHQgZm9yIHllYXJzdihf0h9+lF50S8PAkwdrry1OV7HxGuob7Zxqx3B4LYhZHx/euSTYe2cVz9GQBLvL/YVL"
        "+Hjo3fNwQxDpDMrSDw=="
    )
    assert open_signed(KIND, data, ROOTS)[:2] == (1, b"kept for years")
