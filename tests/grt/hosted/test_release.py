"""An owner's releases, through real hosts, TEEs and recorders. The recorder has an authority of its own."""

import asyncio
import concurrent.futures
import contextlib
import json
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import AsyncMock
from urllib.parse import urlsplit

import numpy as np
import pytest
from onnx import helper

from grt.errors import InputError, LinkError, Transient, TrustError
from grt.home.folder import Home
from grt.home.policy_editor import add_root, revoke
from grt.hosted import releases
from grt.hosted.client import HostedClient, ModelRequirements
from grt.hosted.errors import BudgetSpent, HostChanged, NotAdmitted, NotReleased
from grt.hosted.owner import Superseded
from grt.hosted.releases import Budget, ExposedToHost, ReleaseListener
from grt.hosted.standing_orders import StandingOrders
from grt.sealed import Sampling
from support.commands import WAIT_SECONDS, Device, wait_until
from support.hosting import UNCONFINED, Parties, listening, tiny_chat_model
from support.networks import graph_model
from support.parties import trust

X, WEIGHT = np.arange(4, dtype="f4"), np.full(4, 3, "f4")
MAY_STILL_HOLD = "THE OLD TERMS MAY STILL HOLD.*a host can withhold"


class Log(ReleaseListener):
    def __init__(self):
        self.approved, self.notes = [], []

    def approving(self, description, risks):
        self.approved.append(description)

    def note(self, text):
        self.notes.append(text)

    def wait_for(self, text):
        wait_until(lambda: any(text in note for note in self.notes))


class World(Parties):
    """The owner accepts the host's authority for devices only, and the cloud's for recorders."""

    def __init__(self, folder):
        super().__init__(folder)
        self.cloud = Device(folder / "cloud")
        Home(self.cloud.home).ensure()
        for device in (self.host, self.devices["alice"], self.devices["bob"]):
            trust(device.home, self.cloud.home)
        trust(self.cloud.home, self.host.home)
        self.server = ""
        self.sealed = self.seal_product("product")

    def seal_product(self, name, party=None):
        model = graph_model([helper.make_node("Mul", ["x", "w"], ["y"])], {"x": X}, weights={"w": WEIGHT})
        (party or self.owner).seal_model(model, self.folder / f"{name}.sealed", hide_architecture=True)
        return self.folder / f"{name}.sealed"

    def hosting(self, *words, sealed=None, **env):
        return listening(self.host, "host", sealed or self.sealed, "--server", self.server, *words, **env)

    def recorder_events(self, event):
        lines = map(json.loads, (self.cloud.folder / "serve.log").read_text().splitlines())
        return [line for line in lines if line["event"] == event]

    async def ask(self, url, name):
        async with contextlib.aclosing(self.user(url, name)) as user:
            await user.ask()

    def user(self, url, name):
        return User(url, self.parties[name], ModelRequirements(allow_unconfined=True))


class User(HostedClient):
    aclose = HostedClient.close

    async def ask(self):
        assert await self.infer(X.tobytes()) == (X * WEIGHT).tobytes()


class Owner(Device):
    """A copy of the owner's home, with a policy and standing orders that no other test sees."""

    def __init__(self, world, folder, devices=True, recorders=True):
        super().__init__(folder)
        self.world = world
        Home(self.home).ensure()
        shutil.copytree(world.devices["owner"].home / "party", self.home / "party")
        if devices:
            self.trust(world.host, "devices")
        if recorders:
            self.trust(world.cloud, "recorders")

    def trust(self, other, section):
        add_root(Home(self.home), (other.home / "root.pem").read_bytes(), [section])

    def release(self, url, *names, sealed=None, **options):
        options = {"home": self.home, "allow_unconfined": True} | options
        return releases.release(url, sealed or self.world.sealed, names, **options)

    def status(self, url, sealed=None):
        return releases.status(url, sealed or self.world.sealed, home=self.home, allow_unconfined=True)

    def withdraw(self, url, sealed=None):
        return releases.withdraw(url, sealed or self.world.sealed, home=self.home)

    def words(self, url, *more):
        return "release", url, "--model", self.world.sealed, UNCONFINED, *more

    @contextlib.contextmanager
    def watching(self, url, device, times):
        """Yields the watch's future and its log. At the end, a withdrawal stops it if need be."""
        with ThreadPoolExecutor(1) as pool:
            log = Log()
            future = pool.submit(
                releases.watch, url, self.world.sealed, device, times, home=self.home, listener=log
            )
            try:
                log.wait_for("")
                yield future, log
            finally:
                if not future.done():
                    with contextlib.suppress(LinkError, TrustError):
                        self.withdraw(url)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("release"))
    with (world.cloud.folder / "serve.log").open("w") as log, world.cloud.serving(errors=log) as (url, _):
        world.server = url
        yield world


