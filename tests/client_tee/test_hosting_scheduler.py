"""Whatever users do, and in whatever order, each answer is that of the same request alone on a fresh slot."""

import itertools
from functools import cache

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from client_tee.protocol.party_messages import Cancel, Finished
from grt.sealed import Sampling
from support.mock_host import CONTEXT, LIMITS, USERS, shared_world

# Greedy, with penalties, so that the counts of a slot matter too.
SETTINGS = Sampling(repetition_penalty=1.3, frequency_penalty=0.5).inputs()["sampling"].tobytes()
STARTS = ([], list(range(10, 30)), list(range(10, 150)))
MOST = 12

users = st.sampled_from(USERS)
picks = st.integers(0, 99)


@pytest.mark.parametrize("examples", [10, pytest.param(150, marks=pytest.mark.slow)])
def test_every_answer_is_that_of_its_request_alone(served, examples):
    world = shared_world(served)
    host, reference, keys = world.hosting(), world.hosting().connect("alice"), itertools.count()
    clean, endings, reused = host.memory(), set(), []

    @cache
    def alone(prompt):
        return reference.answer(prompt, MOST, sampling=SETTINGS, cache_key=str(next(keys)).encode())

    class Users(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.peers, self.requests, self.cancelled = {}, [], set()

        def submit(self, user, prompt, count, pad, key):
            if user not in self.peers:
                self.peers[user] = host.connect(user)
            peer, prompt = self.peers[user], tuple(prompt[: CONTEXT - 1])
            under_way = [each for each, number, *_ in self.requests if not (each.end(number) or each.is_over)]
            if under_way.count(peer) < LIMITS.per_user and len(under_way) < LIMITS.queue:
                number = peer.submit(prompt, count, pad, sampling=SETTINGS, cache_key=key)
                self.requests.append((peer, number, prompt, count, pad, key))

        @rule(
            user=users,
            start=st.sampled_from(STARTS),
            rest=st.lists(st.integers(0, 3), min_size=1, max_size=3),
            repeats=st.sampled_from([1, 1, 20, 55, CONTEXT]),
            count=st.integers(1, MOST),
            pad=st.sampled_from([1, 1, 8]),
            key=st.sampled_from([b"", b"", b"other"]),
        )
        def ask(self, user, start, rest, repeats, count, pad, key):
            self.submit(user, start + rest * repeats, count, pad, key)

        @precondition(lambda self: self.requests)
        @rule(pick=picks, user=st.none() | users, dropped=st.integers(0, 4), more=st.integers(0, 2))
        def go_on(self, pick, user, dropped, more):
            peer, number, prompt, count, pad, key = self.requests[pick % len(self.requests)]
            history = [*prompt, *peer.tokens(number)]
            self.submit(
                user or peer.party.name, (history[: -dropped or None] or [1]) + [5] * more, count, pad, key
            )

        @rule(runs=st.integers(1, 10))
        def work(self, runs):
            for _ in range(runs):
                host.relay()

        @precondition(lambda self: self.requests)
        @rule(pick=picks)
        def cancel(self, pick):
            peer, number, *_ = self.requests[-1 - pick % len(self.requests)]
            peer.send(Cancel(number))
            self.cancelled.add((peer, number))

        @rule(user=users)
        def hang_up(self, user):
            if user in self.peers:
                self.peers.pop(user).hang_up()

        def teardown(self):
            host.settle()
            unfinished = [
                peer for peer, number, *_ in self.requests if not (peer.end(number) or peer.is_over)
            ]
            for peer in self.peers.values():
                peer.hang_up()
            assert not unfinished and host.memory() == clean
            assert list(host.service._state._connections) == [host.owner.number]
            for peer, number, prompt, count, pad, _ in self.requests:
                whole, tokens, end = alone(prompt)[:count], peer.tokens(number), peer.end(number)
                assert tokens == whole[: len(tokens)]
                if end:
                    assert isinstance(end, Finished) and len(peer.drawn(number)) % pad == 0
                    assert (peer, number) in self.cancelled if end.ending == "cancelled" else tokens == whole
                    endings.add(end.ending)
                    reused.append(end.cached_tokens)

    # One history by hand, with all that a search might miss: each ending, a branch, and an eviction.
    (alice, bob, carol), users_by_hand = USERS, Users()
    for user, start, repeats in ((alice, STARTS[2], 1), (bob, STARTS[1], CONTEXT), (carol, [], 55)):
        users_by_hand.ask(user, start, [1], repeats, MOST, 8, b"")
    for pick, dropped in ((0, 0), (0, 4), (2, 0), (1, 4), (3, 0)):
        users_by_hand.work(5)
        users_by_hand.go_on(pick, None, dropped, 1)
    users_by_hand.cancel(0)
    users_by_hand.teardown()
    assert endings == {"length", "context", "cancelled"} and sum(map(bool, reused)) > 1

    options = {
        "derandomize": True,
        "database": None,
        "deadline": None,
        "suppress_health_check": [*HealthCheck],
    }
    run_state_machine_as_test(
        Users, settings=settings(max_examples=examples, stateful_step_count=40, **options)
    )
