"""The state of a hosted ONNX model, which the TEE keeps for each connection."""

import contextlib
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import grt
from client_tee.hosting.accounts import Accounts
from client_tee.hosting.record_server import RecordServer
from client_tee.protocol.party_messages import Infer, Outputs
from client_tee.protocol.record_layout import RecordLayout
from gpuspec import size_table
from gpuspec.skus import DEFAULT_SKU, SKUS
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.sealed.model_file import SealedModel
from grt.sealed.plaintext import pack_record
from grt_trust.jobs.hosting import Budget, Terms
from replayer.replay import Replayer
from replayer.verify import open_recording
from simgpu.gpu import SimulatedGpu
from support.commands import wait_until
from support.hosted_sessions import Cable, hosting, parsed

# `sum` has a fixed shape, `past` grows, `each` has a size of `x`, and `cache` is updated in place.
MODEL = parsed("""
    remembering (float[n] x, float[1, 1, 2] new, int64[1] at,
        float[1] sum, float[p] past, float[n] each, float[1, 3, 2] cache)
    => (float[1] total, float[q] history, float[n] totals, float[1, 3, 2] cached, float[8] noise,
        float[1] next_sum, float[q] next_past, float[n] next_each, float[1, 3, 2] next_cache)
    {
        added = ReduceSum(x)
        next_sum = Add(sum, added)
        next_past = Concat<axis = 0>(past, x)
        next_each = Add(each, x)
        next_cache = ai.grt.Remember(cache, new, at)
        total = Neg(next_sum)
        history = Neg(next_past)
        totals = Neg(next_each)
        cached = Neg(next_cache)
        noise = RandomUniform<shape = [8]>()
    }
""")
STATE = {f"next_{name}": name for name in ("sum", "past", "each", "cache")}


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    dims = {"n": range(1, 3), "p": range(9)}
    with hosting(tmp_path_factory.mktemp("state"), MODEL, dims=dims, state=STATE) as hosted:
        yield hosted


@pytest.fixture
def cable(hosted):
    with contextlib.closing(Cable(hosted.url)) as cable:
        yield cable


def feeds(*x, at=0):
    return {"x": np.float32(x), "new": np.full((1, 1, 2), x[0], np.float32), "at": np.int64([at])}


def state_after(session, *x, at=0):
    total, history, totals, cached, _ = session.run(None, feeds(*x, at=at))
    return -total.item(), (-history).tolist(), (-totals).tolist(), (-cached[0, :, 0]).tolist()


@pytest.mark.parametrize("pad", [False, True])
def test_each_connection_has_its_own_state_from_zeros(hosted, pad):
    with hosted.session(pad=pad) as alice, hosted.session("bob") as bob, hosted.session() as again:
        assert [arg.name for arg in alice.get_inputs()] == ["x", "new", "at"]
        assert state_after(alice, 1, 2) == (3, [1, 2], [1, 2], [1, 0, 0])
        assert state_after(bob, 10, at=1) == (10, [10], [10], [0, 10, 0])
        assert state_after(alice, 3, 4, at=2) == (10, [1, 2, 3, 4], [4, 6], [1, 0, 3])
        assert state_after(again, 7, at=1) == (7, [7], [7], [0, 7, 0])
        assert state_after(bob, 20) == (30, [10, 20], [30], [20, 10, 0])
        alice.reset_state()
        assert state_after(alice, 5, at=1) == (5, [5], [5], [0, 5, 0])
        alice.reset_state({"sum": np.float32([100]), "past": np.float32([8, 9])})
        assert state_after(alice, 1, 2) == (103, [8, 9, 1, 2], [1, 2], [1, 0, 0])
        assert state_after(alice, 1, 1, at=1) == (105, [8, 9, 1, 2, 1, 1], [2, 3], [1, 1, 0])


