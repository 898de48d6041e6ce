"""A user's real client and the owner's real release, against a host that lies, around a real TEE."""

import asyncio
import contextlib

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from client_tee.protocol import party_messages as messages
from grt.errors import InputError, LinkError, TrustError
from grt.home.folder import Home
from grt.home.policy_editor import revoke
from grt.hosted import link
from grt.hosted.client import HostedClient, ModelRequirements
from grt.hosted.errors import HostChanged, NotAdmitted, NotReleased
from grt.hosted.party import HostingParty
from grt.recordings.remote.endpoint import Route
from grt.sealed import Sampling
from grt_trust.boot.certificates import Role, issue
from grt_trust.boot.dice import BootMode
from grt_trust.identity import DeviceIdentity, RecorderIdentity
from grt_trust.jobs.hosting import Budget, Terms
from grt_trust.tls import Endpoint
from support.mock_host import CONTEXT, TOKENISER, WORDS, Gateway, MockHost, shared_world
from support.networks import small_network

PROMPT = list(range(1, 41))
HANG_UP = b""
OPEN_TO_ALL = Terms({}, anyone=Budget())


@pytest.fixture(scope="module")
def world(served):
    return shared_world(served)


@pytest.fixture(scope="module")
def host(world):
    return world.hosting(terms=OPEN_TO_ALL)


@pytest.fixture
async def gateway(host):
    async with Gateway(host).open() as opened:
        yield opened


@pytest.fixture
def heard(monkeypatch):
    """The kinds of the messages that have reached any TEE."""
    kinds, decode = [], messages.decode_from_party

    def listening(data):
        kinds.append(type(message := decode(data)))
        return message

    monkeypatch.setattr(messages, "decode_from_party", listening)
    return kinds


@contextlib.asynccontextmanager
async def client_of(gateway, party, **requirements):
    client = HostedClient(gateway.url, party, ModelRequirements(**{"allow_unconfined": True} | requirements))
    try:
        yield client
    finally:
        await client.close()


async def ask(client, prompt=PROMPT, count=4, **options):
    async with client.generate(prompt, count, Sampling(), **options) as answer:
        return [token async for tokens in answer for token in tokens]


async def refusal(gateway, party, **requirements):
    async with client_of(gateway, party, **requirements) as client:
        with pytest.raises(TrustError) as raised:
            await ask(client)
    return str(raised.value)


async def test_an_honest_host_is_accepted(world, gateway, heard):
    wanted = {"owner": "owner", "model": world.chat.digest[:8]}
    async with client_of(gateway, world.parties["alice"], **wanted) as client:
        assert len(await ask(client)) == 4 and client.tokeniser == TOKENISER
    assert heard == [messages.Enquire, messages.Hello, messages.AskTokeniser, messages.Generate]


async def test_a_tee_that_the_policy_refuses_hears_nothing(world, gateway, heard, tmp_path):
    trusting_nobody = HostingParty.create("dora", tmp_path / "dora")
    assert "unknown authority" in await refusal(gateway, trusting_nobody)
    assert "--allow-unconfined" in await refusal(gateway, world.parties["alice"], allow_unconfined=False)
    wary = world.newcomer("erin", tmp_path / "erin")
    revoke(wary.home, world.identity.id)
    assert "is revoked" in await refusal(gateway, wary)
    assert gateway.host.relay().phase == "ready"
    debugged = DeviceIdentity.load(world.host.home, mode=BootMode.DEBUG)
    gateway.host = MockHost(world, world.chat, identity=debugged)
    assert "debug mode" in await refusal(gateway, world.parties["alice"])
    with pytest.raises(TrustError, match="debug mode"):
        await world.release_async(gateway.url, world.path_of("chat"), OPEN_TO_ALL)
    assert heard == []


@pytest.mark.parametrize("certificate", ["self-made", "the TEE's", "a recorder's"])
async def test_a_host_that_ends_tls_itself_hears_nothing(world, gateway, heard, monkeypatch, certificate):
    credential = issue(Role.DEVICE_TLS, Ed25519PrivateKey.generate(), None)
    if certificate == "the TEE's":  # which anyone can copy, and can use to certify a key of its own
        genuine = world.identity._booted.leaf(Role.DEVICE_TLS)
        credential = issue(Role.DEVICE_TLS, credential.key, type(genuine)(credential.key, genuine.chain[1:]))
    elif certificate == "a recorder's":
        credential = RecorderIdentity.load(world.recorder_home)._tls
    endpoint = Endpoint(credential, world.identity.policy, server=False, hosting=True)
    monkeypatch.setattr(DeviceIdentity, "party_channel", lambda _, limit: endpoint.channel(limit))
    assert "the host's TEE is not trusted here" in await refusal(gateway, world.parties["alice"])
    assert heard == []


async def test_a_user_does_not_say_who_it_is_before_it_accepts_the_model(world, gateway, heard, tmp_path):
    alice = world.parties["alice"]
    assert "is not known here" in await refusal(gateway, world.newcomer("dora", tmp_path / "dora", False))
    assert "not bob" in await refusal(gateway, alice, owner="bob")
    assert "the host serves model" in await refusal(gateway, alice, model=world.one_slot.digest[:8])
    wary = world.newcomer("erin", tmp_path / "erin")
    revoke(wary.home, RecorderIdentity.load(world.recorder_home).id)
    assert "signed by a recorder that is not trusted here" in await refusal(gateway, wary)
    assert set(heard) == {messages.Enquire}


