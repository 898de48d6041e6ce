import codecs
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from trust.errors import Malformed
from trust.identity import Device, Recorder, add_root, export_root, provision
from trust.keys import derive_key, key_id

RECORDER_FILES = ["recorder/tls.key", "recorder/tls.pem", "recorder/signing.key", "recorder/signing.pem"]
DEVICE_FILES = ["version", "root.pem", "device/device.pem", "hardware/secret", "hardware/sku"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_devices_id_is_that_of_the_open_profile_for_dice(home):
    # The issuer in the known-answer test "ZeroInput" of google/open-dice.
    assert key_id(derive_key(bytes(32)).public_key()) == "7a06eee41b789f4863d86b8778b1a201a6fedd56"
    secret = (home / "hardware/secret").read_bytes()
    assert Device.load(home).id == key_id(derive_key(secret).public_key())


def test_homes_differ_and_copies_do_not(home, new_home, tmp_path):
    device = Device.load(home)
    copy = shutil.copytree(home, tmp_path / "copy")
    shutil.rmtree(home)
    assert (Device.load(copy).id, Device.load(copy).sku) == (device.id, "g71-mp8")
    assert Device.load(new_home()).id != device.id


def test_secrets_are_private(home):
    secrets = [*home.rglob("*.key"), home / "hardware/secret"]
    assert [path.stat().st_mode & 0o777 for path in secrets] == [0o600] * 4
    assert not any(b"PRIVATE" in data for path, data in contents(home).items() if path not in secrets)


@pytest.mark.parametrize(("party", "other"), [(Device, "recorder"), (Recorder, "hardware")])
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


@pytest.mark.parametrize("step", range(17))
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
    assert Device.load(tmp_path).roots == Recorder.load(tmp_path).roots
    assert [path.name for path in tmp_path.rglob(".*")] == [".lock"]


@pytest.mark.parametrize(
    ("party", "name"),
    [(Device, name) for name in DEVICE_FILES] + [(Recorder, name) for name in RECORDER_FILES],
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
    assert party.load(home).roots


@pytest.mark.parametrize("name", ["root.pem", "hardware/secret", "device/device.pem"])
def test_parts_of_two_homes_make_no_identity(home, new_home, name):
    shutil.copy(new_home() / name, home / name)
    with pytest.raises(Malformed, match=r"do not match|not signed by a trusted root"):
        Device.load(home)


@pytest.mark.parametrize("use", [Device.load, Recorder.load, export_root, lambda home: add_root(home, b"")])
def test_a_home_from_a_later_release_is_not_guessed_at(home, use):
    (home / "version").write_text("grt home 2\n")
    with pytest.raises(Malformed, match="later release"):
        use(home)


def test_a_root_is_added_once_however_it_was_saved(home, new_home):
    other = new_home()
    text = export_root(other)
    windows = text.replace("\n", "\r\n")
    saved = [text.encode(), codecs.BOM_UTF8 + windows.encode(), windows.encode("utf-16")]
    assert len({add_root(home, pem) for pem in saved}) == 1
    add_root(home, export_root(home).encode())
    assert Device.load(home).roots[1:] == Device.load(other).roots
    assert Recorder.load(home).roots == Device.load(home).roots


def test_only_one_current_root_can_be_added(home, new_home, authority, redate):
    expired = redate(authority, authority, datetime(2001, 1, 1), datetime(2002, 1, 1))
    causes = {
        b"": "no Ed25519 certificate",
        b"\xff\xfe\xff": "no Ed25519 certificate",
        authority.key_pem: "no Ed25519 certificate",
        authority.certificate_pem * 2: "2 certificates",
        (home / "recorder/tls.pem").read_bytes(): "not a CA",
        (home / "device/device.pem").read_bytes(): "not signed by its own key",
        expired.certificate_pem: "expired",
    }
    other = new_home()
    for pem, cause in causes.items():
        with pytest.raises(Malformed, match=cause):
            add_root(other, pem)
    assert len(Device.load(other).roots) == 1


def test_a_device_that_only_replays_loads_no_tls(home):
    code = (
        "import pathlib, sys, trust.container, trust.identity;"
        "trust.identity.Device.load(pathlib.Path(sys.argv[1])); print('ssl' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, home], text=True).strip() == "False"
