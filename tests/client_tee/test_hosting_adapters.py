"""A model and its adapter with two owners, each of whom faces a hostile host and the other."""

import asyncio
import contextlib
import math
import time
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from client_tee.hosting import accounts
from client_tee.platforms.simulated import SimulatedPlatform
from client_tee.protocol import commands
from client_tee.protocol import party_messages as messages
from client_tee.protocol.commands import Failure
from client_tee.service import TeeService
from gpushim.messages import Failed
from grt.errors import InputError, TrustError
from grt.hosted import releases
from grt.hosted.adapter_choice import AdapterChoice
from grt.hosted.errors import HostChanged
from grt.hosted.party import HostingParty
from grt.sealed import Sampling
from grt.sealed.adapter_file import AdapterFile
from grt_models.language import AdapterShape, build_lazily
from grt_trust.errors import Refused
from grt_trust.jobs.hosting import Budget, RecorderPolicy, Terms
from grt_trust.jobs.sealed_streams import Purpose, encrypt_whole
from support.mock_host import LIMITS, TOKENISER, Gateway, MockHost, shared_world

PROMPT = list(range(1, 41))
OPEN_TO_ALL = Terms({}, anyone=Budget())
TUNER = "bob"

pytestmark = pytest.mark.filterwarnings("ignore::grt.hosted.releases.ExposedToHost")


class Tuned:
    """A model with one slot for conversations, whose inputs are therefore zeroed between users."""

    def __init__(self, world, folder):
        self.world, self.folder, self.tuner = world, folder, world.parties[TUNER]
        self.network = build_lazily(world.llama, 64, stages=(), slots=1, adapter=AdapterShape(2))
        self.base = world.sealed("slotted", self.network, tokeniser=TOKENISER)
        self.base_path = world.folder / "slotted.sealed"
        (slots,) = (tensor for tensor in self.base.card.inputs if tensor.name == "adapter")
        self.vector = np.random.default_rng(0).standard_normal(slots.shape, np.float32)
        self.adapter = self.sealed("adapter", self.vector)
        self.other = self.sealed("other", -np.abs(self.vector))

    def sealed(self, name, vector, party=None, base=None, card=None):
        (party or self.tuner).seal_adapter(base or self.base, vector, self.folder / name, card)
        return AdapterFile(self.folder / name)

    def host(self, adapter=None):
        return MockHost(self.world, self.base, adapter=adapter or self.adapter)

    def release_base(self, host, terms=OPEN_TO_ALL):
        return host.owner.release(terms, adapter=host.adapter.card)

    def release_adapter(self, host, terms=OPEN_TO_ALL, recorders=None):
        host.tuner = host.connect(host.adapter.owner.name, as_owner=True, of_adapter=True)
        return host.tuner.release(terms, recorders, model=host.adapter)

    def released(self, base_terms=OPEN_TO_ALL, adapter_terms=OPEN_TO_ALL, adapter=None):
        host = self.host(adapter)
        assert self.release_base(host, base_terms).phase == "pending"
        assert self.release_adapter(host, adapter_terms).phase == "loading"
        return host

    def serving(self, *terms, adapter=None):
        host = self.released(*terms, adapter=adapter)
        host.load()
        return host


@pytest.fixture(scope="module")
def world(served):
    return shared_world(served)


