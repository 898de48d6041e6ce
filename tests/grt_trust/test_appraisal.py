"""Chains that are validly signed, but not what the policy asks for. Each stands beside its honest twin."""

from dataclasses import replace
from datetime import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from grt_trust.attestation.appraisal import appraise
from grt_trust.attestation.authority import load_authority, sign_endorsement
from grt_trust.attestation.policy import Policy, load_policy
from grt_trust.boot import dice
from grt_trust.boot.certificates import Credential, Role, issue, subject_id
from grt_trust.boot.dice import BootMode, Cdis
from grt_trust.boot.measured_boot import BootResult
from grt_trust.boot.measurement import measure
from grt_trust.errors import Refused
from support.parties import booted, fused

ROLES = {"device": Role.DEVICE_TLS, "recorder": Role.RECORDER_SIGNING}


@pytest.fixture(params=ROLES)
def party(request):
    return request.param


@pytest.fixture
def judge(home, party):
    def judge(boot, denied=None, **peers):
        rules = replace(load_policy(home).peers(party), **peers)
        return appraise(boot.leaf(ROLES[party]).chain, ROLES[party], Policy(rules, rules, **(denied or {})))

    return judge


def layers_of(boot):
    """What each layer's certificate says, the boot layer's first."""
    found = (link.extensions.get_extension_for_oid(dice.OID) for link in reversed(boot.layer.chain[:-1]))
    return [dice.parse(extension.value.value) for extension in found]


def rebuilt(home, party, layers):
    """A chain beneath the real fused key. A layer is its inputs, or the raw extension, or None for none."""
    credential, cdis = fused(home, party), Cdis(bytes(32), bytes(32))
    for number, layer in enumerate(layers):
        cdis = Cdis(bytes([number]) * 32, cdis.sealing)
        if isinstance(layer, dice.DiceInputs):
            credential = dice.certify(credential, cdis, layer)
        else:
            raw = (
                [x509.Extension(dice.OID, False, x509.UnrecognizedExtension(dice.OID, layer))]
                if layer
                else []
            )
            credential = issue(Role.LAYER, Ed25519PrivateKey.generate(), credential, raw)
    return BootResult(credential, cdis, booted(home, party).endorsement)


def test_an_honest_boot_is_accepted_for_what_it_is(home, party, judge, authority):
    claims = judge(booted(home, party))
    assert claims.id == subject_id(fused(home, party).certificate)
    assert (claims.authority, claims.development) == (subject_id(authority.certificate), True)
    assert (claims.measurement, claims.endorsed) == (measure(party).measurement, True)


def test_a_foreign_authority_is_refused_even_under_a_trusted_name(home, party, judge, authority, new_home):
    with pytest.raises(Refused, match="unknown authority"):
        judge(booted(new_home(), party))
    honest = booted(home, party)
    impostor = Credential(Ed25519PrivateKey.generate(), authority.chain)
    forged = issue(Role[party.upper()], fused(home, party).key, impostor)
    with pytest.raises(Refused, match="unknown authority"):
        judge(
            replace(
                honest, layer=Credential(honest.layer.key, (*honest.layer.chain[:-1], forged.certificate))
            )
        )


def test_one_machine_cannot_pass_for_another_of_the_same_maker(home, party, judge, authority, new_home):
    sibling = booted(new_home(maker=authority), party)
    assert judge(sibling).id != judge(booted(home, party)).id
    chain = (*sibling.layer.chain[:-1], fused(home, party).certificate)
    with pytest.raises(Refused, match="not signed by the next"):
        judge(replace(sibling, layer=Credential(sibling.layer.key, chain)))


@pytest.mark.parametrize("layer", [0, 1], ids=["boot", "main"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda inputs: None, "missing or unreadable"),
        (lambda inputs: b"\x30\x03\xa0\x01\x04", "missing or unreadable"),
        (lambda inputs: inputs._replace(code=inputs.code[:-1]), "missing or unreadable"),
        (lambda inputs: inputs._replace(code=bytes(64)), "no update certificate"),
        (lambda inputs: inputs._replace(mode=BootMode.DEBUG), "debug mode"),
        (lambda inputs: inputs._replace(mode=BootMode.UNCONFIGURED), "unconfigured mode"),
        (lambda inputs: inputs._replace(mode=BootMode.RECOVERY), "recovery mode"),
    ],
)
def test_every_layer_is_examined(home, party, judge, layer, change, cause):
    layers = layers_of(booted(home, party))
    assert judge(rebuilt(home, party, layers)).endorsed
    layers[layer] = change(layers[layer])
    with pytest.raises(Refused, match=cause):
        judge(rebuilt(home, party, layers))


