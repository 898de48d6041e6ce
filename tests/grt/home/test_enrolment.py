"""Enrolment by request, renewal and signed revocations, through the commands."""

import contextlib
import json
import shutil
import subprocess

import msgspec
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from client_tee.protocol.provisioning import ProvisioningRecord
from grt_trust import identity_store
from grt_trust.attestation.enrolment import read_requests
from grt_trust.errors import Malformed, Refused
from support.commands import Device, wait_until
from support.machines import Machine
from support.parties import edit_policy, next_release

RECORD = ("record", "zoo:mnist", "-o", "r.grt")
FEEDS = {"input": np.random.default_rng(0).random((1, 1, 28, 28), np.float32)}


@pytest.fixture
def machine(tmp_path):
    return lambda name: Machine(tmp_path, name)


@pytest.fixture
def maker(machine):
    (maker := machine("maker")).run("init", "--production")
    return maker


def test_a_device_and_a_recorder_enrol_and_the_maker_never_sees_a_secret(maker, machine, tmp_path):
    seen = []
    for name, options in (("phone", ("--sku", "g52-mp2", "--endorsed-only")), ("cloud", ("--recorder",))):
        machine(name).enrol(maker, *options)
        seen += [(tmp_path / file).read_bytes() for file in ("request", "answer")]
    phone, cloud = machine("phone"), machine("cloud")
    secrets = [path.read_bytes() for path in tmp_path.glob("[pc]*/*/secret")]
    assert len(secrets) == 3 and not (phone.home / "recorder").exists()
    assert not any(secret in data for secret in secrets for data in (*seen, *maker.files().values()))
    with cloud.serving() as (url, _):
        assert phone.report(*RECORD, "--server", url)["sku"] == "g52-mp2"
    phone.run("attest", "--nonce", "n", "-o", "report")
    facts = maker.report("attest", "--verify", "report", "--nonce", "n")
    assert facts["endorsed"] and not facts["development"]


