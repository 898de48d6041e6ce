"""What a hostile host gains by its commands to a hosting TEE, and by moving the parties' messages about."""

import itertools

import msgspec
import pytest

from client_tee.protocol import commands
from client_tee.protocol import party_messages as messages
from client_tee.protocol.commands import Done, Failure, IoMap, Opened, Stepped
from client_tee.protocol.job_events import Completed
from gpushim.messages import Failed, Request
from grt.errors import TrustError
from grt.hosted.party import HostingParty
from grt_trust.jobs import documents
from grt_trust.jobs.hosting import Description, HostingManifest, Login, RecorderPolicy, Terms
from grt_trust.jobs.sealed_streams import Purpose, decrypt_whole, encrypt_whole
from simgpu.memory import BASE
from support.loopback import skeleton_of
from support.mock_host import LIMITS, TOKENISER, USERS, MockHost, shared_world
from support.networks import small_network

PROMPT = list(range(1, 41))


@pytest.fixture(scope="module")
def world(served):
    return shared_world(served)


@pytest.fixture(scope="module")
def host(world):
    return world.hosting()


def released(world, model=None, recorders=None):
    host = MockHost(world, model or world.chat)
    assert host.owner.release(world.terms(*USERS), recorders).phase == "loading"
    return host


def key_of(world, model):
    return world.owner._model_key(model.digest)


def flipped(data, place=-20):
    changed = bytearray(data)
    changed[place] ^= 1
    return bytes(changed)


def test_a_login_is_of_use_only_on_its_own_connection_and_for_its_own_key(world, host):
    alice, thief, forger = (host.connect(name, login=False) for name in ("alice", "bob", "bob"))
    thief.ask(messages.Hello(alice.login(), False))
    own = documents.decode(forger.login(), Login)
    claim = msgspec.structs.replace(own, party=documents.decode(alice.login(), Login).party)
    forger.ask(messages.Hello(world.parties["bob"]._sign(claim).canonical(), False))
    assert thief.dismissal == forger.dismissal == "trust"
    assert isinstance(alice.ask(messages.Hello(alice.login(), False)), messages.Welcome)
    alice.hang_up()


def test_nothing_but_the_introduction_is_given_before_a_login(world, host):
    for message in (messages.AskTokeniser(), messages.Withdraw(), messages.Cancel(1), bytes(8 << 10)):
        (stranger := host.connect("alice", login=False)).ask(message)
        assert stranger.is_over and {type(each) for each in stranger.inbox} <= {messages.Rejected}
    assert host.connect("alice", login=False).ask(messages.Enquire()).cover.card == world.chat.digest


def test_only_the_owner_acts_as_the_owner(world, host, tmp_path):
    namesake = world.newcomer("owner", tmp_path, knows_owner=False)
    assert host.connect(namesake).dismissal == "not admitted"
    assert {host.connect(party, as_owner=True).dismissal for party in (namesake, "alice")} == {"trust"}
    approval = host.owner.propose(world.terms("bob"))
    for message in (approval, messages.Propose(b"", ""), messages.Withdraw()):
        (alice := host.connect("alice")).ask(message)
        assert alice.dismissal == "link"
    assert host.connect("owner", as_owner=True).inbox[0].terms == world.terms(*USERS)


def test_a_host_that_names_itself_the_owner_cannot_set_terms_for_anothers_model(world, tmp_path):
    mallory = world.newcomer("mallory", tmp_path)
    card, policy = world.one_slot.card, RecorderPolicy.of(world.owner.policy())
    genuine = world.owner.draft(world.one_slot, world.identity.id, Terms({}), policy, True)
    covered = msgspec.structs.replace(genuine, cover=HostingParty._cover(mallory, card, False))
    host = MockHost(world, world.one_slot)
    host.service.unload()
    host.exchange(commands.BeginHosting(mallory.known()["mallory"], card.digest(), LIMITS))
    for manifest in (genuine, covered):
        (peer := host.connect(mallory, as_owner=True)).ask(messages.Propose(manifest.canonical(), "0" * 64))
        assert peer.dismissal == "trust"
    assert host.connect("owner", as_owner=True).dismissal == "trust"
    assert MockHost(world, world.chat).owner.propose(Terms({}), model=world.one_slot).cause == "trust"


def test_an_approval_serves_once_in_one_tee(world):
    host = world.hosting(terms=world.terms("bob"))
    generous = host.owner.propose(world.terms("alice", "bob"))
    assert "alice" in host.owner.ask(generous).terms.users
    host.owner.release(world.terms("bob"))
    for tee, is_proposed in itertools.product((host, MockHost(world, world.chat)), (False, True)):
        owner = tee.connect("owner", as_owner=True)
        if is_proposed:
            owner.propose(world.terms("alice", "bob"))
        owner.ask(generous)
        assert owner.dismissal == ("trust" if is_proposed else "link")
        assert tee.connect("alice").dismissal == ("not admitted" if tee is host else "not released")


