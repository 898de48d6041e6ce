"""Certificates and endorsements that expire, and their renewal."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from grt_trust.attestation import authority as authorities
from grt_trust.attestation.appraisal import Occasion, appraise
from grt_trust.attestation.endorsement_files import parse_endorsement
from grt_trust.attestation.policy import load_policy
from grt_trust.boot.certificates import Role, certify
from grt_trust.boot.measured_boot import BootResult
from grt_trust.boot.measurement import measure
from grt_trust.errors import Refused
from grt_trust.identity import DeviceIdentity, RecorderIdentity
from support.parties import booted, fused


def in_days(days):
    return datetime.now(UTC) + timedelta(days)


def recertify(home, party, days):
    role = Role.DEVICE if party == "device" else Role.RECORDER
    key = fused(home, party).key.public_key()
    certificate = certify(role, key, authorities.load_authority(home), expires=in_days(days))
    (home / party / f"{party}.pem").write_bytes(certificate.public_bytes(Encoding.PEM))


def endorse_again(home, party, days):
    authorities.endorse(home, [measure(party).measurement], in_days(days))


def judge(home, signer, occasion=Occasion.LIVE):
    return appraise(signer.chain, Role.RECORDER_SIGNING, load_policy(home), occasion)


@pytest.mark.parametrize(
    ("renew", "cause", "claim"),
    [
        (recertify, "has expired.*grt init --request", "certificate_expires"),
        (endorse_again, "expired at .*grt trust endorse", "endorsement_expires"),
    ],
)
def test_expiry_stops_a_live_signer_and_no_kept_signature(home, renew, cause, claim):
    recorder = RecorderIdentity.load(home)
    assert getattr(judge(home, recorder.signer), claim) is None
    renew(home, "recorder", -1)
    recorder.channel()
    with pytest.raises(Refused, match=cause):
        judge(home, recorder.signer)
    assert judge(home, recorder.signer, Occasion.KEPT) == judge(home, recorder.signer, Occasion.REPLAY)
    renew(home, "recorder", 30)
    recorder.channel()  # A running recorder takes the renewal up.
    assert getattr(judge(home, recorder.signer), claim).startswith(f"{in_days(30):%Y}")


@pytest.mark.parametrize("renew", [recertify, endorse_again])
def test_sealed_data_outlives_expiry_and_renewal(home, renew):
    sealed = DeviceIdentity.load(home).encrypt_for_device("notes", b"kept")
    for days in (-1, 30):
        renew(home, "device", days)
        assert DeviceIdentity.load(home).decrypt_for_device("notes", sealed) == b"kept"


def test_an_expiry_cannot_be_moved_or_dropped(home):
    endorse_again(home, "recorder", 1)
    result = booted(home, "recorder")
    honest = json.loads(result.endorsement)

    def judge_with(update):
        leaf = BootResult(result.layer, result.cdis, json.dumps(update).encode()).leaf(Role.RECORDER_SIGNING)
        return judge(home, leaf)

    assert judge_with(honest).endorsed
    lasting = {key: value for key, value in honest.items() if key != "expires"}
    for wrong in (honest | {"expires": "9999-01-01T00:00:00Z"}, lasting, lasting | {"version": 1}):
        with pytest.raises(Refused, match="no update certificate"):
            judge_with(wrong)


def test_without_an_expiry_a_leaf_carries_what_release_0_1_can_check(home, authority):
    update = json.loads(booted(home, "recorder").endorsement)
    assert (
        set(update) == {"format", "version", "authority", "measurements", "signature"}
        and update["version"] == 1
    )
    statement = "\n".join(["grt update certificate", "1", update["authority"], *update["measurements"]])
    authority.key.public_key().verify(
        parse_endorsement(json.dumps(update).encode()).signature, statement.encode()
    )


def test_an_earlier_update_certificate_does_not_undo_a_renewal(home):
    code = ["a" * 64]
    expired, short, long, lasting = (
        authorities.endorse(home, code, days and in_days(days)) for days in (-1, 1, 90, None)
    )
    installed = [
        bool(authorities.install_endorsement(home, each)) for each in (expired, short, long, short, lasting)
    ]
    assert installed == [False, True, True, False, True]
