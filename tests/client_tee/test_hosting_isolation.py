"""What one user of a hosted model can do to the others, and what is left of it in the GPU's memory."""

import struct
import time

import msgspec
import numpy as np
import pytest

from client_tee.hosting import accounts, server
from client_tee.hosting.connection import MAX_MESSAGES_AHEAD
from client_tee.protocol import party_messages as messages
from client_tee.protocol.party_messages import SAMPLING_RANGES, Cancel, Usage
from grt.sealed import Sampling, sampling
from grt_trust.jobs.hosting import Budget, Terms
from support.mock_host import CONTEXT, LIMITS, SLOTS, USERS, WORDS, shared_world

PROMPT = list(range(1, 41))
CAROL = USERS[2]


@pytest.fixture(scope="module")
def world(served):
    return shared_world(served)


@pytest.fixture(scope="module")
def host(world):
    return world.hosting()


@pytest.fixture(scope="module")
def expected(host):
    answer = (alice := host.connect("alice")).answer(PROMPT, 12)
    alice.hang_up()
    return answer


def limited(world, model=None, **limits):
    return world.hosting(model, limits=msgspec.structs.replace(LIMITS, **limits))


def used(host):
    return host.connect("owner", as_owner=True).inbox[-1].used


def test_only_the_same_connection_and_cache_key_hit_a_cache(world):
    host = world.hosting()

    def cached(peer, **options):
        peer.outcome(number := peer.submit(PROMPT, **options))
        return peer.end(number).cached_tokens

    alice = host.connect("alice")
    for other, key in ((host.connect("bob"), b""), (host.connect("alice"), b""), (alice, b"another")):
        cached(alice)
        assert (cached(alice), cached(other, cache_key=key)) == (len(PROMPT) - 1, 0)


def test_an_answer_that_a_prompt_would_cache_otherwise_is_not_reused_even_while_it_runs(world):
    host = world.hosting()
    alice, cached = host.connect("alice"), []
    for reuses in (True, False):
        host.server._batching = msgspec.structs.replace(host.server._batching, reuses_answers=reuses)
        first = alice.submit(PROMPT, 30, cache_key=bytes([reuses]))
        host.runs_until(lambda first=first: len(alice.tokens(first)) == 9)
        alice.outcome(second := alice.submit(PROMPT + alice.tokens(first), cache_key=bytes([reuses])))
        cached.append(alice.end(second).cached_tokens)
        host.settle()
    assert cached == [len(PROMPT) + 8, len(PROMPT)]


LEAVINGS = {
    "hang-up": lambda world, host, alice: alice.hang_up(),
    "garbage": lambda world, host, alice: alice.ask(b"garbage"),
    "dismissal": lambda world, host, alice: host.owner.release(world.terms("bob")),
    "expiry": lambda world, host, alice: host.owner.release(world.terms("alice", expires=1)),
}


@pytest.mark.parametrize("model", ["chat", "one_slot"])
@pytest.mark.parametrize("leaving", LEAVINGS)
def test_no_bit_of_the_gpus_memory_shows_that_a_user_was_there(world, model, leaving):
    host = world.hosting(getattr(world, model))
    before, alice = host.memory(), host.connect("alice")
    alice.answer(PROMPT, 3, pad=16)
    warm = Sampling(temperature=1, frequency_penalty=1).inputs()["sampling"].tobytes()
    running = alice.submit([*PROMPT[:20], *range(100, 200)], 50, sampling=warm)
    host.runs_until(lambda: len(alice.tokens(running)) > 3)
    assert host.memory() != before
    LEAVINGS[leaving](world, host, alice)
    assert alice.is_over and host.memory() == before