def test_a_withdrawal_cancels_a_proposal_whose_approval_the_host_holds_back(world):
    host = world.hosting()
    held_back = host.owner.propose(world.terms("alice"))
    host.connect("owner", as_owner=True).ask(messages.Withdraw())
    assert host.owner.ask(held_back).cause == "link" and host.relay().phase == "waiting"


def test_a_manifest_with_an_unusable_policy_is_refused_before_any_key_is_sent(world, host):
    policy = msgspec.structs.replace(RecorderPolicy.of(world.owner.policy()), roots=(b"no certificate",))
    assert host.connect("owner", as_owner=True).propose(Terms({}), policy).cause == "input"


@pytest.mark.parametrize(
    ("deliver", "answered"),
    [
        (lambda first, second, others: [first, second], 2),
        (lambda first, second, others: [first, first], 1),
        (lambda first, second, others: [second, first], 0),
        (lambda first, second, others: [second], 0),
        (lambda first, second, others: [first[:-1], second], 0),
        (lambda first, second, others: [first, flipped(second)], 1),
        (lambda first, second, others: [others], 0),
    ],
    ids=["honest", "replayed", "reordered", "dropped", "cut", "flipped", "another's"],
)
def test_a_request_out_of_place_does_not_run_and_ends_the_connection(host, deliver, answered):
    alice, twin, served = host.connect("alice"), host.connect("alice"), host.relay().served
    records = []
    for peer in (alice, alice, twin):
        peer.submit(PROMPT, 1)
        records.append(peer.channel.drain())
    for record in deliver(*records):
        host.relay(received=[(alice.number, record)])
    assert host.relay().served - served == answered == sum(bool(alice.end(number)) for number in (1, 2))
    assert alice.is_over == (answered < 2) and not twin.replies(1)
    alice.hang_up(), twin.hang_up()


def test_a_swapped_skeleton_or_tokeniser_is_refused(world):
    model, other_skeleton = world.one_slot, skeleton_of(small_network(0))
    host, key = released(world, model), key_of(world, model)
    for skeleton, description in (
        (other_skeleton, model.description),
        (model.skeleton, b""),
        (model.skeleton, flipped(model.description)),
        (model.skeleton, world.chat.description),
        (model.skeleton, Description(tokeniser=TOKENISER + b"!").encrypt(key)),
        (model.skeleton, world.hosting(model).sealed_recording()),
    ):
        assert host.exchange(commands.Describe(skeleton, description)).cause.blame == "trust"
        assert isinstance(host.exchange(commands.Record(Request(b"", "pipelined"))), Failure)
    host.load()
    assert host.connect("alice").ask(messages.AskTokeniser()).data == TOKENISER


def test_only_a_recording_that_the_tee_has_sealed_for_this_model_opens(world):
    sealed, others = (world.hosting(model).sealed_recording() for model in (world.chat, world.one_slot))
    key = key_of(world, world.chat)
    plain = decrypt_whole(key, Purpose.RECORDING, sealed, "it")
    of_other_model = decrypt_whole(key_of(world, world.one_slot), Purpose.RECORDING, others, "it")
    host = released(world)
    host.describe()
    resealed = encrypt_whole(key, Purpose.RECORDING, of_other_model)
    for recording in (plain, others, resealed, flipped(sealed), sealed[:-1], world.chat.description):
        assert isinstance(host.exchange(commands.Open(recording)), Failure)
        assert isinstance(host.exchange(commands.Step(0)), Failure)
    assert isinstance(host.exchange(commands.Open(sealed)), Opened)


def test_swapped_or_damaged_weights_are_never_served(world):
    with world.chat.weights() as own, world.one_slot.weights() as others:
        weights, of_other_model = own.read(), others.read()
    host = released(world)
    host.describe()
    for stream in (of_other_model, flipped(weights, 500), weights[:-20], weights + b"more", weights):
        assert host.connect("alice").dismissal == "busy"
        host.exchange(commands.Open(host.sealed_recording()))
        answer = host.send_weights(stream)
        assert isinstance(answer, Stepped if stream is weights else Failure)
    assert isinstance(answer.event, Completed) and host.connect("alice").answer(PROMPT)


def test_a_recorder_that_the_owner_does_not_accept_gets_nothing_and_its_recording_is_not_used(world):
    accepted = world.hosting()
    elsewhere = RecorderPolicy.of(world.owner.policy(), only=("0" * 40,))
    host = released(world, recorders=elsewhere)
    host.describe()
    with pytest.raises(TrustError):
        host.record()
    sent = [answer.ciphertext for answer in host.held if isinstance(answer, commands.Exchange | Failure)]
    assert sum(map(len, sent[2:])) < 100  # after the two flights of the handshake
    assert isinstance(host.exchange(commands.Open(accepted.sealed_recording())), Failure)
    host.exchange(commands.GiveUpLoading(Failed("link", "it is not my fault")))
    host.relay()
    assert "not among those that the model's owner has named" in host.owner.inbox[-1].reason
    alice = accepted.connect("alice")
    assert accepted.owner.release(world.terms("alice"), elsewhere).phase == "loading"
    assert alice.dismissal == "not released" and accepted.is_scrubbed()


