"""Entity Attestation Tokens, before a stock JOSE library and before `grt attest --verify`."""

import base64
import hashlib
import json

import jwt
import numpy as np
import pytest
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from hypothesis import given, settings
from hypothesis import strategies as st

import grt
from client_tee.protocol.commands import Attest, Bytes
from grt.home.folder import Home
from grt.tee import attestation_report
from grt.tee.client import Tee
from grt_trust.attestation_token import sign_token
from grt_trust.boot.certificates import Role
from grt_trust.boot.dice import BootMode
from grt_trust.boot.keys import derive_key
from grt_trust.release import VERSION
from grt_trust.signed_file import sign
from grt_trust.signed_report import REPORT
from support.commands import Device
from support.manual import blocks
from support.parties import booted, trust
from support.paths import ROOT

NONCE = "5f1c9e07"


@pytest.fixture(scope="module")
def prover(tmp_path_factory):
    device = Device(tmp_path_factory.mktemp("prover"))
    device.facts = device.report("attest", "--format", "eat", "--nonce", NONCE, "-o", "token")
    device.token = (device.folder / "token").read_text()
    device.signer = booted(device.home, "device").leaf(Role.DEVICE_REPORTS)
    return device


def verify(home, token, nonce=NONCE):
    return attestation_report.verify(Home(home), token.encode(), nonce)


def base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def parts(token):
    return jwt.get_unverified_header(token), jwt.decode(token, options={"verify_signature": False})


def test_pyjwt_verifies_a_token_up_to_the_exported_root_as_the_manual_shows(prover, tmp_path):
    exec(next(code for _, code in blocks(ROOT / "docs/formats.md") if "jwt" in code), manual := {})
    root, facts = prover.run("trust", "export").encode(), prover.facts

    def claims_of(token=prover.token, root=root, nonce=NONCE):
        return manual["claims_of"](token, root, nonce, facts["measurement"])

    claims, (header, _) = claims_of(), parts(prover.token)
    for name in ("device", "authority", "sku", "engine", "policy", "confinement"):
        assert claims[f"grt_{name}"] == facts[name]
    assert claims["grt_platform"] == "process"
    key = x509.load_pem_x509_certificate((prover.home / "device/device.pem").read_bytes()).public_key()
    assert claims["ueid"] == base64url(b"\1" + hashlib.sha256(key.public_bytes_raw()).digest())
    assert claims["oemid"] == base64url(bytes.fromhex(facts["authority"][:32]))
    assert (claims["oemboot"], claims["swversion"], header["typ"]) == (True, [VERSION], "eat+jwt")
    layers = b"".join(bytes.fromhex(claims["submods"][name]["grt_hash"]) for name in ("boot", "tee"))
    assert hashlib.sha256(b"device\0" + layers).hexdigest() == facts["measurement"]

    measured = claims["submods"]["tee"]["submods"]
    assert measured["numpy"]["swversion"] == [np.__version__]
    assert {name: part["grt_hash"] for name, part in measured.items()} == {
        part["name"]: part["digest"] for part in facts["parts"] if part["name"] != "boot"
    }

    head, _, signature = prover.token.split(".")
    altered = base64url(json.dumps(claims | {"grt_engine": "cuda"}).encode())
    with pytest.raises(jwt.InvalidSignatureError):
        claims_of(f"{head}.{altered}.{signature}")
    with pytest.raises(ValueError, match="stale"):
        claims_of(nonce="another one")
    Home(tmp_path / "other").ensure()
    with pytest.raises((ValueError, InvalidSignature)):
        claims_of(root=(tmp_path / "other/root.pem").read_bytes())


def test_the_command_verifies_a_token_only_fresh_and_trusted(prover, tmp_path):
    Home((verifier := Device(tmp_path)).home).ensure()
    with pytest.raises(grt.TrustError, match="unknown authority"):
        verify(verifier.home, prover.token)
    trust(verifier.home, prover.home)
    (tmp_path / "token").write_text(prover.token + "\r\n", encoding="utf-16")
    words = "attest", "--verify", "token", "--nonce"
    assert verifier.report(*words, NONCE)["device"] == prover.facts["device"]
    assert "another nonce" in verifier.refusal(3, *words, "another one")
    assert verify(verifier.home, json.dumps(prover.facts))["engine"] == prover.facts["engine"]
    with pytest.raises(grt.TrustError, match="its engine differs"):
        verify(verifier.home, json.dumps(prover.facts | {"engine": "cuda"}))
    verifier.run("trust", "revoke", prover.facts["device"])
    with pytest.raises(grt.TrustError, match="revoked"):
        verify(verifier.home, prover.token)


