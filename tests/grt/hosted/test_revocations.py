"""Revocation and expiry among a real host, its recorder, the model's owner and a user."""

import asyncio
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import msgspec
import numpy as np
import pytest

from grt.errors import TrustError
from grt.home.folder import Home
from grt.home.policy_editor import revoke
from grt.hosted import releases
from grt.hosted.errors import NotReleased
from grt.sealed.model_file import HostedFile
from grt_trust.attestation.appraisal import require_recent_revocations
from grt_trust.errors import Malformed, Refused
from grt_trust.jobs import documents
from grt_trust.jobs.hosting import HostingManifest, RecorderPolicy
from support.authorities import Authority, install, recorder_id, require
from support.commands import WAIT_SECONDS, wait_until
from support.host_operator import hosting, until
from support.hosted_sessions import Hosted, parsed
from support.hosting import UNCONFINED, Parties
from support.parties import edit_policy, trust
from support.service import recorder

MODEL = parsed("double (float[2] x) => (float[2] y) <float[2] w = {2, 2}> { y = Mul(x, w) }")
X = np.float32([1, 2])
WEEK = "max_revocation_age_days = 7"

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::grt.hosted.releaser.ExposedToHost")


class World(Parties):
    """The maker has certified the host and the recorder, and each party has an authority of its own."""

    def __init__(self, folder):
        self.maker = Authority(folder / "maker")
        self.maker.machine(folder / "host")
        self.cloud = self.maker.machine(folder / "cloud", recorder=True)
        super().__init__(folder)
        self.alice, self.owners = self.devices["alice"], self.devices["owner"]
        self.sealed = folder / "model.sealed"
        self.owner.seal_model(MODEL, self.sealed, hide_architecture=True)
        self.options = {"home": self.owners.home, "listener": releases.ReleaseListener()}

    @contextlib.contextmanager
    def running(self, release=True):
        with (
            recorder(self.cloud) as self.recorder,
            hosting(self.host, self.sealed, server=self.recorder.url) as host,
        ):
            self.url = host.url
            if release:
                self.admit()
            yield host

    def admit(self):
        return releases.release(
            self.url, self.sealed, ["alice", "bob"], allow_unconfined=True, **self.options
        )

    def status(self):
        return releases.status(self.url, self.sealed, allow_unconfined=True, **self.options)

    def session(self, name="alice"):
        return Hosted(self, self.url, self.sealed, None).session(name)


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def assert_served(session):
    assert session.run(None, {"x": X})[0].tolist() == [2, 4]


def test_a_host_hands_on_its_recorders_list_and_its_own_and_drops_a_revoked_recorder(world):
    first = install(world.cloud, world.maker.sign())
    for section in ("devices", "recorders"):
        require(world.alice, section, WEEK)
    with world.running() as host, world.session() as session:
        assert_served(session)
        assert world.maker.list_in(world.host) == world.maker.list_in(world.alice) == first

        harmless = install(world.host, world.maker.sign("0" * 40))
        wait_until(lambda: world.maker.list_in(world.alice) == harmless)
        assert_served(session)
        assert host.metric("grt_host_connections_admitted") == 1 and not host.ended("dismissed")

        revoking = install(world.host, world.maker.sign(signer := recorder_id(world.cloud)))
        host.logged("the model was not loaded")
        cause = f"its id {signer} is revoked by list {revoking.number}"
        with pytest.raises(NotReleased, match=f"because of its recorder: {cause}"):
            assert_served(session)
        assert world.maker.list_in(world.alice) == revoking and world.recorder.count("signed") == 1
        assert cause in world.status().warnings[0]
        with pytest.raises(TrustError, match=cause):
            world.admit()

        install(world.host, world.maker.sign())
        assert world.admit().phase == "ready" and not world.status().warnings
        assert_served(session)


@slow
def test_a_host_records_anew_by_itself_if_its_recorder_has_been_replaced(world):
    successor = world.maker.machine(world.folder / "successor", recorder=True)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        with recorder(world.cloud) as first:
            world.url = stack.enter_context(hosting(world.host, world.sealed, server=first.url)).url
            device = world.admit().tee.id
        watch = threads.submit(releases.watch, world.url, world.sealed, device, 1, **world.options)
        try:
            with recorder(successor, "--port", first.port), world.session() as session:
                assert_served(session)
                install(world.host, world.maker.sign(recorder_id(world.cloud)))
                wait_until(lambda: world.status().recorder == recorder_id(successor))
                wait_until(lambda: world.status().phase == "ready")
                assert_served(session)
            assert world.status().used["alice"].requests == 2 and not watch.done()
            revoke(Home(world.owners.home), recorder_id(successor))
            with pytest.raises(TrustError, match=r"recorder is no longer trusted here.*the watch has ended"):
                watch.result(WAIT_SECONDS)
        finally:
            releases.withdraw(world.url, world.sealed, **world.options)


@slow
async def test_no_request_goes_out_on_an_open_connection_after_a_revocation_in_the_users_home(world):
    async def ask():
        assert await client.infer(X.tobytes()) == (2 * X).tobytes()

    def forget():
        install(world.alice, world.maker.sign())

    stranger = Authority(world.folder / "stranger")
    trust(world.alice.home, stranger.home)
    require(world.alice, "devices", WEEK)
    forget()
    with world.running() as host:
        client = world.client(host.url, "alice")
        tee, signer, _ = await client.connect()
        install(world.alice, stranger.sign(tee.id, signer.id, code=(tee.measurement,)))
        await ask()
        assert client.connections == 1
        for options, refusal in (
            ({"code": (tee.measurement,)}, "TEE is no longer trusted here: its code"),
            ({"ids": [tee.id]}, "TEE is no longer trusted here: its id"),
            ({"ids": [signer.id]}, "recorder is no longer trusted here: its id"),
            ({"days_old": 8}, "at most 7 days' age"),
        ):
            install(world.alice, world.maker.sign(*options.pop("ids", ()), **options))
            with pytest.raises(TrustError, match=refusal):
                await ask()
            forget()
            await ask()
        revoke(Home(world.alice.home), signer.id)
        for refusal in ("no longer trusted here", "not trusted here"):  # The second is of a new connection.
            with pytest.raises(TrustError, match=refusal):
                await ask()
        await until(lambda: not host.metric("grt_host_connections_admitted"))
        assert (await asyncio.to_thread(world.status)).used["alice"].requests == 5