@pytest.fixture(scope="module")
def running_host(world):
    with world.hosting() as (url, _):
        yield url


@pytest.fixture
def owner(world, tmp_path):
    return Owner(world, tmp_path / "owner")


@pytest.fixture
def url(running_host, world, tmp_path):
    """The address of a host whose TEE holds no key."""
    yield running_host
    Owner(world, tmp_path / "cleaner").withdraw(running_host)


def port_of(url):
    return "--port", urlsplit(url).port


def test_the_command_says_what_it_approves_and_reports_what_is_in_force(world, owner, url):
    (started,) = world.recorder_events("started")
    options = "--requests", 5, "--budget", "bob=requests:1", "--expires", "2081-05-17 18:00+02:00"
    done = owner.attempt(*owner.words(url, "--admit", "alice", "bob", "--admit-anyone", *options), TZ="UTC")
    assert done.returncode == 0, done.stderr
    for phrase in (
        f"bob, with the key {world.owner.known()['bob']}, is admitted with a limit of 1 request\n",
        "ANYONE WHO CAN REACH THE HOST IS ADMITTED; all who are not named share one budget",
        "expires at 2081-05-17 16:00:00+00:00, by the TEE's clock, which is the host's",
        "THAT IS A DEVELOPMENT AUTHORITY",
        "any recorder under this home's ",
        f"recorder {started['recorder']} signed the recording",
        "is ready",
    ):
        assert phrase in done.stdout
    assert "HIDES NOTHING" not in done.stdout
    facts = owner.report(*owner.words(url, "--status"))
    assert f"manifest {facts['manifest']}\ndevice {facts['device']} " in done.stdout
    assert facts["terms"]["users"]["alice"]["budget"] == {"requests": 5, "tokens": None}
    assert facts["used"] == {name: {"requests": 0, "tokens": 0} for name in ("alice", "bob", "*")}
    assert (facts["phase"], facts["recorder"], facts["warnings"]) == ("ready", started["recorder"], [])


def test_what_can_be_checked_here_is_refused_before_connecting(world, owner, tmp_path, monkeypatch):
    monkeypatch.setattr("grt.hosted.releaser.connect", lambda *_, **__: pytest.fail("it has connected"))
    revoke(Home(owner.home), "e" * 40, True)
    url = "http://127.0.0.1:1"
    for cause, options in {
        "cannot read the sealed model": {"sealed": tmp_path / "missing"},
        "owner is alice, who is not this home's party": {
            "sealed": world.seal_product("hers", world.parties["alice"])
        },
        "not in the future": {"expires": "2020-01-01"},
        "tokens would limit nothing": {"tokens": 5},
        "not a recorder's id": {"recorders": ["abc"]},
        "is revoked": {"recorders": ["E" * 40]},
    }.items():
        with pytest.raises(InputError, match=cause):
            owner.release(url, "alice", **options)
    assert "--withdraw does not go with --requests" in owner.refusal(
        2, *owner.words(url, "--withdraw", "--requests", 0)
    )


def test_an_untrusted_device_gets_no_key(world, url, tmp_path):
    owner, log = Owner(world, tmp_path / "wary", devices=False), Log()
    with pytest.raises(TrustError, match=r"the host's TEE is not trusted here.*`grt trust add` here$"):
        owner.release(url, "alice", listener=log)
    owner.trust(world.host, "devices")
    assert owner.status(url).phase == "waiting" and not log.approved
    assert owner.release(url, "alice").phase == "ready"


def test_a_debug_tee_gets_no_key(world, owner):
    with (
        world.hosting(GRT_TEE_DEBUG="1") as (url, _),
        pytest.raises(TrustError, match="booted in debug mode"),
    ):
        owner.release(url, "alice")


def test_an_unconfined_tee_needs_consent_to_get_a_key_but_none_to_lose_it(owner, url, monkeypatch):
    monkeypatch.setattr("grt.hosted.link.shortfall", lambda _: "runs without seccomp")
    with pytest.raises(TrustError, match="give --allow-unconfined"):
        owner.release(url, "alice", allow_unconfined=False)
    owner.release(url, "alice", listener=(log := Log()))
    assert "THE TEE MAY BE UNCONFINED" in log.approved[0]
    assert owner.withdraw(url).changes == ["alice LOSES ACCESS"]