def _in_phase(world, phase):
    if phase in ("ready", "expired"):
        host = world.hosting()
        host.connect("alice").answer(PROMPT)
        if phase == "expired":
            host.owner.release(world.terms(expires=1))
        return host
    if phase == "waiting":
        return MockHost(world, world.chat)
    host = released(world)
    host.describe()
    host.exchange(commands.Open(host.sealed_recording()))
    with world.chat.weights() as file:
        host.exchange(commands.Step(0))
        host.exchange(commands.Step(file.readinto(host.window) - 1))  # All the weights are then in place.
    return host


@pytest.mark.parametrize("phase", ["waiting", "loading", "ready", "expired"])
def test_no_other_command_reads_writes_or_runs_anything(world, phase):
    host = _in_phase(world, phase)
    recording = world.hosting().sealed_recording()
    refused = [
        *(commands.Get(0, 64, part) for part in ("outputs", "state")),
        *(commands.Put(part, 0, 64) for part in ("weights", "inputs", "state")),
        *(commands.DecryptForDevice(recording, weights) for weights in (False, True)),
        *(commands.EncryptForDevice(b"data", weights) for weights in (False, True)),
        *(commands.BusAccess(kind, BASE, 64) for kind in ("read memory", "write memory")),
        *(commands.BusAccess(kind) for kind in ("read register", "write register", "power", "clock")),
        commands.Run(0, 0),
        commands.SetShapes("inputs", []),
        commands.SetUp([IoMap([], [0], [])]),
        commands.Load("0" * 64),
        commands.BeginJob(b"", recording, {}),
        commands.Approve(None),
        commands.BeginSealing("0" * 64),
        commands.Attest("0" * 64),
        commands.BeginHosting("0" * 64, world.chat.digest, LIMITS),
        commands.Deliver(b""),
    ]
    loading = [
        commands.Record(Request(skeleton_of(small_network(0)), "naive")),
        commands.Open(recording),
        commands.Step(0),
        commands.Unload(),
        commands.Describe(b"", world.chat.description),
        commands.GiveUpLoading(Failed("input", "")),
    ]
    harmless = commands.TakeRevocations([recording])
    assert {*map(type, [*refused, *loading, harmless]), commands.Relay} == set(commands.Command.__args__)
    memory = host.gpu.memory.view(BASE, 8 << 20)
    before, busy_seconds = bytes(memory), host.gpu.cores.busy_seconds
    host.window[:] = marks = b"\xaa" * len(host.window)
    for command in refused + (loading if phase != "loading" else []):
        assert isinstance(host.exchange(command), Failure), command
    assert host.exchange(harmless) == commands.Done()
    assert (bytes(memory), bytes(host.window), host.gpu.cores.busy_seconds) == (before, marks, busy_seconds)
    assert any(before) == (phase != "waiting") and host.relay().phase == phase
    if phase == "ready":
        assert host.connect("alice").answer(PROMPT)


def test_the_weights_are_gone_before_a_recorder_gets_the_gpu_or_the_host_gives_up(world):
    for command in (commands.Record(Request(b"", "naive")), commands.GiveUpLoading(Failed("gpu", "\x1b[2J"))):
        host = _in_phase(world, "loading")
        assert not host.is_scrubbed()
        assert isinstance(host.exchange(command), commands.Exchange | Done) and host.is_scrubbed()
    assert host.relay().phase == "waiting" and host.owner.inbox[-1].reason == "the host says:  [2J"
    assert isinstance(host.describe(), Failure)


def test_news_of_connections_that_do_not_exist_changes_nothing(host):
    alice = host.connect("alice")
    assert host.relay(received=[(10**9, b"data")], closed=[10**9 + 1]).ended == []
    assert alice.answer(PROMPT)
    host.peers.pop(alice.number)
    alice.submit(PROMPT)
    relayed = host.relay(opened=[alice.number], received=[(alice.number, alice.channel.drain())])
    assert relayed.ended == [alice.number] and not relayed.running


def test_a_manifest_has_one_digest_however_its_expiry_is_written(world):
    policy = RecorderPolicy.of(world.owner.policy())
    manifest = world.owner.draft(world.chat, world.identity.id, Terms({}, expires=5), policy, True)
    assert documents.decode(manifest.canonical(), HostingManifest).digest() == manifest.digest()
