import codecs
import contextlib
import re
from datetime import datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from grt.errors import InputError, TrustError
from grt.home.folder import Home
from grt.home.policy_editor import add_root, revoke
from grt_trust.attestation.policy import TEMPLATE, load_policy, parse_policy
from grt_trust.boot.certificates import subject_id
from grt_trust.errors import Malformed, Refused
from support.parties import edit_policy, trust

STRICT = (
    TEMPLATE.replace("devices = []", f'devices = ["{"A" * 40}"]')
    .replace('"0"', '"0.1"')
    .replace('["endorsed"]', f'["{"b" * 64}"]')
)


def test_it_reads_the_same_however_it_was_saved(home):
    policy = parse_policy(home, STRICT.encode())
    assert policy.denied_ids == {"a" * 40}
    windows = STRICT.replace("\n", "\r\n")
    for data in (codecs.BOM_UTF8 + STRICT.encode(), windows.encode(), windows.encode("utf-16")):
        assert parse_policy(home, data) == policy
    assert policy.digest != load_policy(home).digest


def test_a_misspelt_or_missing_key_is_an_error(home):
    keys = list(re.finditer(r"(?m)^\[?(\w+)", STRICT))
    assert len(keys) == 15
    for key in keys:
        misspelt = STRICT[: key.end()] + "s" + STRICT[key.end() :]
        with pytest.raises(Malformed, match=f"there is no key `{key[1]}s`"):
            parse_policy(home, misspelt.encode())
        if key[1] != "this_device":  # It is optional, and empty.
            with pytest.raises(Malformed, match="not a valid policy"):
                parse_policy(home, (STRICT[: key.start()] + "#" + STRICT[key.start() :]).encode())


def test_a_cut_file_is_an_error(home):
    for kept in range(len(STRICT.rstrip())):
        with pytest.raises(Malformed):
            parse_policy(home, STRICT[:kept].encode())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("devices = []", 'devices = ["abc"]', "'abc' in `denied.devices` is not an id"),
        ("keys = []", f'keys = "{"a" * 40}"', "denied.keys"),
        ("measurements = []", 'measurements = ["endorsed"]', "denied.measurements"),
        ('["endorsed"]', '["any"]', "devices.measurements"),
        ('"0"', "0.1", "devices.minimum_version"),
        ('"0"', '"v1"', "a version like"),
        ('["root.pem"]', '["gone.pem"]', "'gone.pem' in `devices.roots`"),
        ('["root.pem"]', '["device/device.pem"]', "not signed by its own key"),
        ("format = 2", "format = 3", "later release"),
        ("keys = []", "keys = []\nkeys = []", "line"),
        ("keys = []", "keys =\xa0[]", r"line 7.* in 'keys =\\xa0\[\]"),
        ("keys = []", "keys = " + "[" * 5000, "not a valid policy"),
    ],
)
def test_a_wrong_value_is_named(home, old, new, cause):
    edit_policy(home, old, new)
    with pytest.raises(Malformed, match=cause):
        load_policy(home)


def test_a_missing_file_is_no_default_policy(home):
    (home / "policy.toml").unlink()
    with pytest.raises(Malformed, match="is missing"):
        load_policy(home)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, len(STRICT)), st.integers(0, 8), st.binary(max_size=8))
def test_any_edit_gives_a_policy_or_a_clear_error(home, at, removed, inserted):
    data = STRICT.encode()
    with contextlib.suppress(Malformed):
        assert parse_policy(home, data[:at] + inserted + data[at + removed :]).digest


def test_an_older_deny_list_is_refused(home):
    before = (home / "policy.toml").read_text()
    revoke(Home(home), "A" * 40)
    assert load_policy(home).denied_ids == {"a" * 40}
    (home / "policy.toml").write_text(before)
    with pytest.raises(Refused, match="has seen revision 2"):
        load_policy(home)
    edit_policy(home, "revision = 1", "revision = 3")
    assert not load_policy(home).denied_ids


def test_edits_keep_the_owners_comments(home, new_home):
    edit_policy(home, "keys = []", "keys = [\n  # the laptop that was lost\n]")
    other = new_home()
    trust(home, other)
    for identifier, is_key in (("1" * 40, False), ("2" * 40, True), ("3" * 40, True), ("4" * 64, False)):
        revoke(Home(home), identifier, is_key)
    assert "# the laptop that was lost" in (home / "policy.toml").read_text()
    policy = load_policy(home)
    assert (policy.denied_ids, policy.denied_measurements) == ({c * 40 for c in "123"}, {"4" * 64})
    assert policy.devices.roots[1:] == load_policy(other).devices.roots


def test_a_root_is_added_once_however_it_was_saved(home, new_home):
    text = (new_home() / "root.pem").read_text()
    windows = text.replace("\n", "\r\n")
    for pem in (text.encode(), codecs.BOM_UTF8 + windows.encode(), windows.encode("utf-16")):
        add_root(Home(home), pem, ["recorders"])
    trust(home, home)
    policy = load_policy(home)
    assert (len(policy.devices.roots), len(policy.recorders.roots), policy.revision) == (1, 2, 2)


def test_a_revoked_authority_returns_unless_its_key_is_denied(home, new_home):
    other = new_home()
    identifier = subject_id(load_policy(other).devices.roots[0])
    for is_key in (False, True):
        trust(home, other)
        assert revoke(Home(home), identifier, is_key) == "authority"
        assert load_policy(home).devices == load_policy(home).recorders
        assert len(load_policy(home).devices.roots) == 1
    with pytest.raises(TrustError, match="is denied"):
        trust(home, other)


def test_only_one_current_root_can_be_added(home, new_home, authority, redate):
    expired = redate(authority, authority, datetime(2001, 1, 1), datetime(2002, 1, 1))
    causes = {
        b"": "no Ed25519 certificate",
        b"\xff\xfe\xff": "no Ed25519 certificate",
        authority.key_pem: "no Ed25519 certificate",
        authority.certificate_pem * 2: "2 certificates",
        (home / "device/device.pem").read_bytes(): "not signed by its own key",
        expired.certificate_pem: "expired",
    }
    other = new_home()
    for pem, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            add_root(Home(other), pem)
    assert (other / "policy.toml").read_text() == TEMPLATE
