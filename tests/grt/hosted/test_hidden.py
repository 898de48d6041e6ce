"""What a host learns of a hidden model and of its users, from all that it ever holds."""

import contextlib
import re
import struct

import msgspec
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from client_tee.protocol import commands
from client_tee.protocol import party_messages as messages
from client_tee.protocol.commands import Exchange, Failure
from client_tee.recording_session import RecordingSession
from gpushim.messages import Failed, Request
from gpushim.recording_stats import CloudStats, RecordingStats
from grt.errors import InputError, TrustError
from grt.home.folder import Home
from grt.recordings.cache import RecordingCache
from grt.sealed.model_file import HostedFile, SealedModel
from grt_trust.errors import Malformed, Refused
from grt_trust.jobs.hosting import Admission, Budget, Description, Terms
from grt_trust.jobs.sealed_streams import FRAME_SIZE, Purpose, decrypt_whole, encrypt_whole
from grt_trust.signed_file import unverified_body
from replayer.actions import WriteMemory
from replayer.recording import RecordingBody
from replayer.verify import RECORDING
from support.hosting import listening
from support.mock_host import CONTEXT, TOKENISER, USERS, MockHost, shared_world
from support.networks import small_network

PROMPT = list(range(101, 141))
PIECE = 24


@pytest.fixture(scope="module")
def world(served):
    return shared_world(served)


def expanded(data):
    """Returns the data, followed by what each zstd frame anywhere in it expands to."""
    found = [data]
    for match in re.finditer(re.escape(zstandard.FRAME_HEADER), data):
        with contextlib.suppress(zstandard.ZstdError):
            found.append(
                expanded(zstandard.ZstdDecompressor().decompressobj().decompress(data[match.start() :]))
            )
    return b"".join(found)