def test_other_code_cannot_certify_the_right_code_beneath_itself(home, party, judge):
    boot, main = layers_of(booted(home, party))
    for layers in ([boot, main._replace(code=bytes(64)), main], [main]):
        with pytest.raises(Refused, match="a measured boot gives 4"):
            judge(rebuilt(home, party, layers))


def test_an_update_needs_its_own_authoritys_certificate(home, party, judge, authority, new_home):
    code = measure(party)._replace(main=bytes(64))
    updated, outsider = booted(home, party, code), load_authority(new_home())
    roots = (authority.certificate, outsider.certificate)
    assert judge(replace(updated, endorsement=sign_endorsement(authority, (code.measurement,)).encode()))
    older = booted(home, party).endorsement
    stretched = older.replace(measure(party).measurement.encode(), code.measurement.encode())
    for wrong in (None, b"{", older, stretched, sign_endorsement(outsider, (code.measurement,)).encode()):
        with pytest.raises(Refused, match="grt trust endorse"):
            judge(replace(updated, endorsement=wrong), roots=roots)


def test_listed_measurements_need_no_endorsement_and_admit_no_other(home, party, judge):
    code = measure(party)._replace(main=bytes(64))
    listed = frozenset({code.measurement})
    assert not judge(booted(home, party, code), measurements=listed).endorsed
    for measurements in (listed, frozenset()):
        with pytest.raises(Refused, match="not among the accepted"):
            judge(booted(home, party), measurements=measurements)


@pytest.mark.parametrize(("enough", "too_much"), [("1.10", "1.10.1"), ("1.9.9", "1.11"), ("1.10.0", "2")])
def test_a_version_below_the_minimum_is_refused(home, party, judge, enough, too_much):
    boot = booted(home, party, version="1.10")
    assert judge(boot, minimum_version=enough)
    with pytest.raises(Refused, match="below the minimum"):
        judge(boot, minimum_version=too_much)


def test_any_denied_key_or_measurement_is_refused(home, party, judge):
    boot = booted(home, party)
    claims = judge(boot, {"denied_ids": {"0" * 40}, "denied_measurements": {"0" * 64}})
    assert len(set(claims.keys)) == 5
    for denied in (
        *({"denied_ids": {key}} for key in claims.keys),
        {"denied_measurements": {claims.measurement}},
    ):
        with pytest.raises(Refused, match="is revoked"):
            judge(boot, denied, measurements={claims.measurement})


@pytest.mark.parametrize("years", [(2001, 2002), (9001, 9002)])
def test_both_ends_of_validity_count(home, party, judge, authority, redate, years):
    boot, dates = booted(home, party), [datetime(year, 1, 1) for year in years]
    stale_root = redate(authority, authority, *dates).certificate
    assert judge(boot, roots=(stale_root, authority.certificate))
    with pytest.raises(Refused, match="expired or is not valid yet"):
        judge(boot, roots=(stale_root,))
    chain = (*boot.layer.chain[:-1], redate(fused(home, party), authority, *dates).certificate)
    with pytest.raises(Refused, match="expired or is not valid yet"):
        judge(replace(boot, layer=Credential(boot.layer.key, chain)))


@pytest.mark.parametrize("change", ["another serial number", "another extension", "reordered extensions"])
def test_a_certificate_in_another_form_than_grts_is_refused(home, party, judge, authority, change):
    boot, old = booted(home, party), fused(home, party).certificate

    def reissued(serial=old.serial_number, extensions=tuple(old.extensions)):
        dates = old.not_valid_before_utc.replace(tzinfo=None), old.not_valid_after_utc.replace(tzinfo=None)
        builder = x509.CertificateBuilder(
            old.issuer, old.subject, old.public_key(), serial, *dates, list(extensions)
        )
        chain = (*boot.layer.chain[:-1], builder.sign(authority.key, None))
        return replace(boot, layer=Credential(boot.layer.key, chain))

    extra = x509.Extension(x509.OCSPNoCheck.oid, False, x509.OCSPNoCheck())
    changes = {
        "another serial number": {"serial": 1},
        "another extension": {"extensions": (*old.extensions, extra)},
        "reordered extensions": {"extensions": list(old.extensions)[::-1]},
    }
    assert judge(reissued())
    with pytest.raises(Refused, match="not in the form that grt issues"):
        judge(reissued(**changes[change]))
