"""There is no way back to older or revoked code."""

import hashlib
import json
from datetime import UTC, datetime

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA512
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from grt.home.folder import Home
from grt.home.policy_editor import revoke
from grt_trust import device_bound, identity_store
from grt_trust.attestation import authority as authorities
from grt_trust.boot.generations import LAST_GENERATION
from grt_trust.boot.measurement import measure
from grt_trust.errors import Malformed, Refused
from grt_trust.identity import DeviceIdentity, RecorderIdentity
from support.parties import booted, edit_policy

OLD = measure("device")
NEW, NEWEST = (OLD._replace(main=bytes([number]) * 64) for number in (1, 2))


def seal(home, code):
    return DeviceIdentity.load(home, code).encrypt_for_device("notes", b"kept")


def unseal(home, code, sealed):
    return DeviceIdentity.load(home, code).decrypt_for_device("notes", sealed)


def endorse(home, code, **options):
    return authorities.endorse(home, [code.measurement], **options)


def test_data_opens_under_later_code_and_never_under_earlier(home):
    releases = [OLD, NEW, NEWEST]
    for code in releases:
        endorse(home, code)
    endorse(home, OLD, expires=datetime(2100, 1, 1, tzinfo=UTC))  # A renewal does not make it any newer.
    for age, sealer in enumerate(releases):
        sealed = seal(home, sealer)
        assert all(unseal(home, code, sealed) == b"kept" for code in releases[age:])
        for code in releases[:age]:
            with pytest.raises(Refused, match=f"sealed by code of generation {age + 1}"):
                unseal(home, code, sealed)


def test_older_code_lacks_the_key_even_if_it_skips_its_own_check(home):
    endorse(home, NEW)
    sealed, old, new = seal(home, NEW), booted(home, "device", OLD), booted(home, "device", NEW)

    def open_with(key):
        return device_bound.decrypt(device_bound.SealingKeys(b"", 2, key), "notes", sealed)

    assert open_with(new.generation_key) == b"kept"
    for key in (*old.cdis, old.generation_key, hashlib.sha256(old.generation_key).digest()):
        with pytest.raises(Refused, match="altered"):
            open_with(key)


def test_a_host_cannot_raise_a_generation(home):
    endorse(home, NEW)
    sealed, path = seal(home, NEW), home / identity_store.update_certificate(OLD.measurement)
    update = json.loads(path.read_text())
    path.write_text(json.dumps(update | {"generations": [2] * len(update["measurements"])}))
    with pytest.raises(Refused, match="this code's is 0"):
        unseal(home, OLD, sealed)
    endorse(home, OLD, generation=2)  # The authority can.
    assert unseal(home, OLD, sealed) == b"kept"


def test_an_earlier_update_certificate_does_not_shut_code_out_of_its_data(home):
    earlier = endorse(home, NEW)
    assert (
        endorse(home, NEW, generation=7).generations == endorse(home, NEW, generation=3).generations == (7,)
    )
    sealed = seal(home, NEW)
    assert authorities.install_endorsement(home, earlier) == []
    assert unseal(home, NEW, sealed) == b"kept"


def test_a_development_authority_gives_each_engine_its_releases_generation(home):
    endorse(home, NEWEST)
    authorities.endorse_if_development(home, NEW.measurement)
    assert unseal(home, OLD, seal(home, NEW)) == b"kept"


def test_the_last_generation_is_a_limit(new_home):
    home = new_home(production=True)
    endorse(home, NEW, generation=LAST_GENERATION)
    assert unseal(home, NEW, seal(home, OLD)) == b"kept"
    with pytest.raises(Malformed, match="used all its generations"):
        endorse(home, NEWEST)


def test_revoked_code_gets_no_key_though_its_generation_is_the_same(home):
    endorse(home, NEW, generation=1)
    sealed, endorsed = seal(home, NEW), booted(home, "device", OLD)
    assert unseal(home, OLD, sealed) == b"kept"
    revoke(Home(home), OLD.measurement)
    with pytest.raises(Refused, match="is revoked, so it seals and opens no data"):
        unseal(home, OLD, sealed)
    authorities.issue_revocations(home)
    edit_policy(home, f'"{OLD.measurement}"', "")  # The host can edit the policy, and the list still holds.
    for use in (lambda: seal(home, OLD), lambda: unseal(home, OLD, sealed)):
        with pytest.raises(Refused, match="is revoked"):
            use()
    revoked = booted(home, "device", OLD)
    assert revoked.cdis.sealing != endorsed.cdis.sealing and not revoked.generation_key
    assert unseal(home, NEW, sealed) == b"kept"


def test_a_fused_device_boots_only_endorsed_code(home):
    assert DeviceIdentity.load(home, NEW)
    identity_store.blow_endorsed_only_fuse(home)
    with pytest.raises(Refused, match=f"boots only endorsed code, and {NEW.measurement} is not"):
        DeviceIdentity.load(home, NEW)
    endorse(home, NEW)
    revoke(Home(home), OLD.measurement)
    authorities.issue_revocations(home)
    assert DeviceIdentity.load(home, NEW) and RecorderIdentity.load(home)
    with pytest.raises(Refused, match=f"{OLD.measurement} is revoked"):
        DeviceIdentity.load(home, OLD)
    assert (home / "version").read_text() == "grt home 2\n"  # which release 0.1 refuses to boot from


def test_a_generations_data_can_be_opened_by_the_manual_alone(home, authority):
    endorse(home, NEW)
    sealed = seal(home, NEW)
    assert sealed[:12] == b"GRT-SLD\n\2\0\2\0"
    inputs = hashlib.sha512(authority.key.public_key().public_bytes_raw()).digest() + b"\1" + bytes(64)
    secret = (home / "hardware/secret").read_bytes()
    secret = HKDF(SHA512(), 32, hashlib.sha512(inputs).digest(), b"CDI_Seal").derive(secret)
    secret = HKDF(SHA512(), 32, b"", b"grt generations").derive(secret)
    for _ in range(4095 - 2):
        secret = hashlib.sha256(secret).digest()
    key = HKDF(SHA512(), 32, sealed[12:44], b"grt sealed data: notes").derive(secret)
    assert AESGCM(key).decrypt(bytes(12), sealed[44:], sealed[:44]) == b"kept"


def test_making_a_home_gives_code_that_nobody_has_endorsed_no_generation(new_home, tmp_path):
    maker = new_home(production=True)
    (maker / identity_store.update_certificate(OLD.measurement)).unlink()
    before = authorities.endorsements(maker)
    Home(tmp_path / "new").ensure(maker=maker)
    result = booted(tmp_path / "new", "device", OLD)
    assert result.endorsement and result.generation == 0
    assert authorities.endorsements(maker) == before


def test_generation_0_is_endorsed_in_the_form_that_release_0_1_reads(home):
    assert set(json.loads(endorse(home, NEW, generation=0).encode())) == {
        "format",
        "version",
        "authority",
        "measurements",
        "signature",
    }
    assert endorse(home, NEW).version == 1 and endorse(home, NEWEST).version == 2