async def test_no_command_touches_another_model_or_that_of_another_owner(world, owner, url):
    owner.release(url, "alice")
    other = world.seal_product("other")
    for command in (
        owner.status,
        owner.withdraw,
        lambda url, sealed: owner.release(url, "bob", sealed=sealed),
    ):
        with pytest.raises(TrustError, match="serves another sealed model"):
            command(url, other)
    bobs = world.seal_product("bobs", bob := world.parties["bob"])
    with pytest.raises(TrustError, match="a model of another owner"):
        releases.release(url, bobs, "bob", home=bob.home, allow_unconfined=True)
    await world.ask(url, "alice")


def test_a_recorder_that_the_owner_refuses_gets_no_skeleton(world, tmp_path):
    owner, before = Owner(world, tmp_path / "wary", recorders=False), len(world.recorder_events("admitted"))
    sealed, recorder = world.seal_product("unrecorded"), world.recorder_events("started")[0]["recorder"]
    with world.hosting(sealed=sealed) as (url, _):
        with pytest.raises(
            TrustError, match=r"^the owner's policy refuses .* unknown authority.* owner's home"
        ):
            owner.release(url, "alice", sealed=sealed)
        owner.trust(world.cloud, "recorders")
        with pytest.raises(TrustError, match=r"^the owner's policy refuses .* not among those"):
            owner.release(url, "alice", sealed=sealed, recorders=["e" * 40])
        assert len(world.recorder_events("admitted")) == before
        assert owner.release(url, "alice", sealed=sealed, recorders=["e" * 40, recorder]).recorder == recorder
    assert len(world.recorder_events("admitted")) == before + 1


def test_a_recording_by_a_recorder_that_is_since_revoked_is_not_used(world, owner, url):
    recorder, log = owner.release(url, "alice").recorder, Log()
    recordings = len(world.recorder_events("admitted"))
    owner.withdraw(url)
    owner.release(url, "alice")
    assert len(world.recorder_events("admitted")) == recordings  # The host has kept it.
    revoke(Home(owner.home), recorder)
    assert "NO LONGER ACCEPTS" in owner.status(url).warnings[0]
    for _ in ("loaded", "kept"):
        with pytest.raises(
            TrustError, match=f"^the owner's policy refuses .* {recorder} is revoked"
        ) as caught:
            owner.release(url, "alice", listener=log)
        assert "device" not in str(caught.value) and owner.status(url).phase == "waiting"
    assert "SIGNER IS NO LONGER ACCEPTED" in log.approved[0]


def test_a_recorder_that_the_host_could_make_is_warned_of_before_the_key_leaves(world, owner, url):
    trust(owner.home, world.host.home)
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(ExposedToHost, match=r"hidden skeleton.*weights"),
    ):
        owner.release(url, "alice")
    assert owner.status(url).phase == "waiting"
    done = owner.attempt(*owner.words(url, "--admit", "alice", "--json"))
    (warning,) = json.loads(done.stdout)["warnings"]
    assert "HIDES NOTHING FROM THE HOST" in warning and warning in done.stderr


def test_a_host_that_says_it_records_by_itself_is_warned_of(owner, url, monkeypatch):
    assert not owner.release(url, "alice").warnings
    monkeypatch.setattr("grt.hosted.releaser.host_admits_local_recorder", AsyncMock(return_value=True))
    with pytest.warns(ExposedToHost, match="the host says that it records by itself"):
        owner.release(url, "alice")


async def test_terms_change_under_connected_users_and_keep_what_was_used(world, owner, url):
    owner.release(url, "alice", "bob", requests=2, budgets={"bob": Budget()})
    async with (
        contextlib.aclosing(world.user(url, "alice")) as alice,
        contextlib.aclosing(world.user(url, "bob")) as bob,
    ):
        for user in (alice, alice, bob, bob, bob):
            await user.ask()
        with pytest.raises(BudgetSpent):
            await alice.ask()
        changed = owner.release(url, "alice", requests=3)
        assert changed.changes[:2] == [
            "bob LOSES ACCESS",
            "alice goes from a limit of 2 requests to a limit of 3 requests",
        ]
        await alice.ask()
        with pytest.raises(BudgetSpent):
            await alice.ask()
        with pytest.raises(NotAdmitted):
            await bob.ask()
        assert alice.connections == 1  # Loading again would have dismissed her.
    after = owner.status(url)
    assert (after.manifest, after.used["alice"].requests) == (changed.manifest, 3)