@pytest.mark.parametrize(
    "lie",
    [
        {"grt_measurement": "0" * 64},
        {"grt_confinement": ["landlock"]},
        {"oemboot": 1},
        {"ueid": None},
        {"grt_unheard_of": True},
    ],
)
def test_claims_that_disagree_with_the_chain_are_refused(prover, lie):
    header, claims = parts(sign_token(NONCE, prover.signer))
    assert verify(prover.home, jwt.encode(claims, prover.signer.key, "EdDSA", header))["version"] == "1.2"
    with pytest.raises(grt.TrustError, match=f"{min(lie)}' disagrees with its certificates"):
        verify(prover.home, jwt.encode(claims | lie, prover.signer.key, "EdDSA", header))


def test_only_grts_header_profile_key_and_mode_pass(prover):
    header, claims = parts(sign_token(NONCE, prover.signer))
    key = prover.signer.key
    debugging = sign_token(
        NONCE, booted(prover.home, "device", mode=BootMode.DEBUG).leaf(Role.DEVICE_REPORTS)
    )
    assert parts(debugging)[1]["dbgstat"] == "enabled"
    for token, cause in (
        (jwt.encode(claims, None, "none", header | {"alg": "none"}), "`alg` cannot be 'none'"),
        (
            jwt.encode(claims, key.public_key().public_bytes_raw(), "HS256", header | {"alg": "HS256"}),
            "`alg`",
        ),
        (jwt.encode(claims, key, "EdDSA", header | {"typ": "JWT"}), "`typ`"),
        (jwt.encode(claims, key, "EdDSA", header | {"kid": "mine"}), "unknown field"),
        (jwt.encode(claims, key, "EdDSA", header | {"x5c": []}), "unreadable"),
        (jwt.encode(claims, key, "EdDSA", header | {"x5c": header["x5c"][:3]}), "3 certificates"),
        (jwt.encode(claims, derive_key(bytes(32)), "EdDSA", header), "signature does not match"),
        (sign_token(NONCE, booted(prover.home, "device").leaf(Role.DEVICE_TLS)), "another purpose"),
        (debugging, "debug mode"),
    ):
        with pytest.raises(grt.TrustError, match=cause):
            verify(prover.home, token)
    with pytest.raises(grt.InputError, match="upgrade grt"):
        verify(prover.home, jwt.encode(claims | {"eat_profile": "urn:next"}, key, "EdDSA", header))


def test_a_token_and_a_report_do_not_pass_for_each_other(prover):
    report = sign(REPORT, NONCE.encode(), prover.signer)
    token = sign_token(NONCE, prover.signer)
    signed, _, signature = token.rpartition(".")

    def as_report(evidence):
        return json.dumps({"evidence": base64.b64encode(evidence).decode()})

    assert verify(prover.home, as_report(report)) == verify(prover.home, token)
    with pytest.raises(grt.TrustError, match="signature does not match"):
        verify(prover.home, f"{signed}.{base64url(report[-64:])}")
    with pytest.raises(grt.InputError, match="not a grt report"):
        verify(prover.home, as_report(signed.encode() + base64.urlsafe_b64decode(signature + "==")))


def test_the_tee_holds_a_nonce_to_the_rfcs_limits(prover):
    with Tee(Home(prover.home)) as tee:
        for length in (7, 89):
            with pytest.raises(grt.InputError, match="8 to 88"):
                tee.invoke(Attest("n" * length, as_token=True), Bytes)
        nonce = '"\\' * 44
        token = tee.invoke(Attest(nonce, as_token=True), Bytes).data.decode()
    assert verify(prover.home, token, nonce)["nonce"] == nonce


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data())
def test_no_changed_or_cut_token_passes(prover, data):
    token = prover.token
    at = data.draw(st.integers(0, len(token) - 1) | st.just(len(token) - 1))
    letter = data.draw(st.sampled_from("AB_.=é").filter(token[at].__ne__))
    for changed in (token[:at] + letter + token[at + 1 :], token[:at]):
        with pytest.raises(grt.Error):
            verify(prover.home, changed)
