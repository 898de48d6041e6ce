"""A host that does as a test tells it, around a real TEE in this process, and parties that do likewise.

Each `Relay` runs the GPU at most once, so a test can act between any two runs.
"""

import contextlib
import itertools
import secrets
import socket
from functools import cache, cached_property
from unittest import mock

import msgspec
import numpy as np
from aiohttp import WSMsgType, web
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from onnx import helper

from client_tee.hosting import hosted_model
from client_tee.platforms.simulated import SimulatedPlatform
from client_tee.protocol import commands
from client_tee.protocol import party_messages as messages
from client_tee.protocol.commands import Exchange, HostLimits, Relay, Relayed, Stepped
from client_tee.protocol.job_events import NeedsAdapter, NeedsWeights
from client_tee.protocol.party_messages import FILLER_TOKEN, TOKEN_TYPE
from client_tee.service import TeeService
from gpushim.messages import Request
from gpuspec.skus import SKUS
from grt.home.folder import Home
from grt.home.revocation_lists import ListReceiver
from grt.hosted.party import HostingParty
from grt.recordings.remote.endpoint import RecorderEndpoint
from grt.recordings.remote.relay import relay
from grt.sealed.model_file import HostedFile
from grt.tee.connection import expect
from grt_models.language import build_lazily
from grt_trust.boot.certificates import Role, issue
from grt_trust.errors import ChannelBroken
from grt_trust.identity import DeviceIdentity
from grt_trust.jobs.hosting import RecorderPolicy
from grt_trust.tls import Endpoint
from simgpu.gpu import SimulatedGpu
from support.hosting import Parties
from support.language_models import like_smollm
from support.networks import default_engine, graph_model
from support.parties import trust

CONTEXT, SLOTS, WORDS = 200, 3, 257
TOKENISER = b"a telling tokeniser, with its template; " * 40
LIMITS = HostLimits(queue=16, queue_seconds=1e6, per_user=8, per_user_connections=8)
WIDTH, WIDE_ROWS = 16, 40_000  # The result of the ONNX model has 2.4 MiB.
USERS = ("alice", "bob", "carol-whose-name-has-forty-letters-in-it")


def _lookup_model():
    """Its run fails on an index out of range, uses scratch memory, and gives a large result."""
    rng = np.random.default_rng(0)
    shapes = {"telling_table": (50, WIDTH), "telling_matrix": (WIDTH, WIDTH)}
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    nodes = [
        helper.make_node("Gather", ["telling_table", "telling_input"], ["rows"]),
        helper.make_node("MatMul", ["rows", "telling_matrix"], ["once"]),
        helper.make_node("Softmax", ["once"], ["shares"]),
        helper.make_node("MatMul", ["shares", "telling_matrix"], ["twice"]),
        helper.make_node("Expand", ["twice", "shape"], ["telling_output"]),
    ]
    feeds = {"telling_input": np.zeros(1, np.int64)}
    return graph_model(nodes, feeds, ["telling_output"], weights | {"shape": [WIDE_ROWS, WIDTH]})


class World(Parties):
    """The host's device and the recorder have one authority. Each model is sealed and recorded once."""

    def __init__(self, folder, recorder_home, recorder_url):
        Home(folder / "host/home").ensure(maker=recorder_home, recorder=False)
        super().__init__(folder, USERS)
        self.recorder_home, self.recorder_url = recorder_home, recorder_url
        self.identity = DeviceIdentity.load(self.host.home)
        self.recordings = {}  # sealed, by the digest of the card and the device's id
        self.llama = like_smollm(folder / "llama")

    def newcomer(self, name, folder, knows_owner=True):
        """Returns a party in a home of its own, which trusts the host's authority."""
        party = HostingParty.create(name, folder)
        trust(folder, self.host.home)
        if knows_owner:
            party.add(self.owner.public)
        return party

    def sealed(self, name, model, owner=None, **options):
        (owner or self.owner).seal_model(model, path := self.folder / f"{name}.sealed", **options)
        return HostedFile(path)

    def path_of(self, name):
        getattr(self, name)
        return self.folder / f"{name}.sealed"

    @cached_property
    def chat(self):
        model = build_lazily(self.llama, CONTEXT, stages=(), slots=SLOTS)
        return self.sealed("chat", model, hide_architecture=True, tokeniser=TOKENISER)

    @cached_property
    def one_slot(self):
        """The only one whose architecture is not hidden."""
        model = build_lazily(self.llama, CONTEXT, stages=(), slots=1)
        return self.sealed("one_slot", model, tokeniser=TOKENISER)

    @cached_property
    def lookup(self):
        return self.sealed("lookup", _lookup_model(), hide_architecture=True)

    def hosting(self, model=None, terms=None, **options):
        """Returns a host whose TEE has loaded the model, and by default admits all of `USERS`."""
        host = MockHost(self, model or self.chat, **options)
        host.owner.release(terms or self.terms(*USERS))
        host.load()
        return host