async def test_those_who_are_not_named_share_one_budget(world, owner, url):
    owner.release(url, admit_anyone=True, requests=2)
    await world.ask(url, "alice")
    await world.ask(url, "bob")
    with pytest.raises(BudgetSpent):
        await world.ask(url, "bob")
    assert owner.status(url).facts()["used"] == {"*": {"requests": 2, "tokens": 0}}


async def test_a_release_expires_and_can_be_renewed_or_withdrawn(world, owner, url):
    device = owner.release(url, "alice", expires="1h").tee.id
    await world.ask(url, "alice")
    with contextlib.suppress(TrustError):  # It may have expired by the time that it arrives.
        owner.release(url, "alice", expires=timedelta(seconds=0.3))
    time.sleep(0.3)
    with pytest.raises(NotReleased, match="has expired"):
        await world.ask(url, "alice")
    assert "expired at" in releases.watch(url, world.sealed, device, 1, home=owner.home)
    assert owner.status(url).phase == "expired"
    owner.release(url, "alice")
    await world.ask(url, "alice")
    withdrawn = owner.withdraw(url)
    assert (withdrawn.changes, withdrawn.used["alice"].requests) == (["alice LOSES ACCESS"], 2)
    with pytest.raises(NotReleased, match="does not hold the model's key"):
        await world.ask(url, "alice")
    assert "HELD NO KEY" in owner.withdraw(url).warnings[0] and not withdrawn.warnings


def test_a_change_that_does_not_arrive_is_never_reported_as_made(owner, url, monkeypatch):
    async def lost(*_):
        raise Transient("the link was lost")

    first = owner.release(url, "alice")
    monkeypatch.setattr("grt.hosted.owner.approve", lost)
    monkeypatch.setattr("grt.hosted.owner.withdraw", lost)
    assert not owner.status(url).warnings
    for change in (lambda url: owner.release(url, "bob"), owner.withdraw):
        with pytest.raises(LinkError, match=MAY_STILL_HOLD):
            change(url)
        assert (now := owner.status(url)).terms == first.terms and "NOT THE LATEST" in now.warnings[0]
    monkeypatch.undo()  # The fixture withdraws too.


@pytest.mark.parametrize("abort", [ExposedToHost, asyncio.CancelledError])
def test_a_release_that_the_owner_breaks_off_is_not_left_for_a_watch(world, owner, url, abort):
    class Aborting(ReleaseListener):
        def approving(self, description, risks):
            raise abort

    first = owner.release(url, "alice", requests=5)
    with pytest.raises((abort, concurrent.futures.CancelledError)):
        owner.release(url, admit_anyone=True, listener=Aborting())
    assert StandingOrders(Home(owner.home), first.model, url).latest(first.tee.id).terms == first.terms


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "said"), [("stage", "no key has left"), ("confirmed", "THE RELEASE STANDS")]
)
def test_an_interrupted_release_says_whether_the_key_has_left(owner, url, hook, said):
    def is_in(function):
        stack = traceback.extract_stack(sys._current_frames()[waiting])
        return function in [frame.name for frame in stack]

    def press_ctrl_c():
        """Holds the release up until its caller has cancelled it, and waits for its thread to end."""
        wait_until(lambda: is_in("result"))
        signal.pthread_kill(waiting, signal.SIGINT)
        wait_until(lambda: is_in("join"))

    listener, waiting, interrupt = Log(), threading.main_thread().ident, [press_ctrl_c]
    setattr(listener, hook, lambda *_: interrupt.pop()() if interrupt else None)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with pytest.raises(KeyboardInterrupt) as caught:
        owner.release(url, "alice", listener=listener)
    signal.signal(signal.SIGINT, usual)
    assert said in caught.value.__notes__[0]
    owner.withdraw(url)


def test_a_release_that_a_withdrawal_overtakes_sends_no_key(owner, url):
    class Overtaking(ReleaseListener):
        def approving(self, description, risks):
            owner.withdraw(url)

    with pytest.raises(Superseded):
        owner.release(url, "alice", listener=Overtaking())
    assert owner.status(url).phase == "waiting"