@pytest.mark.parametrize("model", ["chat", "one_slot"])
def test_nothing_is_left_of_an_evicted_conversation(world, model):
    """With one slot, this is what keeps a hostile owner's graph from finding an earlier user's data."""

    run_numbers = set()

    def memory_after(secret):
        host = world.hosting(getattr(world, model))
        alice, bob = host.connect("alice"), host.connect("bob")
        alice.answer(secret, 5)
        while_kept = host.memory()
        for key in range(SLOTS):
            bob.submit([7], 1, cache_key=bytes([key]))
        host.settle()
        run_numbers.add(host.server.replayer.sizes._runs)
        table = host.server.replayer.recording.size_table  # Each run fills it anew, with a random number.
        host.gpu.memory.zero(table.address, table.size)
        return while_kept, host.memory()

    one, other = memory_after(PROMPT), memory_after(list(range(50, 200)))
    assert one[0] != other[0] and one[1] == other[1] and len(run_numbers) == 2


def test_each_run_of_an_onnx_model_starts_from_the_same_memory(world):
    host = world.hosting(world.lookup)
    alice, states = host.connect("alice"), set()
    for index, outcome in ((3, "outputs"), (4, "outputs"), (50, "input"), (3, "outputs")):
        assert alice.outcome(alice.submit_index(index)) == outcome
        states.add(host.memory())
    assert len(states) == 1 and alice.end(1).record == alice.end(4).record != alice.end(2).record


def test_a_withdrawal_dismisses_the_users_and_scrubs_the_gpu(world):
    host = world.hosting()
    (alice := host.connect("alice")).submit(PROMPT, 100)
    host.relay()
    assert not host.is_scrubbed()
    assert host.owner.ask(messages.Withdraw()).phase == "waiting"
    assert host.is_scrubbed() and alice.dismissal == host.connect("bob").dismissal == "not released"


def settings(*values):
    return struct.pack("<7f", *values)


def flood(peer):
    for _ in range(MAX_MESSAGES_AHEAD + 1):
        peer.send(Cancel(1))


@pytest.mark.parametrize(
    ("misdeed", "dismissal"),
    [
        (lambda peer: peer.send(b"garbage"), ""),
        (lambda peer: peer.send(b""), ""),
        (lambda peer: peer.send(bytes(1 << 20)), ""),
        (lambda peer: peer.host.relay(received=[(peer.number, b"no TLS" * 9)]), ""),
        (lambda peer: peer.submit(PROMPT, 0), ""),
        (lambda peer: peer.submit(PROMPT, pad=messages.MAX_PAD + 1), ""),
        (lambda peer: peer.submit(PROMPT, sampling=b"short"), ""),
        (lambda peer: peer.send(messages.Hello(peer.login(), False)), "link"),
        (lambda peer: peer.send(messages.Withdraw()), "link"),
        (lambda peer: [peer.send(messages.AskTokeniser()) for _ in range(2)], "link"),
        (lambda peer: [peer.send(messages.Enquire()) for _ in range(2)], "link"),
        (lambda peer: [peer.submit(PROMPT, number=5) for _ in range(2)], "link"),
        (flood, "busy"),
        (lambda peer: [peer.send(Cancel(number)) for number in range(1, 100)], None),
    ],
)
def test_a_misdeed_ends_only_its_own_connection(host, expected, misdeed, dismissal):
    alice, bob = host.connect("alice"), host.connect("bob")
    number = alice.submit(PROMPT, 12)
    host.relay()
    misdeed(bob)
    host.settle()
    assert bob.dismissal == dismissal and alice.tokens(number) == expected
    alice.hang_up(), bob.hang_up()


def test_a_bad_request_fails_alone_and_its_connection_goes_on(host, expected):
    alice, bob = host.connect("alice"), host.connect("bob")
    number = alice.submit(PROMPT, 12)
    bad = [bob.submit(prompt) for prompt in ([], [WORDS], [1 << 31], [1] * CONTEXT, [messages.FILLER_TOKEN])]
    bad += [bob.submit_index(0)]
    bob.send(messages.Generate(50, b"odd", 1, bytes(28), bytes(8), b"", 1))
    for place, (low, high) in enumerate(SAMPLING_RANGES):
        for value in (float("nan"), float("inf"), low - 1, 2 * high):
            values = settings(*(value if n == place else 0 for n in range(7)))
            bad.append(bob.submit(PROMPT, sampling=values, number=100 + len(bad)))
    assert {bob.outcome(each) for each in (*bad, 50)} == {"input"}
    assert bob.answer(PROMPT, 12, number=1000) == alice.tokens(number) == expected
    assert len(bob.answer([WORDS - 1] * (CONTEXT - 1), number=1001)) == 1
    alice.hang_up(), bob.hang_up()


