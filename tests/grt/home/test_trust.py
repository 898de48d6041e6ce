"""Attestation, revocation and upgrades, through the commands and real processes."""

import base64
import contextlib
import http.server
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import grt_models
from client_tee.protocol.commands import Bytes, DecryptForDevice, EncryptForDevice
from grt.errors import TrustError
from grt.home.folder import Home
from grt.tee.client import Tee
from grt_trust.os.confinement import MECHANISMS
from grt_trust.os.confinement.syscalls import ARCHITECTURES
from support.commands import Device, descendants
from support.parties import edit_policy, next_release, trust

RECORD = ("record", "zoo:mnist", "-o", "r.grt")
FEEDS = {"input": np.random.default_rng(0).random((1, 1, 28, 28), np.float32)}


def in_tee(device, command):
    with Tee(Home(device.home)) as tee:
        return tee.invoke(command, Bytes).data


def test_a_report_verifies_only_fresh_whole_and_trusted(device, tmp_path):
    report = json.loads(device.run("attest", "--nonce", "n-1"))
    assert report["development"] and "development authority" in report["warning"]
    verifier = Device(tmp_path / "verifier")
    verifier.run("init")

    def verify(report, nonce="n-1"):
        (verifier.folder / "report.json").write_text(json.dumps(report), encoding="utf-16")
        return "attest", "--verify", "report.json", "--nonce", nonce

    assert "unknown authority" in verifier.refusal(3, *verify(report))
    trust(verifier.home, device.home)
    assert verifier.report(*verify(report))["device"] == report["device"]
    assert "development authority" in verifier.run(*verify({"evidence": report["evidence"]}))
    assert "another nonce" in verifier.refusal(3, *verify(report, "n-2"))
    assert "altered" in verifier.refusal(3, *verify(report | {"development": False}))
    evidence = base64.b64encode(base64.b64decode(report["evidence"]).replace(b"n-1", b"n-2")).decode()
    assert "altered" in verifier.refusal(3, *verify(report | {"evidence": evidence, "nonce": "n-2"}, "n-2"))
    assert "not an attestation report" in verifier.refusal(2, *verify([]))
    assert "--nonce" in verifier.refusal(2, *verify(report)[:3])
    debugging = json.loads(device.attempt("attest", "--nonce", "n-1", GRT_TEE_DEBUG="1").stdout)
    assert (debugging["mode"], debugging["confinement"]) == ("debug", [])
    assert "the home's keys included" in debugging["caution"]
    assert ("caution" in report) == (tuple(report["confinement"]) != MECHANISMS)
    assert "debug mode" in verifier.refusal(3, *verify(debugging))


def test_revoking_takes_effect_on_a_running_recorder_and_on_kept_recordings(device, tmp_path):
    cloud = Device(tmp_path / "cloud")
    cloud.run("init")
    identity = device.report("attest")["device"]
    trust(cloud.home, device.home)
    trust(device.home, cloud.home)
    with cloud.serving() as (url, _):
        device.run(*RECORD, "--server", url)
        assert "debug mode" in device.refusal(3, *RECORD, "--server", url, GRT_TEE_DEBUG="1")
        cloud.run("trust", "revoke", identity)
        assert f"its id {identity} is revoked" in device.refusal(3, *RECORD, "--server", url)
    assert cloud.report("trust", "list")["denied"]["ids"] == [identity]
    device.outputs("replay", "r.grt", "--model", "zoo:mnist", feeds=FEEDS)
    device.run("trust", "revoke", device.report("inspect", "r.grt")["stack_measurement"])
    replay = ("replay", "r.grt", "--model", "zoo:mnist", "--input", "in.npz", "-o", "new.npz")
    assert "is revoked" in device.refusal(3, *replay)


def test_a_misspelt_policy_stops_everything(device):
    device.run("init")
    edit_policy(device.home, "[denied]", "[denyed]")
    for command in (RECORD, ("serve", "--port", 0), ("attest",), ("trust", "revoke", "0" * 40)):
        assert "there is no key `denyed`" in device.refusal(2, *command)


def test_a_redirect_cannot_lead_around_the_policy(served, device):
    owner, url = served

    class Redirect(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(302)
            self.send_header("Location", url.replace("ws:", "http:"))
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Redirect) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            record = (*RECORD, "--server", f"ws://127.0.0.1:{server.server_port}")
            assert "not trusted by this device" in device.refusal(3, *record)
            owner.run(*record)
        finally:
            server.shutdown()


def test_after_an_upgrade_a_development_home_just_works(device, tmp_path, monkeypatch):
    before = device.report("attest")
    device.run(*RECORD)
    expected = device.outputs("replay", "r.grt", "--model", "zoo:mnist", feeds=FEEDS)
    sealed = in_tee(device, EncryptForDevice(b"kept"))
    monkeypatch.setenv("PYTHONPATH", next_release(tmp_path / "next"))
    after = device.report("attest")
    assert (after["device"], after["endorsed"], after["version"]) == (before["device"], True, "99.0.0")
    assert after["measurement"] != before["measurement"]
    np.testing.assert_equal(device.outputs("replay", "r.grt", "--model", "zoo:mnist", feeds=FEEDS), expected)
    assert in_tee(device, DecryptForDevice(sealed)) == b"kept"
    device.run(*RECORD)