async def test_a_host_with_a_model_of_its_own_under_the_owners_name_is_refused(world, heard, tmp_path):
    namesake = world.newcomer("owner", tmp_path, knows_owner=False)
    host = MockHost(world, world.sealed("namesake", small_network(0), namesake))
    host.connect(namesake, as_owner=True).release(world.terms("alice"))
    host.load()
    heard.clear()
    async with Gateway(host).open() as gateway:
        assert "owner, is not known here" in await refusal(gateway, world.parties["alice"], owner="owner")
    assert heard == [messages.Enquire]


async def test_a_user_who_wants_the_gpu_alone_accepts_only_one_slot(world, gateway, heard):
    assert "--conversations 1" in await refusal(gateway, world.parties["alice"], alone=True)
    assert messages.Generate not in heard
    gateway.host = world.hosting(world.one_slot)
    async with client_of(gateway, world.parties["alice"], alone=True) as client:
        assert await ask(client)


async def test_a_user_is_told_why_it_is_not_served(world, gateway):
    async with client_of(gateway, world.parties["bob"]) as client:
        gateway.host = MockHost(world, world.chat)
        with pytest.raises(NotReleased, match="grt release"):
            await client.connect()
        gateway.host = world.hosting(terms=world.terms("alice"))
        with pytest.raises(NotAdmitted):
            await client.connect()
        await world.release_async(gateway.url, world.path_of("chat"), world.terms("bob"))
        assert await ask(client)


async def test_the_owner_sends_no_manifest_before_it_is_admitted(world, gateway):
    """A host may hand the TEE several messages at once, and those of an unknown party must be small."""
    gateway.tamper = lambda record: [HANG_UP if gateway.host.trace[-1].admitted else record]
    with pytest.raises(LinkError):
        async with link.connect(
            Route.to_host(gateway.url), world.owner, as_owner=True, allow_unconfined=True
        ):
            pass


@pytest.mark.parametrize("change", [None, "model", "device", "TEE's code"])
async def test_a_change_is_noticed_on_connecting_again(world, gateway, heard, tmp_path, change):
    identity = None
    if change == "device":
        Home(tmp_path).ensure(maker=world.recorder_home, recorder=False)
        identity = DeviceIdentity.load(tmp_path)
    elif change == "TEE's code":
        identity = DeviceIdentity.load(world.host.home, engine="cuda")
    async with client_of(gateway, world.parties["alice"]) as client:
        first = await ask(client)
        gateway.host = world.hosting(world.one_slot if change == "model" else None, identity=identity)
        await client.close()
        heard.clear()
        if not change:
            assert await ask(client) == first and client.connections == 2
            return
        for _ in range(2):
            with pytest.raises(HostChanged, match=f"another {change} than"):
                await ask(client)
    assert set(heard) == {messages.Enquire}


def _flipped(record):
    return record[:20] + bytes([record[20] ^ 1]) + record[21:]


TAMPERINGS = {  # Each takes the records of an answer of four tokens, and one that was sent to another user.
    "honest": lambda records, others: records,
    "replayed": lambda records, others: [records[0], *records],
    "reordered": lambda records, others: [records[0], records[2], records[1], records[3]],
    "dropped": lambda records, others: [records[0], *records[2:]],
    "cut": lambda records, others: [*records[:3], HANG_UP],
    "cut within": lambda records, others: [*records[:3], records[3][:-1], HANG_UP],
    "flipped": lambda records, others: [records[0], _flipped(records[1]), *records[2:]],
    "another's": lambda records, others: [records[0], others, *records[2:]],
}


@pytest.mark.parametrize("tampering", TAMPERINGS)
async def test_an_answer_that_was_tampered_with_never_passes_for_whole(world, gateway, tampering):
    records, got = [], []

    def tamper(record):
        records.append(record)
        return TAMPERINGS[tampering](records[4:], records[1]) if len(records) == 8 else []

    async with (
        client_of(gateway, world.parties["alice"]) as alice,
        client_of(gateway, world.parties["bob"]) as bob,
    ):
        await asyncio.gather(alice.connect(), bob.connect())
        gateway.tamper = lambda record: records.append(record) or [record]
        expected = await ask(bob)
        gateway.tamper = tamper
        async with alice.generate(PROMPT, 4, Sampling()) as answer:
            with contextlib.nullcontext() if tampering == "honest" else pytest.raises(LinkError):
                async for tokens in answer:
                    got += tokens
            assert got == expected[: len(got)] and (answer.ending == "length") == (tampering == "honest")
            with contextlib.suppress(LinkError):
                await answer.stop()  # It must not wait for an end that cannot come.
        gateway.tamper = lambda record: [record]
        assert await ask(alice) == await ask(bob) == expected


async def test_a_bad_argument_is_refused_before_it_can_end_the_users_other_requests(world, gateway):
    async with client_of(gateway, world.parties["alice"]) as client:
        prompts = ([], [-1], [WORDS], [1, messages.FILLER_TOKEN], [1 << 40], [1] * CONTEXT)
        others = ({"count": 0}, {"pad": 0}, {"pad": messages.MAX_PAD + 1})
        for arguments in (*({"prompt": prompt} for prompt in prompts), *others):
            with pytest.raises(InputError):
                await ask(client, **arguments)
        assert len(await ask(client, [1] * (CONTEXT - 2), 10**30, pad=100)) == 2 and client.connections == 1
