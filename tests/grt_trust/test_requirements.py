"""A policy can require confinement, an engine and a platform."""

import re

import pytest

from grt.tee import platforms
from grt_trust.attestation import requirements
from grt_trust.attestation.policy import TEMPLATE, load_policy, parse_policy
from grt_trust.errors import Malformed, Refused
from grt_trust.identity import DeviceIdentity
from grt_trust.signed_report import verify_report
from simgpu.engine.config import NAMES
from support.parties import edit_policy

CASES = [
    (
        'confinement = ["Landlock", "seccomp"]',
        {"confine": lambda: ("not-dumpable", "landlock", "seccomp")},
        {"confine": lambda: ("not-dumpable", "seccomp")},
        "runs without landlock, which the policy requires",
    ),
    (
        'engines = ["CPU", "numpy"]',
        {"engine": "cpu"},
        {"engine": "cuda"},
        "engine cuda.* requires cpu or numpy",
    ),
    ('platforms = ["process"]', {}, {"platform": "optee"}, "platform optee.* requires process"),
    ('platforms = ["optee"]', {"platform": "optee"}, {}, "platform process.* requires optee"),
]


def require(home, section, line):
    edit_policy(home, f"\n[{section}]", f"\n[{section}]\n{line}\n")


@pytest.mark.parametrize(("line", "good", "bad", "cause"), CASES)
def test_a_peer_that_lacks_what_is_required_is_refused(home, line, good, bad, cause):
    honest, lacking = (DeviceIdentity.load(home, **options).report("n") for options in (good, bad))
    before = load_policy(home)
    assert verify_report(lacking, "n", before)
    require(home, "devices", line)
    policy = load_policy(home)
    assert verify_report(honest, "n", policy) and policy.digest != before.digest
    with pytest.raises(Refused, match=cause):
        verify_report(lacking, "n", policy)


@pytest.mark.parametrize(("line", "good", "bad", "cause"), CASES[:2])
def test_the_homes_own_tee_does_not_start_without_it(home, line, good, bad, cause):
    assert DeviceIdentity.load(home, **bad)
    require(home, "this_device", line)
    assert DeviceIdentity.load(home, **good)
    with pytest.raises(Refused, match=cause):
        DeviceIdentity.load(home, **bad)


@pytest.mark.parametrize(
    ("section", "line", "cause"),
    [
        (
            "devices",
            'confinement = ["secomp"]',
            "'secomp' in `devices.confinement` is not one of not-dumpable",
        ),
        ("devices", "engines = []", "would accept nothing"),
        ("devices", 'engine = ["cpu"]', "there is no key `engine`"),
        ("this_device", 'platforms = "optee"', "this_device.platforms"),
        ("recorders", 'engines = ["cpu"]', "there is no key `engines`"),
        ("devices", "max_revocation_age_days_at_replay = 1", "there is no key"),
        *(
            ("devices", f"max_revocation_age_days = {days}", "max_revocation_age_days")
            for days in ("0", "nan", '"7d"')
        ),
    ],
)
def test_a_wrong_requirement_is_named(home, section, line, cause):
    require(home, section, line)
    with pytest.raises(Malformed, match=cause):
        load_policy(home)


def test_the_templates_examples_are_valid(home):
    policy = parse_policy(home, re.sub(r"(?m)^# (\w+ = )", r"\1", TEMPLATE).encode())
    assert all(policy.this_device) and policy.devices.max_revocation_age_days


def test_a_policy_knows_every_engine_and_platform():
    assert (requirements.ENGINES, requirements.PLATFORMS) == (NAMES, platforms.PLATFORMS)
