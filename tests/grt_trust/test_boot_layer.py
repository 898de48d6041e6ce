"""The boot layer is small, is measured apart from the rest, and takes nothing on trust from its caller."""

import codecs
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

import grt_trust
from grt_trust.attestation.appraisal import examine
from grt_trust.attestation.authority import load_authority, sign_endorsement
from grt_trust.boot import measured_files
from grt_trust.boot.certificates import Role
from grt_trust.boot.dice import BootMode
from grt_trust.boot.measured_boot import BootResult, Configuration, boot
from grt_trust.boot.measurement import measure
from grt_trust.errors import Malformed
from grt_trust.identity import DeviceIdentity
from support.parties import booted

PACKAGE = Path(grt_trust.__file__).parent
BOOT_FILES = {"__init__.py", "errors.py", *(f"boot/{path.name}" for path in PACKAGE.glob("boot/*.py"))}
ENCODINGS = {
    "utf-8 with a mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "old line ends": lambda text: text.replace("\n", "\r").encode(),
}


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """A copy of grt_trust, which is measured in place of the real one."""
    folder = shutil.copytree(PACKAGE, tmp_path / "grt_trust", ignore=shutil.ignore_patterns("__pycache__"))
    real, spec = measured_files.find_spec, SimpleNamespace(origin=folder / "__init__.py")
    monkeypatch.setattr(measured_files, "find_spec", lambda name: spec if name == "grt_trust" else real(name))
    return folder


def changed_layers(before):
    after = measure(before.party)
    return [layer for layer in ("boot", "main") if getattr(after, layer) != getattr(before, layer)]


@pytest.mark.parametrize("party", ["device", "recorder"])
def test_every_file_is_measured_in_exactly_one_layer(copy, party):
    before = measure(party)
    files = [path for path in copy.rglob("*") if path.is_file() and path.name != "py.typed"]
    assert len(files) > 2 * len(BOOT_FILES)
    for path in files:
        name, original = str(path.relative_to(copy)), path.read_bytes()
        path.write_bytes(original + b"# changed\n")
        assert changed_layers(before) == ["boot" if name in BOOT_FILES else "main"], name
        path.write_bytes(original)


@pytest.mark.parametrize(("name", "layer"), [("boot/new.py", "boot"), ("boots.py", "main")])
def test_a_new_file_is_measured(copy, name, layer):
    before = measure("device")
    (copy / name).touch()
    assert changed_layers(before) == [layer]


def test_both_parties_have_one_boot_layer_whatever_library_they_load():
    assert measure("device").boot == measure("device", b"library").boot == measure("recorder").boot


def test_the_boot_layer_loads_exactly_the_files_that_are_measured_as_it():
    code = (
        "import sys, grt_trust.boot.measured_boot\n"
        "for name, module in sys.modules.items():\n"
        "    if name.startswith('grt'): print(module.__file__)"
    )
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).splitlines()
    assert {str(Path(file).relative_to(PACKAGE)) for file in loaded} == BOOT_FILES


def test_booting_checks_the_root_and_the_endorsement_that_it_is_given(home, authority, new_home):
    code, other = measure("device"), load_authority(new_home())

    def boot_with(root, endorsement):
        return boot(home, root.certificate, endorsement, code, lambda: Configuration("1"), BootMode.NORMAL)

    honest = sign_endorsement(authority, (code.measurement,))
    foreign = sign_endorsement(other, (code.measurement,))
    for_other_code = sign_endorsement(authority, ("0" * 64,))
    altered = msgspec.structs.replace(for_other_code, measurements=(code.measurement,))
    unendorsed = boot_with(authority, None).cdis
    assert boot_with(authority, honest).cdis.sealing != unendorsed.sealing
    for wrong in (foreign, for_other_code, altered):
        result = boot_with(authority, wrong)
        assert (result.cdis, result.endorsement) == (unendorsed, None)
    with pytest.raises(Malformed, match="not signed by root"):
        boot_with(other, foreign)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_home_boots_the_same_however_its_public_files_were_saved(home, encoding):
    before = DeviceIdentity.load(home)
    for path in (home / "root.pem", *home.glob("updates/*.json")):
        path.write_bytes(ENCODINGS[encoding](path.read_text() + "\n"))
    after = DeviceIdentity.load(home)
    assert after.report("nonce") == before.report("nonce")
    assert after.decrypt_for_device("notes", before.encrypt_for_device("notes", b"kept")) == b"kept"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_leaf_may_carry_its_update_certificate_as_it_was_saved(home, authority, encoding):
    """Release 0.1 copied the file's bytes into the leaf, and so into every recording."""
    result = booted(home, "recorder")
    saved = ENCODINGS[encoding](result.endorsement.decode() + "\n")
    leaf = BootResult(result.layer, result.cdis, saved).leaf(Role.RECORDER_SIGNING)
    assert examine(leaf.chain, Role.RECORDER_SIGNING, (authority.certificate,)).endorsed
