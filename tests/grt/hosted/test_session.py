"""`grt.Session` and `grt run` on a hidden ONNX model without state, through a real host and TEE."""

import contextlib
import gc
import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import grt
from grt.hosted.errors import BudgetSpent
from support.commands import WAIT_SECONDS, descendants, wait_until
from support.hosted_sessions import Cable, hosting, parsed
from support.hosting import UNCONFINED, Parties, listening, tiny_chat_model
from support.networks import assert_same_outputs, oracle

MODEL = parsed("""
    mixed (float[n, 4] x, bool[n] keep, int64[m] ids, float16[2] half, uint8[3] bytes,
        int64 count, int64[1] axes)
    => (float[n, 2] y, int64[1, k] kept, float[m, 2] rows, float16[2] twice, int32[3] wide, int64[c] counted,
        bool[n] dropped, float[n] sums, float[8] noise, float[8] seeded)
    <float[4, 2] w = {1, -2, 3, 0.5, 5, 6, -7, 8}, int64 zero = {0}, int64 one = {1}>
    {
        y = MatMul(x, w)
        kept = NonZero(keep)
        rows = Gather(w, ids)
        twice = Add(half, half)
        wide = Cast<to = 6>(bytes)
        counted = Range(zero, count, one)
        dropped = Not(keep)
        sums = ReduceSum<keepdims = 0>(x, axes)
        noise = RandomUniform<shape = [8]>()
        seeded = RandomUniform<shape = [8], seed = 1.0>()
    }
""")
PINS = {"axes": np.int64([1])}
RANDOM = ["noise", "seeded"]


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    sizes = {"dims": {"n": range(301), "m": range(1, 6)}, "bounds": {"counted": 50}, "pin": PINS}
    with contextlib.ExitStack() as stack:
        with pytest.warns(UserWarning, match="seed of its own"):
            folder = tmp_path_factory.mktemp("mixed")
            hosted = stack.enter_context(hosting(folder, MODEL, hide_architecture=True, **sizes))
        yield hosted


@pytest.fixture
def cable(hosted):
    with contextlib.closing(Cable(hosted.url)) as cable:
        yield cable


def feeds(n=3, m=2, count=4, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "x": rng.standard_normal((n, 4), np.float32),
        "keep": rng.random(n) < 0.5,
        "ids": rng.integers(-4, 4, m),
        "half": rng.standard_normal(2).astype(np.float16),
        "bytes": rng.integers(0, 256, 3, np.uint8),
        "count": np.array(count),
    }


def assert_right(outputs, given):
    wanted = oracle(MODEL, given | PINS)
    have = outputs if isinstance(outputs, dict) else dict(zip(wanted, outputs, strict=True))
    assert_same_outputs(*({k: v for k, v in each.items() if k not in RANDOM} for each in (have, wanted)))


def check(session, **sizes):
    assert_right(session.run(None, feeds(**sizes)), feeds(**sizes))


@pytest.mark.parametrize("pad", [False, True])
def test_any_shapes_in_the_ranges_give_onnxruntimes_outputs(hosted, pad):
    before = descendants(os.getpid()).keys()
    with hosted.session(pad=pad) as session:
        for seed, (n, m, count) in enumerate([(300, 5, 50), (0, 1, 0), (1, 3, 1), (17, 1, 9)]):
            check(session, n=n, m=m, count=count, seed=seed)
        assert descendants(os.getpid()).keys() <= before


def test_it_describes_the_model_and_its_runs(hosted):
    with hosted.session(owner="owner", digest=hosted.card.digest()[:16]) as session:
        assert [tuple(arg) for arg in session.get_inputs()] == [
            ("x", "tensor(float)", ["n1=0..300", 4]),
            ("keep", "tensor(bool)", ["n1=0..300"]),
            ("ids", "tensor(int64)", ["n2=1..5"]),
            ("half", "tensor(float16)", [2]),
            ("bytes", "tensor(uint8)", [3]),
            ("count", "tensor(int64)", []),
        ]
        outputs = {arg.name: arg.shape for arg in session.get_outputs()}
        assert list(outputs) == [output.name for output in MODEL.graph.output]
        assert outputs["counted"][0].endswith("=0..50") and outputs["noise"] == [8]
        described = session.get_modelmeta().custom_metadata_map
        assert described == {"grt.owner": "owner", "grt.digest": hosted.card.digest()}
        assert session.timings is None
        wide, counted = session.run(["wide", "counted"], feeds() | {"bytes": [1, 2, 255], "count": 2})
        assert (wide.tolist(), counted.tolist()) == ([1, 2, 255], [0, 1]) and wide.flags.writeable
        assert session.timings.run_seconds > 0 and session.timings.engine == "cpu"
        assert session.last_report is session.last_errors is None
    with pytest.raises(grt.InputError, match="closed"):
        session.run(None, feeds())


