"""The parts of an identity, for tests that put them together wrongly."""

import shutil
from pathlib import Path

from cryptography import x509

import grt_trust
from grt.home.folder import Home
from grt.home.policy_editor import add_root
from grt_trust.boot.certificates import Credential
from grt_trust.boot.dice import BootMode
from grt_trust.boot.keys import derive_key
from grt_trust.boot.measured_boot import Configuration
from grt_trust.boot.measurement import measure
from grt_trust.identity import boot_from_home


def booted(home, party, code=None, mode=BootMode.NORMAL, version="1.2"):
    return boot_from_home(home, code or measure(party), lambda: Configuration(version), mode)


def fused(home, party):
    """The key that the authority has certified."""
    secret = home / ("hardware/secret" if party == "device" else "recorder/secret")
    certificate = x509.load_pem_x509_certificate((home / party / f"{party}.pem").read_bytes())
    return Credential(derive_key(secret.read_bytes()), (certificate,))


def trust(home, other):
    add_root(Home(home), (other / "root.pem").read_bytes())


def edit_policy(home, old, new):
    text = (home / "policy.toml").read_text()
    assert old in text
    (home / "policy.toml").write_text(text.replace(old, new))


def next_release(folder):
    """A copy of grt in which the boot layer, the TEE and the recorder have changed, for PYTHONPATH."""
    source = Path(grt_trust.__file__).parent.parent
    for package in ("grt_trust", "client_tee", "cloud_recorder"):
        shutil.copytree(source / package, folder / package)
        with (folder / package / "__init__.py").open("a") as file:
            file.write("# changed\n")
    (folder / "grt_trust/release.py").write_text('VERSION = "99.0.0"\n')
    return str(folder)