@pytest.fixture(scope="module")
def tuned(world, tmp_path_factory):
    return Tuned(world, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def honest(tuned):
    return tuned.serving()


def stream_of(file):
    with file.weights() as weights:
        return weights.read()


def test_every_user_gets_the_adapters_answer_and_zeros_give_the_bases(world, tuned, honest):
    plain = world.hosting(world.one_slot).connect("alice").answer(PROMPT, 8)
    assert world.hosting(tuned.base).connect("alice").answer(PROMPT, 8) == plain
    first, second = (honest.connect(name).answer(PROMPT, 8) for name in ("alice", "bob"))
    assert first == second != plain


@pytest.mark.parametrize("first", ["model", "adapter"])
def test_nothing_is_loaded_or_served_until_both_have_released(tuned, first):
    host, steps = tuned.host(), [tuned.release_base, tuned.release_adapter]
    one, other = steps if first == "model" else reversed(steps)
    assert one(host).phase == host.relay().phase == "pending"
    assert isinstance(host.describe(), Failure) and isinstance(host.exchange(commands.Step(0)), Failure)
    alice = host.connect("alice")
    assert alice.dismissal == "not released" and f"the {first}'s key" not in alice.inbox[-1].reason
    assert other(host).phase == "loading"
    host.load()
    assert host.connect("alice").answer(PROMPT)


def test_the_host_cannot_drop_swap_or_add_an_adapter(world, tuned):
    card = tuned.adapter.card
    for served, named in ((None, card), (tuned.other, card), (tuned.adapter, None)):
        host = MockHost(world, tuned.base, adapter=served)
        assert "not the one that the release names" in host.owner.propose(OPEN_TO_ALL, adapter=named).reason
        assert host.relay().phase == "waiting"
    tuner = tuned.host(tuned.other).connect(TUNER, as_owner=True, of_adapter=True)
    assert "another sealed adapter" in tuner.propose(OPEN_TO_ALL, model=tuned.adapter).reason
    assert MockHost(world, tuned.base).connect(TUNER, as_owner=True, of_adapter=True).dismissal == "trust"


def test_an_adapter_serves_only_its_own_base_under_its_owners_signature(world, tuned):
    host, card, other = tuned.host(), tuned.adapter.card, world.one_slot
    for model, shown, cause in (
        (other, card, "is sealed for model"),
        (other, msgspec.structs.replace(card, model=other.digest), "owner's signature"),
        (tuned.base, msgspec.structs.replace(card, owner=tuned.base.owner), "owner's signature"),
    ):
        begin = commands.BeginHosting(model.owner.key, model.digest, LIMITS, shown.canonical())
        tee = TeeService(SimulatedPlatform(host.identity, host.gpu), host.window)
        assert cause in tee.answer(begin).cause.reason
    manifest = tuned.tuner.draft(tuned.adapter, host.identity.id, OPEN_TO_ALL, policy_of(tuned.tuner), True)
    manifest.check()
    with pytest.raises(Refused, match="is sealed for model"):
        msgspec.structs.replace(manifest, model=other.card, version=other.card.version).check()


def policy_of(party, *only):
    return RecorderPolicy.of(party.policy(), only)


def test_a_swapped_or_damaged_adapter_is_never_served(tuned):
    good, key = stream_of(tuned.adapter), tuned.tuner._model_key(tuned.adapter.digest)
    misfits = (encrypt_whole(key, Purpose.ADAPTER, bytes(tuned.vector.nbytes + n)) for n in (-4, 4))
    flipped = good[:100] + bytes([good[100] ^ 1]) + good[101:]
    host = tuned.released()
    for stream in (b"", good[:-20], flipped, stream_of(tuned.other), stream_of(tuned.base), *misfits):
        assert "the sealed adapter" in host.try_loading(stream).cause.reason
        assert host.connect("alice").dismissal == "busy"
    host.load()
    assert host.connect("alice").answer(PROMPT)


def test_neither_owner_can_act_as_the_other(world, tuned):
    host = tuned.host()
    assert host.connect(TUNER, as_owner=True).dismissal == "trust"
    assert host.connect("owner", as_owner=True, of_adapter=True).dismissal == "trust"
    approval = host.owner.propose(OPEN_TO_ALL, adapter=tuned.adapter.card)
    tuner = host.connect(TUNER, as_owner=True, of_adapter=True)
    tuner.propose(OPEN_TO_ALL, model=tuned.adapter)
    assert "of another manifest" in tuner.ask(approval).reason
    assert host.relay().phase == "waiting" and host.owner.ask(approval).phase == "pending"


def test_one_party_may_own_both_and_releases_each_on_its_own(world, tuned, honest):
    host = tuned.serving(adapter=tuned.sealed("own", tuned.vector, world.owner))
    assert host.connect("alice").answer(PROMPT, 8) == honest.connect("alice").answer(PROMPT, 8)


def test_neither_the_host_nor_the_other_owner_is_given_weights_or_terms(world, tuned):
    host = tuned.serving(world.terms("alice", TUNER), world.terms("alice", "owner"))
    assert host.connect("alice").answer(PROMPT)
    secret = tuned.vector[:8].tobytes()
    assert secret in host.memory()
    seen = msgspec.msgpack.encode([host.held, host.owner.inbox, host.tuner.inbox]) + bytes(host.window)
    assert secret not in seen + (tuned.folder / "adapter").read_bytes()
    for peer, other in ((host.owner, "owner"), (host.tuner, TUNER)):
        assert {type(each) for each in peer.inbox} == {messages.Status, messages.Attested}
        assert not any(other in each.terms.users for each in peer.inbox if getattr(each, "terms", None))


def test_a_user_needs_both_admissions_and_has_the_stricter_budget(world, tuned):
    base_terms = world.terms("alice", "bob", requests=2, tokens=1000)
    host = tuned.serving(base_terms, world.terms("alice", "owner", requests=9, tokens=50))
    for name, refuser in (("bob", "adapter"), ("owner", "model")):
        assert f"the {refuser}'s owner has not admitted" in host.connect(name).inbox[-1].reason
    alice = host.connect("alice")
    assert alice.inbox[0].left == Budget(2, 50)
    assert alice.outcome(number := alice.submit(PROMPT, 20)) == "budget" and len(alice.tokens(number)) == 10
    assert alice.outcome(number := alice.submit([1])) == "budget"
    assert "the adapter's owner" in alice.end(number).reason
    host.tuner.release(world.terms("alice"), model=tuned.adapter)
    assert alice.answer([1]) and alice.outcome(number := alice.submit([1])) == "budget"
    assert "the model's owner" in alice.end(number).reason
    host.tuner.release(world.terms("bob"), model=tuned.adapter)
    assert alice.dismissal == "not admitted"


@pytest.mark.parametrize("part", ["model", "adapter"])
def test_a_withdrawal_by_either_scrubs_the_gpu_and_renews_no_budget_of_the_other(world, tuned, part):
    once = world.terms("alice", requests=1)
    host = tuned.serving(once, once)
    assert (alice := host.connect("alice")).answer(PROMPT)
    leaver, stayer = (host.owner, host.tuner) if part == "model" else (host.tuner, host.owner)
    assert (leaver.ask(messages.Withdraw()).phase, stayer.inbox[-1].phase) == ("waiting", "pending")
    assert alice.dismissal == "not released" and host.is_scrubbed()
    (tuned.release_base if part == "model" else tuned.release_adapter)(host, once)
    host.load()
    alice = host.connect("alice")
    assert alice.outcome(alice.submit(PROMPT)) == "budget"


def test_the_earlier_expiry_ends_the_service(world, tuned, monkeypatch):
    clock = SimpleNamespace(now=time.time())
    monkeypatch.setattr(accounts, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: 0))
    host = tuned.serving(*(world.terms("alice", expires=clock.now + seconds) for seconds in (120, 60)))
    alice = host.connect("alice")
    assert alice.inbox[0].expires == clock.now + 60 and alice.answer(PROMPT)
    for phases in (("pending", "expired"), ("expired", "expired")):
        clock.now += 61
        assert host.relay().phase == alice.dismissal == "expired"
        assert (host.owner.inbox[-1].phase, host.tuner.inbox[-1].phase) == phases
    assert host.tuner.release(world.terms("alice"), model=tuned.adapter).phase == "pending"
    assert host.connect("alice").dismissal == "expired"