def test_bindings_and_asynchronous_runs_work(hosted):
    with hosted.session() as session:
        binding, done = session.io_binding(), queue.Queue()
        for name, value in feeds().items():
            binding.bind_cpu_input(name, value)
        for arg in session.get_outputs():
            binding.bind_output(arg.name)
        session.run_with_iobinding(binding)
        assert_right(binding.copy_outputs_to_cpu(), feeds())
        session.run_async(None, feeds(5), lambda *result: done.put(result), "mine")
        outputs, *rest = done.get(timeout=WAIT_SECONDS)
        assert rest == ["mine", ""]
        assert_right(outputs, feeds(5))


async def test_threads_and_users_get_their_own_results_inside_a_running_loop(hosted):
    with hosted.session() as alice, hosted.session("bob") as bob, ThreadPoolExecutor(4) as pool:
        check(alice)
        list(pool.map(lambda n: check((alice, bob)[n % 2], n=n, seed=n), range(16)))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"owner": "bob"}, grt.TrustError, "owner is owner, not bob"),
        ({"digest": "0" * 16}, grt.TrustError, "not 0000"),
        ({"digest": ""}, grt.InputError, "16 to 64"),
        ({"name": "owner"}, grt.TrustError, "not admitted"),
        ({"server": "ws://127.0.0.1:1", "seed": 0}, grt.InputError, "leave out server=, seed="),
        ({"verify": True}, grt.InputError, "leave out verify="),
        ({"pin": PINS, "state": {"y": "x"}}, grt.InputError, "leave out pin=, state="),
        ({"proxy": "http://127.0.0.1:1"}, grt.InputError, "GRT_PROXY"),
    ],
)
def test_a_session_that_cannot_be_as_asked_is_refused_and_leaves_no_thread(hosted, options, error, words):
    before = set(threading.enumerate())
    with pytest.raises(error, match=words):
        hosted.session(**options)
    assert set(threading.enumerate()) <= before


def test_what_is_for_the_other_kind_of_model_is_refused(hosted):
    with pytest.raises(grt.InputError, match="only a hosted model takes owner=, pad="):
        grt.Session(MODEL, owner="owner", pad=True)
    with pytest.raises(grt.InputError, match="grt party new"):
        grt.Session(hosted.url)
    with hosted.session() as session:
        for method in (session.prepare, session.run_layers):
            with pytest.raises(grt.InputError, match=f"has no {method.__name__}"):
                method()
        with pytest.raises(grt.InputError, match="is not state"):
            session.reset_state({"x": 1})


def test_inputs_that_do_not_fit_are_never_sent(hosted, cable):
    without_ids = {name: value for name, value in feeds().items() if name != "ids"}
    with hosted.session(url=cable.url) as session:
        sent = cable.sent
        for given, words in [
            (feeds(n=100_000), "expected float32 of shape"),
            (feeds(m=0), "'ids' is int64 of shape"),
            (feeds() | {"keep": np.ones(4, bool)}, "3 in input 'x' and 4 in input 'keep'"),
            (feeds() | {"half": np.ones(2, np.int8)}, "expected float16"),
            (feeds() | PINS, "'axes' is not wanted"),
            (without_ids, "'ids' is missing"),
        ]:
            with pytest.raises(grt.InputError, match=words):
                session.run(None, given)
        assert cable.sent - sent < Cable.SHORTEST_MESSAGE
        check(session)


def test_a_run_that_fails_on_its_data_harms_no_later_one(hosted):
    with hosted.session() as alice, hosted.session("bob") as bob:
        for bad, words in [({"ids": [4]}, "index is out of range"), ({"count": 51}, "its bound of 50")]:
            with pytest.raises(grt.InputError, match=words):
                alice.run(None, feeds() | bad)
            check(bob, seed=1)
            check(alice, seed=2)


def test_no_draw_is_repeated_even_with_an_operators_own_seed(hosted):
    draws = []
    for name in ("alice", "bob", "alice"):
        with hosted.session(name) as session:
            draws += [*session.run(RANDOM, feeds()), *session.run(RANDOM, feeds())]
    assert len({draw.tobytes() for draw in draws}) == len(draws)


