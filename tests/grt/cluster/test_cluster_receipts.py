"""A receipt for a manifest with several devices, of which only one signs."""

import shutil

import pytest

from grt.errors import TrustError
from grt.home.folder import Home
from grt.sealed import verify_receipt
from support.commands import Device
from support.parties import trust


@pytest.mark.slow
def test_revoking_any_device_of_the_manifest_refuses_the_receipt(fleet, checkpoint, tmp_path):
    fleet.train(fleet.approved(), checkpoint)
    maker, auditor = Device(tmp_path / "maker"), Device(tmp_path / "auditor")
    shutil.copytree(fleet.host.folder, maker.home, ignore=shutil.ignore_patterns("devices"))
    Home(auditor.home).ensure()
    trust(auditor.home, maker.home)

    def verify(home):
        return verify_receipt(fleet.manifest, fleet.trained.receipt(), fleet.trained.model, home=home)

    assert verify(auditor.home).tee.id == fleet.ids[0]
    maker.run("trust", "revoke", fleet.ids[2])
    maker.run("trust", "revocations", "-o", tmp_path / "list")
    auditor.run("trust", "add", tmp_path / "list")
    for home in (maker.home, auditor.home):
        with pytest.raises(TrustError, match=f"device {fleet.ids[2]} is revoked"):
            verify(home)