def test_after_an_upgrade_a_production_home_needs_its_authoritys_endorsement(device, tmp_path, monkeypatch):
    maker = Device(tmp_path / "maker")
    maker.run("init", "--production")
    device.run("init", "--authority", maker.home, "--recorder")
    device.run(*RECORD)
    sealed = in_tee(device, EncryptForDevice(b"kept"))

    monkeypatch.setenv("PYTHONPATH", next_release(tmp_path / "next"))
    device.outputs("replay", "r.grt", "--model", "zoo:mnist", feeds=FEEDS)
    report = maker.report("attest")
    assert (report["development"], report["endorsed"], "warning" in report) == (False, False, False)
    refusal = device.refusal(3, *RECORD)
    assert "grt trust endorse" in refusal
    with pytest.raises(TrustError, match="update certificate"):
        in_tee(device, DecryptForDevice(sealed))
    assert "authority's machine" in device.refusal(2, "trust", "endorse")

    outsider = Device(tmp_path / "outsider")
    outsider.run("init")
    outsider.run("trust", "endorse", "-o", device.folder / "update.json")
    assert "not signed by this home's authority" in device.refusal(3, "trust", "add", "update.json")
    (device.folder / "update.json").write_text(maker.run("trust", "endorse"), encoding="utf-16")
    device.run("trust", "add", "update.json")
    device.run(*RECORD)
    assert in_tee(device, DecryptForDevice(sealed)) == b"kept"


def test_a_certified_device_holds_no_key_that_other_devices_trust(device, served):
    maker, url = served
    device.run("init", "--authority", maker.home)
    assert not {"authority", "recorder"} & {path.name for path in device.home.iterdir()}
    for command in (RECORD, ("serve", "--port", 0)):
        assert "no recorder's key; record with --server" in device.refusal(2, *command)
    assert "with no recorder" in device.refusal(2, "init", "--authority", maker.home, "--recorder")
    device.run(*RECORD, "--server", url)


def test_trusting_only_recorders_ends_the_trust_in_devices(device, tmp_path):
    other = Device(tmp_path / "other")
    other.run("init")
    other.run("trust", "endorse", "-o", device.folder / "update.json")

    def roots_after_adding(*options):
        device.run("trust", "add", other.home / "root.pem", *options)
        policy = device.report("trust", "list")
        return [len(policy[section]["roots"]) for section in ("devices", "recorders")]

    assert roots_after_adding() == [2, 2]
    assert roots_after_adding("--only", "recorders") == [1, 2]
    assert "--only is for a root" in device.refusal(2, "trust", "add", "update.json", "--only", "devices")


def test_a_recorder_signs_nothing_once_its_code_has_changed(device, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", next_release(tmp_path / "next"))
    with device.serving() as (url, daemon):
        (tmp_path / "next/cloud_recorder/added.py").touch()
        device.run(*RECORD, "--server", url)  # the fork server has the attested code loaded
        os.kill(next(iter(descendants(daemon.pid))), signal.SIGKILL)
        assert "restart `grt serve`" in device.refusal(3, *RECORD, "--server", url)


@pytest.mark.skipif(os.uname().machine not in ARCHITECTURES, reason="no seccomp filter for this architecture")
def test_every_thread_of_the_real_tee_is_confined(served):
    import grt

    owner, url = served
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRT_HOME", str(owner.home))
        others = descendants(os.getpid())
        with grt.Session(grt_models.serialize("mnist"), server=url) as session:
            session.run(None, FEEDS)
            (tee,) = (
                pid
                for pid, line in descendants(os.getpid()).items()
                if "client_tee" in line and pid not in others
            )
            for status in Path(f"/proc/{tee}/task").glob("*/status"):
                assert {"Seccomp:\t2", "NoNewPrivs:\t1"} <= set(status.read_text().splitlines())
            with contextlib.suppress(PermissionError):  # only root can look
                assert not [fd for fd in Path(f"/proc/{tee}/fd").iterdir() if "socket" in str(fd.readlink())]


def test_the_tees_imports_are_these():
    code = """
import pkgutil, sys
before = set(sys.modules)
import client_tee, grt_trust.tls, simgpu
def load(package):
    for module in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
        if module.name != "simgpu.engine.cuda":  # it alone brings PyTorch, and only when it is chosen
            __import__(module.name)
            if module.ispkg:
                load(sys.modules[module.name])
load(client_tee)
load(simgpu)
new = [name for name in set(sys.modules) - before if getattr(sys.modules[name], "__file__", None)]
loaded = {name.partition(".")[0] for name in new}
print(*(name for name in loaded - sys.stdlib_module_names if not name.startswith("_sysconfigdata")))
print("grt_trust.attestation.authority" in sys.modules)
"""
    packages, has_authority = subprocess.check_output(
        [sys.executable, "-P", "-c", code], text=True
    ).splitlines()
    assert set(packages.split()) - {"_cffi_backend", "typing_extensions"} == {
        *("client_tee", "gpushim", "gpuspec", "replayer", "simgpu", "grt_trust"),
        *("cryptography", "msgspec", "numpy", "zstandard"),
    }
    assert has_authority == "False"


def test_nothing_that_starts_a_thread_is_loaded_before_confinement():
    early = "client_tee.platforms.simulated, client_tee.protocol.serving"
    code = f"import sys, {early}; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True).strip() == "False"


def test_a_copy_of_a_home_attests_the_same(device, tmp_path):
    report = device.report("attest", "--nonce", "n")
    copy = Device(tmp_path / "copy")
    shutil.move(device.home, copy.home)
    assert copy.report("attest", "--nonce", "n") == report