def test_a_run_that_fails_leaves_the_state_as_it_was(hosted):
    with hosted.session() as session:
        session.reset_state({"past": np.ones(5, np.float32)})
        with pytest.raises(grt.InputError, match="index is out of range"):
            state_after(session, 9, 9, at=3)
        assert state_after(session, 2) == (2, [1] * 5 + [2], [2], [2, 0, 0])
        for given, words in [
            (feeds(9, at=3), "index is out of range"),
            (feeds(9, 9), "keep to the first run's sizes"),
            (feeds(9) | {"sum": [1.0]}, "set it with reset_state"),
        ]:
            with pytest.raises(grt.InputError, match=words):
                session.run(None, given)
        state_after(session, 3, at=1)
        assert state_after(session, 4, at=2) == (9, [1] * 5 + [2, 3, 4], [9], [2, 3, 4])
        with pytest.raises(grt.InputError, match="left its range; call reset_state"):
            state_after(session, 9)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"past": np.ones(9, np.float32)}, "'past' is float32 of shape"),
        ({"each": np.ones(2, np.float32)}, "1 in input 'x' and 2 in input 'each'"),
        ({"sum": np.ones(1, bool)}, "expected float32"),
    ],
)
def test_a_first_state_that_does_not_fit_is_refused(hosted, values, words):
    with hosted.session() as session:
        session.reset_state(values)
        with pytest.raises(grt.InputError, match=words):
            state_after(session, 1)


def lose_while_idle(session, cable):
    cable.cut_now()
    wait_until(lambda: not cable.connected)


def lose_in_a_run(session, cable):
    cable.on_answer = cable.cut
    with pytest.raises(grt.LinkError):
        state_after(session, 9)


def interrupt_a_run(session, cable):
    interrupted = threading.Event()

    def interrupt_once(*_):
        if not interrupted.is_set():
            interrupted.set()
            raise KeyboardInterrupt

    def hold_back():
        while not interrupted.wait(0.01):  # A signal that comes just before a wait does not end it.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return True

    cable.on_answer = hold_back
    before = signal.signal(signal.SIGINT, interrupt_once)
    try:
        with pytest.raises(KeyboardInterrupt):
            state_after(session, 9)
        cable.settle()
    finally:
        interrupted.set()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("mishap", [lose_while_idle, lose_in_a_run, interrupt_a_run])
def test_state_is_never_lost_silently(hosted, cable, mishap):
    with hosted.session(url=cable.url) as session:
        mishap(session, cable)  # There is nothing to lose yet.
        assert state_after(session, 1) == (1, [1], [1], [1, 0, 0])
        mishap(session, cable)
        for _ in range(2):
            with pytest.raises(grt.GpuError, match=r"state was lost.*reset_state"):
                state_after(session, 1)
        session.reset_state()
        assert state_after(session, 2) == (2, [2], [2], [2, 0, 0])
        assert state_after(session, 3, at=1) == (5, [2, 3], [5], [2, 3, 0])


def test_grt_run_takes_the_first_state_from_its_inputs(hosted):
    given = feeds(2) | {"sum": np.float32([100])}
    run = ("run", hosted.url, "--allow-unconfined", "--repeat", 3)
    outputs = hosted.world.devices["bob"].outputs(*run, feeds=given)
    assert (outputs["total"].tolist(), outputs["history"].tolist()) == ([-106], [-2] * 3)


class Listener:
    """Stands for a user's connection to a `RecordServer` that runs in this process."""

    party = "user"

    def __init__(self):
        self.messages, self.channel = [], self

    def backlog(self):
        return 0

    def send(self, message):
        self.messages.append(message)


def test_a_run_leaves_nothing_in_the_gpu_and_its_seed_tells_nothing_of_the_next(hosted):
    with RecordingProvider(Home(hosted.world.host.home)) as provider:
        data = provider.record(SealedModel(hosted.sealed).skeleton, RecordOptions(chain=0)).data
    recording, gpu = open_recording(data, hosted.world.owner.policy()), SimulatedGpu(SKUS[DEFAULT_SKU])
    replayer, accounts = Replayer(gpu, recording), Accounts(Terms({}, anyone=Budget()))
    limits = SimpleNamespace(queue=1, per_user=1)
    server = RecordServer(hosted.card, None, replayer, gpu.memory, accounts, limits)
    replayer.set_up()
    layout = RecordLayout(hosted.card.inputs, ["x", "new", "at"], hosted.card.ranges, padded=False)
    user, table, seeds = Listener(), recording.size_table, set()
    for number, at in enumerate((0, 3, 1), 1):
        server.submit(
            user, Infer(number, pack_record(layout, hosted.card.ranges, feeds(7, at=at)), False, None)
        )
        server.work()
        assert isinstance(user.messages[-1], Outputs) == (at < 3)
        for tensor in (*recording.inputs, *recording.outputs):
            assert not any(gpu.memory.view(tensor.address, tensor.size))
        cells = gpu.memory.view(table.address, table.size).cast("q")
        seeds |= {cells[size_table.SEED] >> 8, cells[size_table.RUN] >> 8}
    assert len(seeds) == 6