def test_the_adapter_goes_into_no_recording_whose_recorder_its_owner_refuses(tuned):
    host = tuned.serving()
    assert tuned.release_adapter(host, recorders=policy_of(tuned.tuner, "0" * 40)).phase == "loading"
    assert host.is_scrubbed()
    host.describe()
    refusal = host.exchange(commands.Open(host.sealed_recording()))
    assert "the adapter's owner does not accept" in refusal.cause.reason
    host.exchange(commands.GiveUpLoading(Failed("trust", "")))
    assert host.relay().phase == "waiting"
    assert all("both owners must release again" in peer.inbox[-1].reason for peer in (host.owner, host.tuner))


@contextlib.asynccontextmanager
async def closing(client):
    try:
        yield client
    finally:
        await client.close()


async def ask(client):
    async with client.generate(PROMPT, 4, Sampling()) as answer:
        return [token async for tokens in answer for token in tokens]


def test_a_user_whose_release_knows_no_adapters_is_not_served_one(honest):
    earlier = honest.connect("alice", login=False)
    assert "upgrade grt" in earlier.ask(messages.Hello(earlier.login(), False)).reason


async def test_a_user_checks_both_owners_before_it_says_who_it_is(world, tuned, honest, tmp_path):
    alice, digest = world.parties["alice"], tuned.adapter.digest
    world.parties["dora"] = world.newcomer("dora", tmp_path / "dora")

    async def attempt(name="alice", **wanted):
        async with closing(world.client(gateway.url, name, **wanted)) as client:
            return await ask(client)

    async with Gateway(honest).open() as gateway:
        assert await attempt() == await attempt(owner="owner", adapter=AdapterChoice.of(alice, TUNER, digest))
        admitted = sum(len(each.admitted) for each in honest.trace)
        for cause, wanted in (
            ("adapter's owner, bob, is not known", {"name": "dora"}),
            ("give --adapter-owner bob", {"owner": "owner"}),
            ("give --adapter-owner bob", {"model": tuned.base.digest}),
            ("not as you ask", {"adapter": AdapterChoice.of(alice, "owner", None)}),
            ("not as you ask", {"adapter": AdapterChoice.of(alice, TUNER, tuned.other.digest)}),
        ):
            with pytest.raises(TrustError, match=cause):
                await attempt(**wanted)
        assert sum(len(each.admitted) for each in honest.trace) == admitted
        gateway.host = world.hosting(tuned.base)
        with pytest.raises(TrustError, match="with no adapter"):
            await attempt(adapter=AdapterChoice.of(alice, TUNER, None))
    del world.parties["dora"]