async def test_a_watch_releases_only_the_latest_terms_and_only_so_many_times(world, owner):
    with contextlib.ExitStack() as host:
        url, _ = host.enter_context(world.hosting())
        with owner.watching(url, owner.release(url, "alice").tee.id, 1) as (watch, log):
            await world.ask(url, "alice")
            host.close()
            with pytest.raises(LinkError, match=MAY_STILL_HOLD):
                owner.release(url, "bob")
            host.enter_context(world.hosting(*port_of(url)))
            assert "again 1 time, which is its limit" in watch.result(WAIT_SECONDS) and len(log.approved) == 1
        await world.ask(url, "bob")
        with pytest.raises(NotAdmitted):
            await world.ask(url, "alice")


def test_a_watch_counts_a_load_that_fails_and_judges_by_the_policy_of_the_day(
    world, owner, url, tmp_path, monkeypatch
):
    monkeypatch.setattr("grt.hosted.watch._PAUSE_AFTER_FAILED_LOAD", 0)
    first, log = owner.release(url, "alice"), Log()
    Owner(world, tmp_path / "copy").withdraw(url)  # To the watch that starts next, this looks like a restart.
    revoke(Home(owner.home), first.recorder)
    with pytest.raises(TrustError, match=r"release 2 of 2 failed, and counts.*is revoked"):
        releases.watch(url, world.sealed, first.tee.id, 2, home=owner.home, listener=log)
    revoke(Home(owner.home), first.tee.id)
    with pytest.raises(TrustError, match="the host's TEE is not trusted here"):
        releases.watch(url, world.sealed, first.tee.id, 2, home=owner.home, listener=log)
    assert len(log.approved) == 2


@pytest.mark.parametrize("place", ["here", "from a copy of the home"])
def test_a_withdrawal_ends_a_watch(world, owner, url, tmp_path, place):
    with owner.watching(url, owner.release(url, "alice").tee.id, 5) as (watch, log):
        (owner if place == "here" else Owner(world, tmp_path / "copy")).withdraw(url)
        assert "withdrawn" in watch.result(WAIT_SECONDS) and not log.approved


@pytest.mark.slow
async def test_after_a_restart_users_wait_for_the_owner_and_a_withdrawal_while_down_holds(world, owner):
    with contextlib.ExitStack() as host:
        url, _ = host.enter_context(world.hosting())
        device = owner.release(url, "alice", requests=1).tee.id
        await world.ask(url, "alice")
        with owner.watching(url, device, 5) as (watch, log):
            host.close()
            assert "MAY STILL HOLD" in owner.refusal(4, *owner.words(url, "--withdraw"))
            host.enter_context(world.hosting(*port_of(url)))
            assert "withdrawn" in watch.result(WAIT_SECONDS) and not log.approved
        with pytest.raises(NotReleased, match="as after a restart; ask its owner to run `grt release`"):
            await world.ask(url, "alice")
        owner.release(url, "alice", requests=1)
        await world.ask(url, "alice")


@pytest.mark.slow
def test_a_watch_stays_with_its_device(world, owner, tmp_path):
    Home((other := Device(tmp_path / "other")).home).ensure(maker=world.host.home)
    with contextlib.ExitStack() as host:
        url, _ = host.enter_context(world.hosting())
        with owner.watching(url, owner.release(url, "alice").tee.id, 5) as (watch, log):
            host.close()
            host.enter_context(listening(other, "host", world.sealed, *port_of(url)))
            assert isinstance(watch.exception(WAIT_SECONDS), HostChanged) and not log.approved
        assert owner.status(url).phase == "waiting"


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_ends_a_watch_cleanly_and_withdraws_nothing(owner, url, number):
    process = owner.start(*owner.words(url, "--admit", "alice", "--watch", 3, "--json"))
    try:
        assert any("the TEE holds the key" in line for line in process.stderr)
    finally:
        process.send_signal(number)
        out, errors = process.communicate(timeout=WAIT_SECONDS)
    assert (process.returncode, json.loads(out)["phase"], owner.status(url).phase) == (0, "ready", "ready")
    assert errors.endswith("the watch has ended: it was stopped, which withdraws nothing\n")


@pytest.mark.slow
async def test_a_budget_of_tokens_covers_prompts_and_answers(world, owner):
    sealed = world.seal(f"hf:{tiny_chat_model(world.folder / 'chat')}", "--context", 64, name="chat")
    with world.hosting(sealed=sealed) as (url, _):
        owner.release(url, "alice", sealed=sealed, tokens=10)
        alice = world.user(url, "alice")
        async with contextlib.aclosing(alice), alice.generate([1, 2, 3], 20, Sampling()) as answer:
            assert len([token async for tokens in answer for token in tokens]) == 7
        assert answer.ending == "budget"
        assert "alice has used 1 request and 10 tokens" in owner.status(url, sealed).state_lines()