@cache
def shared_world(served):
    """Takes the fixture `served`, whose recorder it uses."""
    device, url = served
    (folder := device.folder.with_name("hosting-world")).mkdir()
    return World(folder, device.home, url)


class MockHost:
    """`held` has all that the TEE was given and has answered, and `trace` each `Relayed`."""

    def __init__(self, world, model, limits=LIMITS, identity=None, adapter=None):
        self.world, self.model, self.adapter = world, model, adapter
        self.identity = identity or world.identity
        self.gpu = SimulatedGpu(SKUS[self.identity.sku], 64 << 20, seed=0, engine=default_engine())
        self.window = memoryview(bytearray(1 << 20))
        self.service = TeeService(SimulatedPlatform(self.identity, self.gpu), self.window)
        self.held, self.trace, self.peers = [], [], {}
        self.numbers = itertools.count()
        begin = commands.BeginHosting(
            model.owner.key, model.digest, limits, adapter and adapter.card.canonical()
        )
        expect(self.exchange(begin), commands.Done)

    def exchange(self, command):
        with mock.patch.object(hosted_model, "_WORK_SECONDS", 0):
            answer = self.service.answer(command)
        self.held += [command, answer]
        return answer

    def kill(self):
        """There is no process to end."""

    @cached_property
    def owner(self):
        return self.connect("owner", as_owner=True)

    @property
    def server(self):
        return self.service._state._server

    def memory(self):
        """Returns a copy of all the GPU's memory that the loaded model takes."""
        memory = self.gpu.memory
        return bytes(memory.view(memory.base, self.server.replayer.recording.memory_needed))

    def is_scrubbed(self):
        memory = self.gpu.memory
        return not np.frombuffer(memory.view(memory.base, memory.size), np.uint64).any()

    def describe(self):
        return self.exchange(commands.Describe(self.model.skeleton, self.model.description))

    def record(self, request=None):
        hello = expect(self.exchange(commands.Record(request or Request(b"", "pipelined"))), Exchange)
        route = RecorderEndpoint(Home(self.world.host.home), self.world.recorder_url).route()
        lists = ListReceiver(Home(self.world.host.home))
        return relay(self, hello.ciphertext, route, None, None, False, lists).recorded

    def sealed_recording(self):
        key, recordings = (self.model.digest, self.identity.id), self.world.recordings
        if key not in recordings:
            recordings[key] = self.record().recording
        return recordings[key]

    def send_weights(self, stream=None):
        """Returns the TEE's last answer."""
        if stream is None:
            with self.model.weights() as file:
                stream = file.read()
        return self._feed(self.exchange(commands.Step(0)), NeedsWeights, stream)

    def _feed(self, answer, need, stream):
        while isinstance(answer, Stepped) and isinstance(answer.event, need):
            piece, stream = stream[: len(self.window)], stream[len(self.window) :]
            self.window[: len(piece)] = piece
            answer = self.exchange(commands.Step(len(piece)))
        return answer

    def try_loading(self, adapter_stream=None):
        """Returns the TEE's last answer."""
        expect(self.describe(), commands.Done)
        expect(self.exchange(commands.Open(self.sealed_recording())), commands.Opened)
        if adapter_stream is None and self.adapter:
            with self.adapter.weights() as file:
                adapter_stream = file.read()
        return self._feed(self.send_weights(), NeedsAdapter, adapter_stream)

    def load(self):
        expect(self.try_loading(), Stepped)
        self.settle()

    def relay(self, opened=(), received=(), closed=()):
        """Gives the TEE this news and whatever the peers have sent, and hands them its answers."""
        sent = [(number, peer.channel.drain()) for number, peer in self.peers.items()]
        news = Relay(list(opened), [*received, *(each for each in sent if each[1])], list(closed))
        self.trace.append(relayed := expect(self.exchange(news), Relayed))
        for number, ciphertext in relayed.sent:
            if number in self.peers:
                self.peers[number].take(ciphertext)
        for number in (*relayed.ended, *closed):
            if number in self.peers:
                self.peers.pop(number).is_over = True
        return relayed

    def settle(self):
        for _ in range(5000):
            if not self.relay().busy:
                return
        raise AssertionError("the TEE never comes to rest")

    def connect(self, name, as_owner=False, login=True, of_adapter=False):
        peer = Peer(self, self.world.parties.get(name, name))
        if login:
            peer.ask(messages.Hello(peer.login(), as_owner, of_adapter, checks_adapter=True))
        return peer

    def runs_until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.relay()
        raise AssertionError("it never happened")