async def test_a_user_notices_a_changed_or_dropped_adapter(world, tuned, honest):
    async with (
        Gateway(honest).open() as gateway,
        closing(world.client(gateway.url, "alice")) as client,
    ):
        answer = await ask(client)
        for gateway.host in (tuned.serving(adapter=tuned.other), world.hosting(tuned.base)):
            await client.close()
            with pytest.raises(HostChanged, match="another adapter"):
                await ask(client)
        gateway.host = honest
        assert await ask(client) == answer


async def test_the_bases_owner_chooses_whose_adapter_runs(world, tuned, tmp_path):
    namesake = world.newcomer(TUNER, tmp_path / "namesake")
    forged = tuned.sealed("forged", tuned.vector, namesake)

    async def release(**choice):
        options = {"allow_unconfined": True, "home": world.owner.home} | choice
        return await asyncio.to_thread(releases.release, gateway.url, tuned.base_path, "alice", **options)

    async with Gateway(None).open() as gateway:
        for adapter, choice, cause in (
            (tuned.adapter, {}, "give --adapter-owner bob"),
            (tuned.adapter, {"adapter_owner": "alice"}, "not as you ask"),
            (tuned.other, {"adapter_digest": tuned.adapter.digest}, "not as you ask"),
            (forged, {"adapter_owner": TUNER}, "not as you ask"),
            (forged, {"adapter_digest": forged.digest}, "is not known here"),
            (None, {"adapter_owner": TUNER}, "with no adapter"),
        ):
            gateway.host = MockHost(world, tuned.base, adapter=adapter)
            with pytest.raises(TrustError, match=cause):
                await release(**choice)
            assert gateway.host.relay().phase == "waiting"
        gateway.host = tuned.host()
        report = await release(adapter_owner=TUNER, adapter_digest=tuned.adapter.digest[:16])
        assert (report.phase, report.facts()["adapter_owner"]) == ("pending", TUNER)


def test_an_adapter_is_sealed_only_for_a_known_owners_model_with_room(world, tuned, tmp_path):
    stranger = HostingParty.create("dora", tmp_path / "dora")
    for error, cause, arguments in (
        (TrustError, "is not known here", (tuned.vector, stranger)),
        (InputError, "give that to --card", (tuned.vector, None, world.chat)),
        (TrustError, "not this sealed model's", (tuned.vector, None, world.chat, tuned.base.card)),
        (InputError, "--adapter-rank", (tuned.vector, None, world.one_slot)),
        (InputError, "size of the model's slots", (tuned.vector[1:],)),
        (InputError, "not finite", (tuned.vector * np.float32("inf"),)),
    ):
        with pytest.raises(error, match=cause):
            tuned.sealed("refused", *arguments)
    assert not [*tuned.folder.glob("refused*")]


def test_a_hidden_base_shows_its_card_to_the_adapters_owner_and_nothing_to_the_host(world, tuned, honest):
    base = world.sealed("hidden-slotted", tuned.network, tokeniser=TOKENISER, hide_architecture=True)
    adapter = tuned.sealed("hidden", tuned.vector, base=base, card=world.owner.card_of(base))
    padded = encrypt_whole(bytes(32), Purpose.ADAPTER, bytes(2 ** math.ceil(math.log2(tuned.vector.nbytes))))
    assert len(stream_of(adapter)) == len(padded) > len(stream_of(tuned.adapter))
    failing, host = (MockHost(world, base, adapter=adapter) for _ in range(2))
    for each in (failing, host):
        tuned.release_base(each), tuned.release_adapter(each)
    host.load()
    assert host.connect("alice").answer(PROMPT, 8) == honest.connect("alice").answer(PROMPT, 8)
    assert b"q_proj" in tuned.base_path.read_bytes()
    assert b"q_proj" not in msgspec.msgpack.encode(host.held) + (tuned.folder / "hidden").read_bytes()
    failing.describe()
    failing.exchange(commands.Open(b"no recording"))
    failing.exchange(commands.GiveUpLoading(Failed("trust", "")))
    failing.relay()
    assert "the sealed recording" in failing.owner.inbox[-1].reason
    assert "only its owner is told why" in failing.tuner.inbox[-1].reason


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.data())
def test_a_damaged_file_is_refused_or_has_the_same_cards(tuned, data):
    good, path = (tuned.folder / "adapter").read_bytes(), tuned.folder / "damaged"
    at = data.draw(st.integers(0, 400) | st.integers(0, len(good) - 1))
    is_cut, change = data.draw(st.booleans()), data.draw(st.integers(1, 255))
    path.write_bytes(good[:at] + (b"" if is_cut else bytes([good[at] ^ change]) + good[at + 1 :]))
    with contextlib.suppress(InputError, TrustError):
        (file := AdapterFile(path)).require_whole()
        base = tuned.tuner.card_of(file)
        assert not is_cut and (file.card, base) == (tuned.adapter.card, tuned.base.card)