def pieces(data):
    """Returns some pieces from all over the data, with enough variety that they cannot occur by chance."""
    varied = [part for at in range(0, len(data), PIECE) if len(set(part := data[at : at + PIECE])) > 10]
    assert varied
    return varied[:: len(varied) // 20 + 1]


def secrets_of(world, model, sealed_recording):
    key = world.owner._model_key(model.digest)
    card, description = world.owner.card_of(model), Description.decrypt(key, model.description)
    signed = decrypt_whole(key, Purpose.RECORDING, sealed_recording, "it")
    body = unverified_body(RECORDING, signed)
    recording = msgspec.msgpack.decode(body, type=RecordingBody)
    written = [each.data for each in recording.setup.actions if isinstance(each, WriteMemory)]
    with model.weights() as file:
        weights = decrypt_whole(key, Purpose.WEIGHTS, file.read(), "it")
    return {
        "skeleton": pieces(description.skeleton or model.skeleton),
        "hash": [card.skeleton_hash.encode(), bytes.fromhex(card.skeleton_hash), card.salt.encode()],
        "names": [tensor.name.encode() for tensor in (*card.inputs, *card.outputs)],
        "recording": [*pieces(body), signed[-64:]],
        "shaders": pieces(b"".join(written)),
        "weights": pieces(weights),
        "tokeniser": pieces(TOKENISER),
        "key": [key],
        "prompt": [struct.pack("<8I", *PROMPT[:8])],
        "users": [text for name in USERS for text in _forms(name, world.owner.known()[name])],
    }


def _forms(name, key):
    return [key.encode(), bytes.fromhex(key), *([name.encode()] if len(name) > 8 else [])]


def found_in(data, secrets):
    data = expanded(data)
    return {kind for kind, parts in secrets.items() if any(part in data for part in parts)}


def all_that_the_host_holds(world, name):
    """Records afresh, fails in several ways, and serves. Returns the bytes, and the sealed recording."""
    host = MockHost(world, getattr(world, name))
    host.owner.release(world.terms(*USERS))
    host.describe()
    recording = host.record().recording
    for command in (commands.Open(recording[:-1]), commands.Open(recording), commands.Get(0, 64)):
        host.exchange(command)
    host.exchange(commands.Open(recording))
    host.send_weights()
    user = host.connect(USERS[2])
    user.send(messages.AskTokeniser())
    outcomes = {user.outcome(n) for n in (user.submit(PROMPT), user.submit_index(1), user.submit_index(99))}
    assert len(outcomes) == 2
    host.exchange(commands.Run(0, 0))
    host.connect("owner", as_owner=True)
    return world.path_of(name).read_bytes() + msgspec.msgpack.encode(host.held) + host.window, recording


@pytest.mark.parametrize("name", ["chat", "lookup", "one_slot"])
def test_nothing_that_the_host_holds_has_any_part_of_a_hidden_model(world, name):
    held, recording = all_that_the_host_holds(world, name)
    secrets = secrets_of(world, getattr(world, name), recording)
    assert found_in(held, secrets) == ({"skeleton", "hash", "names"} if name == "one_slot" else set())


def test_the_search_would_find_a_recording_or_a_description_that_was_only_compressed(world):
    recording, key = world.hosting().sealed_recording(), world.owner._model_key(world.chat.digest)
    plain = decrypt_whole(key, Purpose.RECORDING, recording, "it")
    plain += decrypt_whole(key, Purpose.DESCRIPTION, world.chat.description, "it")
    found = found_in(plain, secrets_of(world, world.chat, recording))
    assert found == {"skeleton", "hash", "names", "recording", "shaders", "tokeniser"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chat", "lookup"])
def test_the_files_and_the_log_of_a_real_host_have_no_part_of_a_hidden_model(world, name):
    path, home = world.path_of(name), world.host.home
    with listening(world.host, "host", path, "--server", world.recorder_url) as (url, _):
        world.release(url, path, *USERS)
    kept = RecordingCache(Home(home)).hosted_path(getattr(world, name).digest)
    files = [file.read_bytes() for file in world.host.folder.rglob("*") if file.is_file()]
    assert not found_in(b"".join(files), secrets_of(world, getattr(world, name), kept.read_bytes()))


@pytest.mark.parametrize("name", ["lookup", "one_slot"])
def test_the_host_chooses_nothing_that_goes_to_the_recorder_with_a_hidden_skeleton(world, name, monkeypatch):
    """Whatever is compressed together with a secret would let the host test guesses, by the size."""
    asked, begin = [], RecordingSession.__init__
    monkeypatch.setattr(
        RecordingSession, "__init__", lambda self, *rest: asked.append(rest[1]) or begin(self, *rest)
    )
    host, hidden = MockHost(world, getattr(world, name)), name == "lookup"
    host.owner.release(Terms({}))
    host.describe()
    recorded = host.record(Request(b"its own", "naive", 1, "panfrost", b"a guess", 5, True, True))
    skeleton = host.service._state._release.description.skeleton
    assert asked == [Request(skeleton, "pipelined", 0, history=b"" if hidden else b"a guess")]
    assert (recorded.history == b"a guess") == hidden
    assert (recorded.jobs, recorded.stats, recorded.cloud_stats) == (0, RecordingStats(), CloudStats(0))
    exchanges = [answer for answer in host.held if isinstance(answer, Exchange)]
    assert not any(each.submissions or each.submissions_done or each.batches for each in exchanges)
    assert host.exchange(commands.Open(recorded.recording)) == commands.Opened(b"", [])


@pytest.mark.parametrize("name", ["chat", "one_slot"])
def test_only_the_owner_is_told_why_a_hidden_model_does_not_load(world, name):
    recording = world.hosting(model := getattr(world, name)).sealed_recording()
    host = MockHost(world, model)
    host.owner.release(Terms({}))
    host.describe()
    host.gpu.memory.size = 4096
    failure = host.exchange(commands.Open(recording))
    assert isinstance(failure, Failure) and ("MiB" in failure.cause.reason) == (name == "one_slot")
    host.exchange(commands.GiveUpLoading(Failed("input", "")))
    host.relay()
    assert "MiB of secure memory" in host.owner.inbox[-1].reason


def test_the_frames_of_the_weights_do_not_show_where_a_tensor_ends(world):
    for model in (world.chat, world.lookup):
        with model.weights() as file:
            stream = file.read()
        weights = decrypt_whole(world.owner._model_key(model.digest), Purpose.WEIGHTS, stream, "it")
        assert len(weights) < FRAME_SIZE and len(stream) == len(
            encrypt_whole(bytes(32), Purpose.KEY, weights)
        )


def seen_by_host(host, act):
    """Returns each `Relayed` while `act` runs, with sizes in place of ciphertext and with no time."""
    host.held.clear()
    served = host.relay().served
    act()
    host.settle()
    return [
        (
            [len(data) for _, data in news.received],
            [len(data) for _, data in relayed.sent],
            (len(relayed.admitted), relayed.busy, relayed.running, relayed.waiting, relayed.served - served),
        )
        for news, relayed in zip(host.held[::2], host.held[1::2], strict=True)
    ]


def test_the_host_cannot_tell_which_user_connects(world):
    keys, budgets = world.owner.known(), (Budget(), Budget(1), Budget(10**18, 10**18))
    users = {name: Admission(keys[name], budget) for name, budget in zip(USERS, budgets, strict=True)}
    host = world.hosting(terms=Terms(users))
    alice, bob, carol = (seen_by_host(host, lambda name=name: host.connect(name)) for name in USERS)
    assert alice == bob == carol


def test_padded_answers_of_different_lengths_look_alike_to_the_host(world, monkeypatch):
    host, runs = world.hosting(), []
    run = host.server._entry.run
    monkeypatch.setattr(host.server._entry, "run", lambda: runs.append(1) or run())

    def seen(prompt, count, pad, end_token=None, cancel_after=None):
        ends = () if end_token is None else (end_token,)
        host.server._batching = msgspec.structs.replace(host.server._batching, end_tokens=ends)
        alice = host.connect("alice")
        runs.clear()

        def act():
            alice.submit(prompt, count, pad)
            if cancel_after:
                host.runs_until(lambda: len(alice.tokens(1)) == cancel_after)
                alice.send(messages.Cancel(1))

        trace = seen_by_host(host, act)
        alice.hang_up()
        return (trace, len(runs)), alice.tokens(1), alice.end(1).ending

    long = seen(PROMPT, 15, 16)
    cases = [long, seen(PROMPT[:35], 2, 16), seen(PROMPT, 100, 16, end_token=long[1][0])]
    assert [(len(tokens), ending) for _, tokens, ending in cases] == [
        (15, "length"),
        (2, "length"),
        (1, "stop"),
    ]
    assert cases[0][0] == cases[1][0] == cases[2][0] and long[0][1] == 16
    full, (cancelled, tokens, _) = seen([1] * (CONTEXT - 3), 100, 16), seen(PROMPT, 100, 16, cancel_after=3)
    assert (full[2], full[0][1], len(tokens), cancelled[1]) == ("context", 16, 3, 16)
    assert seen(PROMPT, 15, 1)[0] != seen(PROMPT, 2, 1)[0]


def opened(world, path):
    """Reads a sealed file as its host, its owner and the TEE do between them."""
    model = HostedFile(path)
    card, key = world.owner.card_of(model), world.owner._model_key(model.digest)
    inner = Description.decrypt(key, model.description) if model.description else Description()
    Description(b"", inner.skeleton or model.skeleton, inner.tokeniser).check(card)
    with model.weights() as file:
        return decrypt_whole(key, Purpose.WEIGHTS, file.read(), "it"), card


@pytest.mark.parametrize("name", ["lookup", "one_slot"])
def test_a_damaged_file_is_refused_cleanly(world, name, tmp_path):
    whole, path = world.path_of(name).read_bytes(), tmp_path / "damaged.sealed"
    intact, front = opened(world, world.path_of(name)), len(whole) - getattr(world, name).stream_size()
    places = st.integers(0, 24) | st.integers(0, front + 60) | st.integers(0, len(whole) - 1)

    @settings(max_examples=100, derandomize=True, database=None, deadline=None)
    @given(places, st.none() | st.integers(0, 7))
    def check(place, bit):
        rest = b"" if bit is None else bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :]
        path.write_bytes(whole[:place] + rest)
        with contextlib.suppress(InputError, TrustError, Malformed, Refused):
            assert opened(world, path) == intact  # Base64 has bits to spare.

    check()


def test_a_hidden_model_is_for_hosts_alone(world):
    with pytest.raises(InputError, match="serve it with `grt host`"):
        SealedModel(world.path_of("lookup"))
    world.sealed("open", small_network(0))
    assert SealedModel(world.folder / "open.sealed").skeleton