@slow
def test_the_owners_lists_and_their_age_decide_where_a_hidden_skeleton_goes(world):
    def skeletons_seen():
        return sum(entry["event"] == "admitted" for entry in world.recorder.log())

    stranger, signer = Authority(world.folder / "stranger"), recorder_id(world.cloud)
    trust(world.owners.home, stranger.home)
    install(world.owners, stranger.sign(signer))
    require(world.owners, "recorders", WEEK)
    with world.running(release=False):
        for listed, refusal in (
            (world.maker.sign(signer), f"{signer} is revoked by list"),
            (world.maker.sign(days_old=8), "at most 7 days' age.*`grt trust add` here or on the recorder"),
        ):
            install(world.owners, listed)
            with pytest.raises(TrustError, match=f"the owner's policy refuses.*{refusal}"):
                world.admit()
        assert not skeletons_seen() and not world.maker.list_in(world.host)
        install(world.cloud, world.maker.sign(days_old=6))
        assert world.admit().phase == "ready" and skeletons_seen() == 1


@slow
def test_a_host_holds_a_new_recording_to_its_own_policys_age_too(world):
    require(world.host, "recorders", WEEK)
    with world.running(release=False):
        with pytest.raises(TrustError, match=r"at the host.*none are installed"):
            world.admit()
        install(world.cloud, world.maker.sign())
        assert world.admit().phase == "ready"


def test_a_manifest_changes_only_with_lists_and_holds_them_to_the_owners_clock(world, monkeypatch):
    def draft(recorders=None):
        recorders = recorders or RecorderPolicy.of(world.owner.policy())
        manifest = world.owner.draft(HostedFile(world.sealed), "0" * 40, world.terms(), recorders, True)
        (decoded := documents.decode(manifest.canonical(), HostingManifest)).check()
        assert decoded.digest() == manifest.digest()
        return decoded

    plain = draft()
    keys = {"roots", "minimum_version", "measurements", "only", "denied_ids", "denied_measurements"}
    assert plain.version == plain.model.version and set(json.loads(plain.canonical())["recorders"]) == keys
    listed = install(world.owners, world.maker.sign(days_old=6))
    require(world.owners, "recorders", WEEK)
    recent = draft()
    assert (recent.version, recent.recorders.revocations) == (5, (listed,))
    with pytest.raises(Malformed, match="version"):
        msgspec.structs.replace(recent, version=plain.version).check()
    forged = (msgspec.structs.replace(listed, number=99),)
    with pytest.raises(Refused, match="altered"):
        draft(msgspec.structs.replace(recent.recorders, revocations=forged))

    stale = install(world.owners, world.maker.sign(days_old=8))
    outdated = draft()
    monkeypatch.setattr(time, "time", lambda: stale.issued)  # The host has put the TEE's clock back.
    require_recent_revocations(recent.recorders.as_policy(), world.maker.id, 7)
    with pytest.raises(Refused, match="at most 7 days' age"):
        require_recent_revocations(outdated.recorders.as_policy(), world.maker.id, 7)


@slow
def test_allowing_an_unconfined_tee_lifts_nothing_that_the_policy_requires(world):
    with world.running():
        tee = world.status().tee.configuration
        engine = "numpy" if tee.engine != "numpy" else "cpu"
        for machine, words, line in (
            (world.alice, ["proxy", world.url, "--port", 0], f'engines = ["{engine}"]'),
            (
                world.owners,
                ["release", world.url, "--model", world.sealed, "--admit", "bob"],
                'platforms = ["optee"]',
            ),
        ):
            require(machine, "devices", line)
            refusal = machine.refusal(3, *words, UNCONFINED)
            assert "the host's TEE is not trusted here" in refusal and line.split('"')[1] in refusal
            edit_policy(machine.home, f"\n{line}", f"\nconfinement = {json.dumps(tee.confinement)}")
        assert world.status().terms.users.keys() == {"alice", "bob"}
        with world.session() as session:
            assert_served(session)


@slow
def test_a_model_outlives_its_recorders_certificate_and_not_its_hosts(world):
    def from_now(seconds):
        return datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=seconds)

    # A recorder takes up a renewal at once, so the certificate need only outlast the recording.
    with world.running(release=False):
        for seconds in (3, 10, 30):
            world.maker.certify(world.cloud, end := from_now(seconds))
            with contextlib.suppress(TrustError):
                world.admit()
                break
        wait_until(lambda: datetime.now(UTC) > end + timedelta(seconds=1))
        with world.session() as session:
            assert_served(session)
        releases.withdraw(world.url, world.sealed, **world.options)
        assert world.admit().phase == "ready" and world.recorder.count("signed") == 1
    world.maker.certify(world.host, end := from_now(3))
    wait_until(lambda: datetime.now(UTC) > end + timedelta(seconds=1))
    with world.running(release=False), pytest.raises(TrustError, match=r"has expired.*renew it"):
        world.admit()