def test_padding_gives_every_run_one_length_even_if_it_fails(hosted, cable):
    def spread(pad):
        """Returns by how much the runs' traffic differs, upwards and downwards."""
        lengths = []
        with hosted.session(url=cable.url, pad=pad) as session:
            for given in (feeds(0, 1, 0), feeds(300, 5, 50), feeds() | {"ids": [9]}):
                before = cable.sent, cable.received
                with contextlib.suppress(grt.InputError):
                    session.run(None, given)
                lengths.append(np.subtract((cable.sent, cable.received), before))
        return np.ptp(lengths, axis=0)

    assert spread(pad=False).min() > 4000
    assert spread(pad=True).max() < Cable.SHORTEST_MESSAGE


def test_it_connects_again_and_never_repeats_a_request(hosted, cable):
    def used():
        return hosted.admit("alice", "bob").used["bob"].requests

    with hosted.session("bob", cable.url) as session:
        check(session)
        before = used()
        cable.cut_now()
        wait_until(lambda: not cable.connected)
        check(session)
        cable.on_answer = cable.cut
        with pytest.raises(grt.LinkError, match="was lost"):
            session.run(None, feeds())
        check(session)
        assert used() == before + 3
        hosted.admit("alice", "bob", requests=before + 3)
        try:
            with pytest.raises(BudgetSpent):
                session.run(None, feeds())
        finally:
            hosted.admit("alice", "bob")
        check(session)


def test_an_idle_session_shows_that_it_lives_until_it_is_collected(hosted, cable):
    before = set(threading.enumerate())
    session = hosted.session(url=cable.url)
    with pytest.raises(grt.InputError):
        session.run(None, feeds() | {"ids": [9]})
    sent = cable.sent
    wait_until(lambda: cable.sent > sent)
    del session
    gc.collect()
    wait_until(lambda: not cable.connected and set(threading.enumerate()) <= before)


FORKING = """
import os, sys, numpy as np, grt
session, feeds = grt.Session(sys.argv[1], allow_unconfined=True), dict(np.load(sys.argv[2]))
def count(n):
    assert session.run(["counted"], feeds | {"count": n})[0].tolist() == list(range(n))
count(1)
for work in (lambda: count(2), session.close, lambda: None):
    if not (child := os.fork()):
        work()
        sys.exit()
    count(3)
    assert os.waitpid(child, 0)[1] == 0
    count(4)
assert session._backend._client.connections == 1
"""


def test_a_fork_has_a_connection_of_its_own_and_an_exit_is_quiet(hosted, tmp_path):
    np.savez(tmp_path / "in.npz", **feeds())
    env = os.environ | {"GRT_HOME": str(hosted.world.devices["alice"].home), "PATH": "", "CC": "none"}
    words = [sys.executable, "-c", FORKING, hosted.url, tmp_path / "in.npz"]
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=WAIT_SECONDS)
    assert (done.returncode, done.stderr) == (0, "")


def test_grt_run_takes_a_hosts_address(hosted):
    alice = hosted.world.devices["alice"]
    np.savez(alice.folder / "in.npz", **feeds())
    files = ("--input", "in.npz", "-o", "out.npz")
    facts = alice.report("run", hosted.url, *files, UNCONFINED, "--pad", "--owner", "owner", "--repeat", 2)
    assert len(facts["run_seconds"]) == 2
    assert_right(dict(np.load(alice.folder / "out.npz")), feeds())
    assert "leave out --dim, --verify" in alice.refusal(2, "run", hosted.url, *files, "--verify", "--dim=n=3")
    assert "only a hosted model takes --pad" in alice.refusal(2, "run", "zoo:mnist", *files, "--pad")


@pytest.mark.slow
def test_a_language_model_is_for_the_proxy(tmp_path, monkeypatch):
    world = Parties(tmp_path)
    sealed = world.seal(f"hf:{tiny_chat_model(tmp_path / 'model')}", "--context", 16, "--conversations", 1)
    monkeypatch.setenv("GRT_HOME", str(world.devices["alice"].home))
    with listening(world.host, "host", sealed) as (url, _):
        world.release(url, sealed, "alice")
        with pytest.raises(grt.InputError, match=f"run `grt proxy {url}`"):
            grt.Session(url, allow_unconfined=True)


@pytest.mark.slow
def test_records_of_the_largest_size_pass_both_ways(tmp_path):
    model = parsed("large (float[8388608] x) => (float[8388608] y) { y = Neg(x) }")
    x = np.random.default_rng(0).standard_normal(8 << 20, np.float32)
    with hosting(tmp_path, model) as hosted, hosted.session() as session:
        for given in (x, x[::-1]):
            np.testing.assert_array_equal(session.run(None, {"x": given})[0], -given)
