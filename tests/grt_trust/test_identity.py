import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from grt_trust.attestation.authority import load_authority, provision
from grt_trust.boot.keys import derive_key, key_id
from grt_trust.errors import Malformed
from grt_trust.identity import DeviceIdentity, RecorderIdentity

RECORDER_FILES = ["recorder/secret", "recorder/recorder.pem"]
DEVICE_FILES = ["version", "device/device.pem", "hardware/secret", "hardware/sku"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_devices_id_is_that_of_the_open_profile_for_dice(home):
    # The issuer in the known-answer test "ZeroInput" of google/open-dice.
    assert key_id(derive_key(bytes(32)).public_key()) == "7a06eee41b789f4863d86b8778b1a201a6fedd56"
    secret = (home / "hardware/secret").read_bytes()
    assert DeviceIdentity.load(home).id == key_id(derive_key(secret).public_key())


def test_homes_differ_and_copies_do_not(home, new_home, tmp_path):
    device = DeviceIdentity.load(home)
    copy = shutil.copytree(home, tmp_path / "copy")
    shutil.rmtree(home)
    assert (DeviceIdentity.load(copy).id, DeviceIdentity.load(copy).sku) == (device.id, "g71-mp8")
    assert DeviceIdentity.load(new_home()).id != device.id


def test_secrets_are_private(home):
    secrets = [*home.rglob("*.key"), *home.rglob("secret")]
    assert [path.stat().st_mode & 0o777 for path in secrets] == [0o600] * 3
    assert not any(b"PRIVATE" in data for path, data in contents(home).items() if path not in secrets)


@pytest.mark.parametrize(("party", "other"), [(DeviceIdentity, "recorder"), (RecorderIdentity, "hardware")])
def test_a_party_needs_no_other_partys_secret(home, party, other):
    shutil.rmtree(home / "authority")
    shutil.rmtree(home / other)
    assert not party.load(home).channel().established


def test_an_identity_is_never_overwritten(home):
    before = contents(home)
    assert not provision(home, "g52-mp2")
    assert contents(home) == before
    (home / "version").unlink()
    del before[home / "version"]
    with pytest.raises(Malformed, match="no version file"):
        provision(home, "g52-mp2")
    assert contents(home) == before


@pytest.mark.parametrize("step", range(20))
def test_provisioning_that_stopped_at_any_step_can_be_run_again(tmp_path, monkeypatch, step):
    moves = iter(range(step))

    def stopping(move):
        def move_or_stop(source, target):
            if next(moves, None) is None:
                raise KeyboardInterrupt
            return move(source, target)

        return move_or_stop

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", stopping(Path.rename))
        patch.setattr(Path, "replace", stopping(Path.replace))
        with pytest.raises(KeyboardInterrupt):
            provision(tmp_path, "g71-mp8")
    assert provision(tmp_path, "g71-mp8")
    assert DeviceIdentity.load(tmp_path).policy == RecorderIdentity.load(tmp_path).policy
    assert [path.name for path in tmp_path.rglob(".*")] == [".lock"]


@pytest.mark.parametrize(
    ("party", "name"),
    [(DeviceIdentity, name) for name in DEVICE_FILES] + [(RecorderIdentity, name) for name in RECORDER_FILES],
)
def test_damage_to_any_file_is_reported(home, party, name):
    whole = (home / name).read_bytes()
    for damaged in (b"", b"\xff" * 32, bytes(1 << 17)):
        (home / name).write_bytes(damaged)
        with pytest.raises(Malformed, match="is damaged"):
            party.load(home)
    (home / name).unlink()
    with pytest.raises(Malformed, match=r"is missing|holds no identity"):
        party.load(home)
    (home / name).write_bytes(whole)
    assert party.load(home).id


@pytest.mark.parametrize("name", ["root.pem", "hardware/secret", "device/device.pem"])
def test_parts_of_two_homes_make_no_identity(home, new_home, name):
    shutil.copy(new_home() / name, home / name)
    with pytest.raises(Malformed, match=r"do not match|not signed by root.pem"):
        DeviceIdentity.load(home)


@pytest.mark.parametrize("use", [DeviceIdentity.load, RecorderIdentity.load, load_authority])
def test_a_home_from_a_later_release_is_not_guessed_at(home, use):
    (home / "version").write_text("grt home 3\n")
    with pytest.raises(Malformed, match="later release"):
        use(home)


def test_a_device_that_only_replays_loads_no_tls(home):
    code = (
        "import pathlib, sys, grt_trust.signed_file, grt_trust.identity;"
        "grt_trust.identity.DeviceIdentity.load(pathlib.Path(sys.argv[1])); print('ssl' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, home], text=True).strip() == "False"
