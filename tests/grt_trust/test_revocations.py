"""Signed lists of revocations: who takes them, whom they bind, and how old they may be."""

import contextlib
import json
import time

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpushim.websocket import MAX_MESSAGE_SIZE
from grt.errors import InputError, TrustError
from grt.home import revocation_lists
from grt.home.folder import Home
from grt.home.policy_editor import revoke
from grt_trust.attestation import revocations
from grt_trust.attestation.appraisal import Occasion, appraise
from grt_trust.attestation.authority import issue_revocations, load_authority
from grt_trust.attestation.policy import load_policy
from grt_trust.boot.certificates import Role, subject_id
from grt_trust.errors import Malformed, Refused
from support.parties import booted, edit_policy, trust

DAY = 86_400


def judge(verifier, signer, occasion=Occasion.LIVE):
    chain = booted(signer, "recorder").leaf(Role.RECORDER_SIGNING).chain
    return appraise(chain, Role.RECORDER_SIGNING, load_policy(verifier), occasion)


def issued(maker, *entries, **changes):
    for entry in entries:
        revoke(Home(maker), entry, is_key=True)
    listed = msgspec.structs.replace(issue_revocations(maker)[0], **changes)
    return listed.signed_by(load_authority(maker).key).encode()


def install(home, data):
    return revocation_lists.install(Home(home), data)[1]


@pytest.fixture
def verifier(home, new_home):
    trust(verifier := new_home(), home)
    return verifier


@pytest.mark.parametrize("occasion", Occasion)
@pytest.mark.parametrize("field", ["id", "measurement", "authority"])
def test_a_list_revokes_at_a_third_party(home, verifier, new_home, authority, field, occasion):
    recorder = new_home(maker=authority)
    claims = judge(verifier, recorder, occasion)
    assert install(verifier, issued(home, "0" * 40, "0" * 64))
    assert judge(verifier, recorder, occasion) == claims
    assert install(verifier, issued(home, getattr(claims, field)))
    with pytest.raises(Refused, match=f"{getattr(claims, field)} is revoked by list 2"):
        judge(verifier, recorder, occasion)


def test_a_list_binds_only_its_own_authoritys_subjects(home, verifier, new_home, authority):
    own, other = new_home(maker=authority), new_home()
    trust(verifier, other)
    claims = judge(verifier, other)
    install(verifier, issued(home, claims.id, claims.measurement, claims.authority))
    assert judge(verifier, other) == claims
    with pytest.raises(Refused, match="is revoked"):  # It runs the same code.
        judge(verifier, own)


def test_an_older_list_never_replaces_a_newer(home, verifier):
    first, second = issued(home), issued(home, "a" * 40)
    assert install(verifier, first) and install(verifier, second) and not install(verifier, second)
    for wrong, cause in ((first, "older than"), (issued(home, number=2, ids=()), "not the same as")):
        with pytest.raises(TrustError, match=f"{cause} list 2"):
            install(verifier, wrong)
        with pytest.raises(Refused, match=cause):
            load_policy(verifier).with_revocations(wrong)
    root = subject_id(load_authority(home).certificate)
    revoke(Home(verifier), root)  # Nor does trusting the authority anew open a way back.
    trust(verifier, home)
    assert load_policy(verifier).revocations_by(root).ids == ("a" * 40,)


def test_a_later_list_can_lift_a_revocation(home, verifier):
    name = judge(verifier, home).id
    install(verifier, issued(home, name))
    edit_policy(home, f'"{name}"', "")
    with pytest.raises(Refused, match="is revoked"):
        judge(verifier, home)
    install(verifier, issued(home))
    assert judge(verifier, home).id == name


def test_only_a_trusted_authoritys_unaltered_list_installs(home, verifier, new_home):
    honest, stranger = json.loads(issued(home, "a" * 40)), new_home()
    with pytest.raises(TrustError, match="not trusted here"):
        install(verifier, issued(stranger))
    with pytest.raises(TrustError, match="altered"):
        install(verifier, issued(stranger, authority=honest["authority"]))
    for change in ({"ids": []}, {"number": 9}, {"issued": 1}, {"measurements": ["b" * 64]}):
        with pytest.raises(TrustError, match="altered"):
            install(verifier, json.dumps(honest | change).encode())
    with pytest.raises(InputError, match="later release"):
        install(verifier, json.dumps(honest | {"version": 2}).encode())
    assert not load_policy(verifier).revocations
    digest = load_policy(verifier).digest
    assert install(
        verifier, json.dumps(honest, indent=4, sort_keys=True).replace("\n", "\r\n").encode("utf-16")
    )
    assert load_policy(verifier).digest == digest


def test_a_damaged_list_is_an_error_and_never_an_empty_one(home, verifier):
    install(verifier, data := issued(home, "a" * 40))
    (stored,) = verifier.glob("hardware/revocations/*")
    stored.write_bytes(stored.read_bytes().replace(b"a" * 40, b"b" * 40))
    with pytest.raises(Malformed, match="is damaged; delete it"):
        load_policy(verifier)
    stored.unlink()
    assert install(verifier, data)


@settings(max_examples=150, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_no_edit_makes_a_list_say_something_else(home, authority, data):
    honest = revocations.Revocations(1, subject_id(authority.certificate), 7, 10**9, ("a" * 40,), ("b" * 64,))
    honest = honest.signed_by(authority.key)
    text = honest.encode()
    at = data.draw(st.integers(0, len(text)))
    edited = text[:at] + data.draw(st.binary(max_size=3)) + text[at + data.draw(st.integers(0, 3)) :]
    with contextlib.suppress(Malformed, Refused):
        assert revocations.open_revocations(edited, [authority.certificate]) == honest


def test_the_longest_list_fits_one_message_and_a_longer_one_is_not_signed(home, verifier):
    def quoted(count, digits):
        return ",".join(f'"{number:0{digits}x}"' for number in range(count))

    edit_policy(home, "devices = []", f"devices = [{quoted(revocations.MAX_IDS, 40)}]")
    edit_policy(home, "measurements = []", f"measurements = [{quoted(revocations.MAX_MEASUREMENTS, 64)}]")
    longest = issue_revocations(home)[0]
    assert len(longest.canonical()) < MAX_MESSAGE_SIZE and install(verifier, longest.encode())
    edit_policy(home, "keys = []", f'keys = ["{"f" * 40}"]')
    with pytest.raises(Malformed, match="holds up to 20,000 ids"):
        issue_revocations(home)


@pytest.mark.parametrize(
    ("key", "occasions"),
    [
        ("max_revocation_age_days", {Occasion.LIVE, Occasion.KEPT}),
        ("max_revocation_age_days_at_replay", {Occasion.REPLAY}),
    ],
)
def test_a_policy_can_require_a_recent_list(home, verifier, key, occasions):
    def refused(cause):
        for occasion in Occasion:
            with pytest.raises(Refused, match=cause) if occasion in occasions else contextlib.nullcontext():
                judge(verifier, home, occasion)

    edit_policy(verifier, "\n[recorders]", f"\n[recorders]\n{key} = 7\n")
    refused("none are installed")
    now = int(time.time())
    install(verifier, issued(home, issued=now - 7 * DAY - 60))
    refused("at most 7 days' age, and list 1 is of")
    install(verifier, issued(home, issued=now + 2 * DAY))
    refused("check both clocks")
    install(verifier, issued(home, issued=now - 7 * DAY + 600))
    assert all(judge(verifier, home, occasion) for occasion in Occasion)