def test_the_most_extreme_sampling_that_is_allowed_disturbs_nobody(host, expected):
    assert [high for _, high in SAMPLING_RANGES] == [high for _, high in sampling._LIMITS.values()][:7]
    alice, bob, rng = host.connect("alice"), host.connect("bob"), np.random.default_rng(0)
    for _ in range(12):
        number = alice.submit(PROMPT, 12)
        extremes = [settings(*(rng.choice([*ends, 1e-45]) for ends in SAMPLING_RANGES)) for _ in range(6)]
        others = [bob.submit(PROMPT, sampling=each) for each in extremes]
        assert {bob.outcome(each) for each in others} == {alice.outcome(number)} == {"length"}
        assert alice.tokens(number) == expected
    alice.hang_up(), bob.hang_up()


def test_results_do_not_pile_up_in_the_tee_or_hold_up_another_user(world):
    host = world.hosting(world.lookup)
    alice, bob = host.connect("alice"), host.connect("bob")
    numbers, most = [alice.submit_index(index) for index in range(LIMITS.per_user)], 0
    host.relay()
    assert bob.outcome(bob.submit_index(1)) == "outputs" and not alice.end(numbers[2])
    while host.relay().busy:
        most = max(most, host.service._state._connections[alice.number].backlog())
    assert 0 < most <= len(alice.end(numbers[-1]).record) + server.MAX_SENT_TO_EACH


def test_the_queue_is_bounded_in_bytes_for_each_user(world, monkeypatch):
    monkeypatch.setattr(server, "MAX_QUEUED_BYTES", 4)
    host = world.hosting(world.lookup)
    alice, bob = host.connect("alice"), host.connect("bob")
    first, second, others = alice.submit_index(0), alice.submit_index(1), bob.submit_index(1)
    assert [alice.outcome(first), alice.outcome(second), bob.outcome(others)] == [
        "outputs",
        "busy",
        "outputs",
    ]


def test_users_take_turns_however_they_time_their_requests(world):
    host = world.hosting(world.one_slot)
    alice, *others = (host.connect(name) for name in USERS)
    for _ in range(6):
        alice.submit([1], 1)
    latest = {peer: peer.submit([2], 1) for peer in others}
    for _ in range(12):  # Each of the others leaves the queue for one run, so that it always seems new.
        answered = [peer for peer, number in latest.items() if peer.end(number)]
        host.relay()
        latest |= {peer: peer.submit([2], 1) for peer in answered}
    counts = [sum(isinstance(each, messages.Finished) for each in peer.inbox) for peer in (alice, *others)]
    assert counts == [4, 4, 4]


def test_a_long_prompt_does_not_stop_the_answers_under_way(host):
    alice, bob = host.connect("alice"), host.connect("bob")
    number = alice.submit([1], 30)
    host.relay()
    long = bob.submit([2] * (CONTEXT - 1))
    host.relay()
    assert not bob.end(long) and len(alice.tokens(number)) == 2
    alice.hang_up(), bob.hang_up()


def test_the_limits_on_a_user_and_on_the_queue(world):
    host = limited(world, world.one_slot, per_user=2, per_user_connections=2, queue=2)
    first, second, third = (host.connect("alice") for _ in range(3))
    assert [each.dismissal for each in (first, second, third)] == [None, None, "busy"]
    bob = host.connect("bob")
    requests = [(peer, peer.submit(PROMPT)) for peer in (first, first, second, bob, bob)]
    assert [peer.outcome(n) for peer, n in requests] == ["length", "length", "busy", "length", "busy"]
    first.hang_up()
    assert host.connect("alice").answer(PROMPT)


