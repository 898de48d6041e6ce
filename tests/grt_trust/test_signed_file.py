import itertools
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grt_trust import signed_file
from grt_trust.attestation.authority import provision
from grt_trust.attestation.policy import load_policy
from grt_trust.boot.certificates import Role
from grt_trust.errors import Malformed, Refused
from grt_trust.identity import RecorderIdentity
from grt_trust.signed_file import SignedFileKind, open_signed, sign
from support.parties import booted, trust

KIND = SignedFileKind(b"GRT-TEST", 3, "note", 1 << 16, Role.RECORDER_SIGNING)
with tempfile.TemporaryDirectory() as folder:
    provision(Path(folder), "g71-mp8")
    RECORDER = RecorderIdentity.load(Path(folder))
SIGNER, POLICY = RECORDER.signer, RECORDER.policy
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
    opened = open_signed(KIND, sign(KIND, body, SIGNER), POLICY)
    assert (opened.version, opened.body, opened.signer.id) == (3, body, RECORDER.id)


def test_a_flipped_bit_in_any_byte_is_refused_before_decompression(monkeypatch):
    monkeypatch.setattr(signed_file, "inflate", lambda *_: pytest.fail("unverified bytes were decompressed"))
    for bit in range(0, 8 * len(SIGNED), 7):
        data = bytearray(SIGNED)
        data[bit // 8] ^= 1 << bit % 8
        with pytest.raises(expected_failure(data)):
            open_signed(KIND, bytes(data), POLICY)


def test_every_truncation_is_refused():
    for kept in range(len(SIGNED)):
        with pytest.raises(Malformed if kept < 8 else Refused):
            open_signed(KIND, SIGNED[:kept], POLICY)


@seeded
@given(st.integers(0, len(SIGNED)), st.integers(0, 20), st.binary(min_size=1, max_size=20))
def test_any_splice_is_refused(at, removed, inserted):
    data = SIGNED[:at] + inserted + SIGNED[at + removed :]
    if data != SIGNED:
        with pytest.raises(expected_failure(data)):
            open_signed(KIND, data, POLICY)


@pytest.mark.parametrize("added", [1, KIND.max_file_size])
def test_an_addition_is_refused(added):
    with pytest.raises(Refused, match="altered"):
        open_signed(KIND, SIGNED + bytes(added), POLICY)


def test_an_earlier_version_opens_and_a_later_one_asks_for_an_upgrade():
    assert open_signed(KIND._replace(version=4), SIGNED, POLICY).version == 3
    with pytest.raises(Malformed, match="upgrade grt"):
        open_signed(KIND._replace(version=2), SIGNED, POLICY)


def test_one_kind_cannot_pass_for_another():
    other = KIND._replace(magic=b"GRT-ELSE")
    with pytest.raises(Malformed, match="not a grt note"):
        open_signed(other, SIGNED, POLICY)
    with pytest.raises(Refused, match="signature"):
        open_signed(other, other.magic + SIGNED[8:], POLICY)


def test_the_size_limit_binds_a_trusted_signer_too():
    largest = os.urandom(KIND.max_size)
    assert open_signed(KIND, sign(KIND, largest, SIGNER), POLICY).body == largest
    with pytest.raises(ValueError, match="above the limit"):
        sign(KIND, largest + b"\0", SIGNER)
    with pytest.raises(Refused, match="above the limit"):
        open_signed(KIND, sign(KIND._replace(max_size=1 << 20), bytes(1 << 20), SIGNER), POLICY)


def test_another_homes_file_opens_once_its_root_is_added(home, new_home):
    other = new_home()
    data = sign(KIND, b"body", RecorderIdentity.load(other).signer)
    with pytest.raises(Refused, match="grt trust add"):
        open_signed(KIND, data, load_policy(home))
    trust(home, other)
    assert open_signed(KIND, data, load_policy(home)).body == b"body"


def test_a_signature_made_for_one_purpose_fails_for_another(home):
    for party, role in itertools.product(("device", "recorder"), Role):
        data = sign(KIND, b"body", booted(home, party).leaf(role))
        if (party, role) == ("recorder", Role.RECORDER_SIGNING):
            assert open_signed(KIND, data, load_policy(home)).body == b"body"
            continue
        with pytest.raises(Refused, match="for another purpose"):
            open_signed(KIND, data, load_policy(home))
