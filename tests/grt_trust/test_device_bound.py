import shutil

import pytest

from grt_trust.attestation import authority as authorities
from grt_trust.boot.dice import BootMode
from grt_trust.boot.measurement import measure
from grt_trust.errors import Malformed, Refused
from grt_trust.identity import DeviceIdentity
from support.parties import edit_policy

MARKER = b"a private marker"


@pytest.fixture
def encrypted(home):
    encrypted = DeviceIdentity.load(home).encrypt_for_device("notes", MARKER)
    assert MARKER not in encrypted
    assert DeviceIdentity.load(home).decrypt_for_device("notes", encrypted) == MARKER
    return encrypted


def test_it_opens_nowhere_else_and_for_nothing_else(home, encrypted, new_home, authority):
    for device, purpose in [
        (DeviceIdentity.load(new_home(maker=authority)), "notes"),
        (DeviceIdentity.load(home, mode=BootMode.DEBUG), "notes"),
        (DeviceIdentity.load(home), "keys"),
    ]:
        with pytest.raises(Refused, match="another device, in another mode or for another purpose"):
            device.decrypt_for_device(purpose, encrypted)


def test_it_outlives_a_change_of_configuration(home, encrypted):
    edit_policy(home, 'minimum_version = "0"', 'minimum_version = "0.1"')
    assert DeviceIdentity.load(home, engine="other").decrypt_for_device("notes", encrypted) == MARKER


@pytest.mark.parametrize("layer", ["boot", "main"])
def test_changed_code_opens_it_only_once_endorsed(home, encrypted, layer):
    code = measure("device")._replace(**{layer: bytes(64)})
    with pytest.raises(Refused, match="update certificate"):
        DeviceIdentity.load(home, code).decrypt_for_device("notes", encrypted)
    authorities.endorse(home, [code.measurement])
    assert DeviceIdentity.load(home, code).decrypt_for_device("notes", encrypted) == MARKER


def test_every_change_and_every_cut_is_refused(home, encrypted):
    device = DeviceIdentity.load(home)
    for at in range(len(encrypted)):
        for wrong in (encrypted[:at], encrypted[:at] + bytes([encrypted[at] ^ 1]) + encrypted[at + 1 :]):
            with pytest.raises((Refused, Malformed)):
                device.decrypt_for_device("notes", wrong)
    with pytest.raises(Malformed, match="later release"):
        device.decrypt_for_device("notes", encrypted[:8] + b"\3" + encrypted[9:])


def test_a_restored_home_repeats_no_key_stream(home, tmp_path):
    copy = shutil.copytree(home, tmp_path / "copy")
    streams = {
        DeviceIdentity.load(each).encrypt_for_device("notes", bytes(16))[-32:-16]
        for each in (home, copy, home, copy)
    }
    assert len(streams) == 4