class Peer:
    """A party's end of a connection, which sends whatever it is told to. `inbox` has all that it has got."""

    def __init__(self, host, party):
        self.host, self.party, self.number = host, party, next(host.numbers)
        self._key = Ed25519PrivateKey.generate()
        credential = issue(Role.PARTY_TLS, self._key, None)
        self.channel = Endpoint(credential, party.policy(), server=True, hosting=True).channel()
        self.inbox, self.is_over, self.is_broken = [], False, False
        self._requests = itertools.count(1)
        host.peers[self.number] = self
        host.relay(opened=[self.number])
        host.relay()

    def login(self):
        return self.party.login(self._key.public_key().public_bytes_raw().hex())

    def take(self, ciphertext):
        try:
            self.inbox += map(messages.decode_from_tee, self.channel.feed(ciphertext))
        except ChannelBroken:
            self.is_broken = True

    def send(self, message):
        self.channel.send(message if isinstance(message, bytes) else messages.encode(message))

    def ask(self, message):
        """Returns the last of the messages that the TEE sends at once, if any."""
        before = len(self.inbox)
        self.send(message)
        self.host.relay()
        return self.inbox[-1] if len(self.inbox) > before else None

    def hang_up(self):
        self.host.relay(closed=[self.number])

    @property
    def dismissal(self):
        """The cause for which the TEE has ended the connection, "" if it gave none, or None if it has not."""
        last = self.inbox[-1] if self.inbox else None
        cause = last.cause if isinstance(last, messages.Rejected) and not last.number else ""
        return cause if self.is_over else None

    def propose(self, terms, recorders=None, model=None, adapter=None):
        """Returns the owner's approval of the TEE's offer, or else the TEE's refusal."""
        recorders, nonce = recorders or RecorderPolicy.of(self.party.policy()), secrets.token_hex(32)
        device = self.host.identity.id
        manifest = self.party.draft(model or self.host.model, device, terms, recorders, True, adapter)
        answer = self.ask(messages.Propose(manifest.canonical(), nonce))
        if not isinstance(answer, messages.Attested):
            return answer
        return messages.Approve(self.party.approve_hosting(manifest, answer.attestation, nonce))

    def release(self, terms, recorders=None, **files):
        return self.ask(self.propose(terms, recorders, **files))

    def submit(self, prompt, count=4, pad=1, **changes):
        """Queues a request for a greedy answer, and returns its number."""
        tokens = np.array([*prompt, *[FILLER_TOKEN] * (-len(prompt) % pad)], TOKEN_TYPE).tobytes()
        request = messages.Generate(next(self._requests), tokens, count, bytes(28), bytes(8), b"", pad)
        self.send(request := msgspec.structs.replace(request, **changes))
        return request.number

    def submit_index(self, index):
        self.send(messages.Infer(number := next(self._requests), np.int64(index).tobytes(), False, None))
        return number

    def replies(self, number):
        return [message for message in self.inbox if getattr(message, "number", None) == number]

    def drawn(self, number):
        """Returns a request's tokens so far, with any filler."""
        data = b"".join(each.tokens for each in self.replies(number) if isinstance(each, messages.Tokens))
        return np.frombuffer(data, TOKEN_TYPE).tolist()

    def tokens(self, number):
        return [token for token in self.drawn(number) if token != FILLER_TOKEN]

    def end(self, number):
        """Returns the message that has ended a request, if any has."""
        return next((each for each in self.replies(number) if not isinstance(each, messages.Tokens)), None)

    def outcome(self, number):
        """Lets the TEE work until a request has ended, and returns its ending or the cause of its refusal."""
        self.host.runs_until(lambda: self.end(number))
        end = self.end(number)
        return getattr(end, "ending", None) or getattr(end, "cause", "outputs")

    def answer(self, prompt, count=4, **options):
        number = self.submit(prompt, count, **options)
        assert self.outcome(number) in ("length", "context")
        return self.tokens(number)


class Gateway:
    """Relays real clients to `host`, which a test may replace.

    `tamper` returns what goes to a client in place of the TEE's ciphertext. Empty bytes hang up.
    """

    def __init__(self, host):
        self.host = host
        self.tamper = lambda ciphertext: [ciphertext]
        self._sockets = {}

    @contextlib.asynccontextmanager
    async def open(self):
        app = web.Application()
        app.router.add_get("/channel", self._serve)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            await web.SockSite(runner, listener).start()
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            try:
                yield self
            finally:
                await runner.cleanup()

    async def _serve(self, request):
        websocket, host = web.WebSocketResponse(timeout=0.01), self.host
        await websocket.prepare(request)
        self._sockets[host, number := next(host.numbers)] = websocket
        await self._relay(host, opened=[number])
        async for message in websocket:
            if message.type is WSMsgType.BINARY:
                await self._relay(host, received=[(number, message.data)])
        del self._sockets[host, number]
        host.relay(closed=[number])
        return websocket

    async def _relay(self, host, **news):
        relayed = host.relay(**news)
        while True:
            for number, ciphertext in relayed.sent:
                websocket = self._sockets.get((host, number))
                for piece in self.tamper(ciphertext) if websocket is not None else ():
                    with contextlib.suppress(ConnectionError):
                        await (websocket.send_bytes(piece) if piece else websocket.close())
            if not relayed.busy:
                return
            relayed = host.relay()