def test_users_who_take_all_the_connections_cannot_keep_the_owner_out(world):
    host = limited(world, connections=2)
    assert [host.connect(name).dismissal for name in USERS] == [None, None, "busy"]
    assert host.connect("owner", as_owner=True).ask(messages.Withdraw()).phase == "waiting"


def test_a_request_that_has_waited_too_long_is_turned_away(world):
    alice = limited(world, world.one_slot, queue_seconds=0).connect("alice")
    running = alice.submit(PROMPT)
    alice.host.relay()
    assert (alice.outcome(alice.submit(PROMPT)), alice.outcome(running)) == ("busy", "length")


@pytest.mark.parametrize("pad", [1, 16])
@pytest.mark.parametrize("anyone", [False, True])
def test_requests_that_run_together_never_pass_a_budget(world, pad, anyone):
    terms = Terms({}, Budget(tokens=101)) if anyone else world.terms("alice", tokens=101)
    host = world.hosting(terms=terms)
    peers = [host.connect(name if anyone else "alice") for name in USERS]
    requests = [(peer, peer.submit([1, 2, 3], 90, pad)) for peer in peers]
    assert {peer.outcome(number) for peer, number in requests} == {"budget"}
    spent = sum(3 + len(peer.drawn(number)) for peer, number in requests)
    assert 101 - pad < spent <= 101 and used(host) == {"" if anyone else "alice": Usage(3, spent)}
    assert peers[0].outcome(peers[0].submit([1], pad=pad)) == "budget"


def test_a_budget_of_requests_counts_those_that_start_and_is_each_users_own(world):
    host = world.hosting(world.one_slot, world.terms("alice", "bob", requests=2))
    alice, bob = host.connect("alice"), host.connect("bob")
    assert used(host) == {}
    numbers = [alice.submit(PROMPT) for _ in range(4)]
    alice.send(Cancel(numbers[1]))
    assert list(map(alice.outcome, numbers)) == ["length", "cancelled", "length", "budget"]
    assert host.connect("alice").inbox[0].left == Budget(requests=0) and bob.answer(PROMPT)


def test_new_terms_apply_to_the_requests_under_way_and_keep_what_was_used(world, expected):
    host = world.hosting()
    peers = alice, bob, carol = [host.connect(name) for name in USERS]
    for peer in peers:
        peer.submit(PROMPT, 12)
    host.relay()
    host.owner.release(Terms(world.terms("alice").users | world.terms("bob", tokens=45).users))
    assert (alice.outcome(1), bob.outcome(1), carol.dismissal) == ("length", "budget", "not admitted")
    assert (alice.tokens(1), bob.tokens(1)) == (expected, expected[:5])
    host.owner.release(world.terms("bob", CAROL, tokens=100))
    assert [host.connect(name).inbox[0].left.tokens for name in ("bob", CAROL)] == [55, 58]


class Clocks:
    """The machine's clock, which the host can set, and the count of seconds, which it cannot."""

    def __init__(self):
        self.wall, self.elapsed = time.time(), 0.0

    def time(self):
        return self.wall

    def monotonic(self):
        return self.elapsed


@pytest.mark.parametrize("set_back_first", [False, True])
def test_a_clock_that_is_set_back_neither_undoes_nor_delays_an_expiry(world, monkeypatch, set_back_first):
    monkeypatch.setattr(accounts, "time", clocks := Clocks())
    expires = clocks.wall + 60
    host = world.hosting(terms=world.terms("alice", expires=expires))
    alice = host.connect("alice")
    clocks.elapsed, clocks.wall = 59, 0 if set_back_first else expires - 1
    assert alice.answer(PROMPT)
    if set_back_first:
        clocks.elapsed = 61
    else:
        clocks.wall = expires + 1
    assert host.relay().phase == host.owner.inbox[-1].phase == alice.dismissal == "expired"
    clocks.wall = 0
    assert host.owner.release(world.terms("alice", "bob", expires=expires)).phase == "expired"
    assert host.connect("alice").dismissal == "expired"
    host.owner.release(world.terms("alice", expires=expires + 60))
    assert host.connect("alice").answer(PROMPT)