def test_a_request_is_standard_and_so_is_what_the_authority_takes(maker, machine, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")

    def openssl(words):
        done = subprocess.run(
            ["openssl", *words.split()], cwd=tmp_path, check=True, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    device = machine("phone").report("init", "--request", "request")["device"]
    assert device in (shown := openssl("req -in request -verify -noout -subject")) and "verify OK" in shown
    openssl("req -new -newkey ed25519 -nodes -keyout key -subj /CN=board -text -out foreign")
    maker.run("trust", "certify", "foreign", "-o", "answer")
    (tmp_path / "board.pem").write_text(
        json.loads((tmp_path / "answer").read_text())["certificates"]["device"]
    )
    assert "board.pem: OK" in openssl("verify -CAfile maker/root.pem board.pem")


def test_a_home_that_awaits_its_answer_says_so_and_keeps_its_secret(maker, machine):
    phone = machine("phone")
    first = phone.report("init", "--request", "request")
    for command in (("init",), ("attest",), ("trust", "export"), ("trust", "list"), RECORD):
        assert "has no certificate yet" in phone.refusal(2, *command)
    assert "give it to `grt trust certify`" in phone.refusal(2, "trust", "add", "request")
    assert "cannot become" in phone.refusal(2, "init", "--request", "request", "--sku", "g52-mp2")
    assert "with no recorder" in phone.refusal(2, "init", "--request", "request", "--recorder")
    assert phone.enrol(maker).report("attest")["device"] == first["device"]
    assert "authority of its own" in maker.refusal(2, "init", "--request", "request")
    assert "choose one" in phone.refusal(2, "init", "--request", "request", "--production")


def test_an_authority_grants_only_a_sound_request_and_only_the_role_that_it_means(maker, machine, tmp_path):
    certify = ("trust", "certify", "request", "-o", "answer")
    cloud = machine("cloud").report("init", "--request", "request", "--recorder")
    assert f"asks for a recorder, {cloud['recorder']}" in maker.refusal(3, *certify)
    device = machine("phone").report("init", "--request", "request")["device"]
    assert "only a device's" in maker.refusal(2, *certify, "--recorder")
    assert "--days must be" in maker.refusal(2, *certify, "--days", "nan")
    honest = (tmp_path / "request").read_text()
    der = x509.load_pem_x509_csr(honest.encode()).public_bytes(Encoding.DER)
    altered = x509.load_der_x509_csr(der.replace(device.encode(), b"0" * 40))
    other = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(
        ec.generate_private_key(ec.SECP256R1()), SHA256()
    )
    for code, cause, data in (
        (3, "altered", altered.public_bytes(Encoding.PEM)),
        (2, "not an Ed25519 key", other.public_bytes(Encoding.PEM)),
        (2, "several machines", 2 * honest.encode()),
        (2, "in PEM form", der),
        (2, "not a usable PKCS #10 request", (maker.home / "root.pem").read_bytes()),
    ):
        (tmp_path / "request").write_bytes(data)
        assert cause in maker.refusal(code, *certify)
    (tmp_path / "request").write_text(f"Please certify:\n{honest}", encoding="utf-16", newline="\r\n")
    assert maker.report(*certify)["device"] == device
    machine("phone").run("trust", "add", "answer")
    assert "authority's machine" in machine("phone").refusal(2, *certify)
    maker.run("trust", "revoke", device)
    assert "is revoked" in maker.refusal(3, *certify)


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_no_edit_of_a_request_gets_another_key_certified(machine, tmp_path, data):
    if not (tmp_path / "request").exists():
        machine("phone").run("init", "--request", "request")
    text = (tmp_path / "request").read_bytes()
    at = data.draw(st.integers(0, len(text)))
    edited = text[:at] + data.draw(st.sampled_from([b"", b"A", b"/", b"\xff", b"-"])) + text[at + 1 :]
    with contextlib.suppress(Malformed, Refused):
        assert read_requests(edited) == read_requests(text)


def test_a_home_takes_only_an_answer_to_its_own_request_by_its_own_authority(maker, machine, tmp_path):
    phone, other, stranger = machine("phone"), machine("other"), machine("stranger")
    stranger.run("init")
    other.run("init", "--request", "request")
    phone.run("init", "--request", "request")
    authority = maker.report("trust", "certify", "request", "-o", "answer")["authority"]
    stranger.run("trust", "certify", "request", "-o", "foreign")
    assert "has made no request" in machine("nowhere").refusal(2, "trust", "add", "answer")
    assert not machine("nowhere").home.exists()
    assert "another machine's request" in other.refusal(3, "trust", "add", "answer")
    assert "not the expected one" in phone.refusal(3, "trust", "add", "foreign", "--authority", authority)
    honest, foreign = (json.loads((tmp_path / name).read_text()) for name in ("answer", "foreign"))
    before = phone.files()
    for part in ("root", "certificates", "endorsements"):
        (tmp_path / "mixed").write_text(json.dumps(honest | {part: foreign[part]}))
        assert "was altered" in phone.refusal(3, "trust", "add", "mixed")
    (tmp_path / "mixed").write_text(json.dumps(honest)[:-9])
    assert "get a fresh copy" in phone.refusal(2, "trust", "add", "mixed")
    (tmp_path / "mixed").write_text(f"Here it is:\n{json.dumps(honest)}")
    assert "other text before" in phone.refusal(2, "trust", "add", "mixed")
    assert phone.files() == before
    phone.run("trust", "add", "answer", "--authority", authority.upper())
    assert f"this home's is {authority}" in phone.refusal(3, "trust", "add", "foreign")


def test_a_new_home_starts_with_its_authoritys_revocations(maker, machine):
    maker.run("trust", "revoke", "a" * 40)
    assert maker.report("trust", "revocations", "-o", "list")["added"] == ["a" * 40]
    (made := machine("made")).run("init", "--authority", maker.home)
    for home in (made, machine("phone").enrol(maker)):
        assert [each["ids"] for each in home.report("trust", "list")["revocations"]] == [["a" * 40]]
        assert "already installed" in home.run("trust", "add", "list")
    assert "is not a home" in machine("nowhere").refusal(2, "trust", "add", "list")


def test_an_expired_recorders_recording_still_replays_and_a_renewal_needs_no_restart(maker, machine):
    phone, cloud = machine("phone").enrol(maker), machine("cloud").enrol(maker, "--recorder")
    with cloud.serving() as (url, process):
        record = (*RECORD, "--server", url)
        phone.run(*record)
        seconds = 1
        while True:  # A slow machine needs a longer life for the certificate.
            seconds *= 2
            with contextlib.suppress(AssertionError) if seconds < 64 else contextlib.nullcontext():
                cloud.enrol(maker, "--recorder", days=("--days", seconds / 86_400))
                phone.run(*record)
                break
        wait_until(lambda: "EXPIRED" in cloud.run("trust", "list"))
        assert "has expired" in phone.refusal(3, *record)
        assert "has expired" in next(line for line in process.stderr if "devices may refuse" in line)
        phone.outputs("replay", "r.grt", "--model", "zoo:mnist", feeds=FEEDS)
        cloud.enrol(maker, "--recorder", days=("--days", 30))
        phone.run(*record)


def test_a_real_tee_meets_its_own_policy_and_a_verifiers_or_is_refused(maker, machine):
    phone = machine("phone").enrol(maker)
    verify = ("attest", "--verify", "report", "--nonce", "n")
    edit_policy(
        maker.home, "\n[devices]", '\n[devices]\nengines = ["cpu"]\nconfinement = ["no-new-privileges"]\n'
    )
    phone.run("attest", "--nonce", "n", "-o", "report", "--engine", "numpy")
    assert "uses the engine numpy" in maker.refusal(3, *verify)
    edit_policy(phone.home, "\n[this_device]", '\n[this_device]\nengines = ["cpu"]\n')
    assert "[this_device]" in phone.refusal(3, "attest", "--engine", "numpy")
    phone.run("attest", "--nonce", "n", "-o", "report", "--engine", "cpu")
    maker.run(*verify)


def test_an_earlier_answer_does_not_undo_a_renewal(maker, machine, tmp_path):
    phone = machine("phone").enrol(maker, days=("--days", 1))
    shutil.copy(tmp_path / "answer", tmp_path / "earlier")
    phone.enrol(maker, days=("--days", 90))
    assert "ends before the installed" in phone.refusal(3, "trust", "add", "earlier")
    phone.run("trust", "add", "answer")


def test_a_provisioning_record_is_not_said_to_hold_keys_that_it_lacks(maker, machine, tmp_path):
    phone = machine("phone").enrol(maker)
    words = ("platform", "provision", "-o", "record")

    def written():
        return msgspec.msgpack.decode((tmp_path / "record").read_bytes(), type=ProvisioningRecord)

    assert phone.attempt(*words).stderr == "" and len(written().sealing_secret) == 32
    assert phone.report(*words)["revoked"] is False
    measurement = phone.report("attest")["measurement"]
    (phone.home / identity_store.update_certificate(measurement)).unlink()
    assert "lacks the keys of endorsed releases" in phone.attempt(*words).stderr
    (tmp_path / "record").unlink()
    maker.run("trust", "revoke", measurement)
    maker.run("trust", "revocations", "-o", "list")
    phone.run("trust", "add", "list")
    done = phone.attempt(*words)
    assert "has no sealing keys" in done.stderr and "holds" not in done.stdout
    assert phone.report(*words)["revoked"] is True
    assert written().sealing_secret == written().generation_key == b""
    assert [root.revoked_measurements.hex() for root in written().roots] == [measurement]


def test_a_release_is_revoked_with_all_its_builds(maker):
    maker.run("trust", "endorse", "a" * 64)
    code = {each["measurement"] for each in maker.report("trust", "list")["endorsements"]} - {"a" * 64}
    assert "--all-builds" in maker.run("trust", "revoke", min(code))
    assert "needs a measurement" in maker.refusal(2, "trust", "revoke", "b" * 64, "--all-builds")
    assert "still trusted" not in maker.run("trust", "revoke", min(code), "--all-builds")
    assert set(maker.report("trust", "revocations", "-o", "list")["measurements"]) == code and len(code) > 2


def test_sealing_warns_under_code_that_is_not_endorsed(maker):
    seal = ("seal", "weights", "zoo:mnist", "-o", "sealed")
    assert "warning" not in maker.attempt(*seal).stderr
    shutil.rmtree(maker.home / "updates")
    done = maker.attempt(*seal)
    assert done.returncode == 0 and "will not open once it is" in done.stderr


def test_the_fuse_is_only_for_production(machine):
    assert "development authority" in machine("new").refusal(2, "init", "--endorsed-only")
    assert not machine("new").home.exists()
    machine("new").run("init")
    machine("phone").run("init", "--request", "request", "--endorsed-only")
    machine("new").run("trust", "certify", "request", "-o", "answer")
    assert "development authority" in machine("phone").refusal(3, "trust", "add", "answer")
    assert "development authority" in machine("new").refusal(2, "init", "--endorsed-only")


@pytest.mark.slow
def test_after_an_update_the_older_release_opens_no_new_weights_and_then_does_not_boot(tmp_path, monkeypatch):
    maker, phone = Device(tmp_path / "maker"), Device(tmp_path / "phone")
    maker.run("init", "--production")
    phone.run("init", "--request", tmp_path / "request", "--recorder", "--endorsed-only")
    maker.run("trust", "certify", tmp_path / "request", "--recorder", "-o", tmp_path / "answer")
    phone.run("trust", "add", tmp_path / "answer")
    old = phone.report("attest")["measurement"]
    phone.run("seal", "weights", "zoo:mnist", "-o", "before")
    expected = phone.outputs("run", "before", feeds=FEEDS)
    with monkeypatch.context() as updated:
        updated.setenv("PYTHONPATH", next_release(tmp_path / "next"))
        assert "boots only endorsed code" in phone.refusal(3, "attest")
        maker.run("trust", "endorse", "-o", tmp_path / "update")
        phone.run("trust", "add", tmp_path / "update")
        phone.run("seal", "weights", "zoo:mnist", "-o", "after")
        for file in ("before", "after"):
            np.testing.assert_equal(phone.outputs("run", file, feeds=FEEDS), expected)
    np.testing.assert_equal(phone.outputs("run", "before", feeds=FEEDS), expected)
    assert "sealed by code of generation 2" in phone.refusal(
        3, "run", "after", "--input", "in.npz", "-o", "o.npz"
    )
    maker.run("trust", "revoke", old)
    maker.run("trust", "revocations", "-o", tmp_path / "list")
    phone.run("trust", "add", tmp_path / "list")
    assert f"{old} is revoked" in phone.refusal(3, "run", "before", "--input", "in.npz", "-o", "o.npz")
