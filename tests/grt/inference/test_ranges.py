"""Sessions and commands whose inputs change shape, through a real TEE and recorder."""

import os
import signal

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import grt
from client_tee.protocol.commands import WINDOW_SIZE
from grt.recordings import provider
from grt.tee import pool
from grt.tee.client import Tee
from support.commands import descendants, is_running
from support.networks import assert_same_outputs, graph_model, oracle

RNG = np.random.default_rng(0)


@pytest.fixture
def server(served, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(served[0].home))
    return served[1]


@pytest.fixture
def loads(monkeypatch):
    """Gains an item whenever a TEE is sent weights."""
    seen, load = [], Tee.load
    monkeypatch.setattr(Tee, "load", lambda tee, split, *rest: seen.append(split) or load(tee, split, *rest))
    return seen


@pytest.fixture
def tees():
    """Lists the running TEEs that the test has started. The ONNX backend keeps one from earlier tests."""
    before = descendants(os.getpid())
    return lambda: [
        pid for pid, words in descendants(os.getpid()).items() if "client_tee" in words and pid not in before
    ]


def real(*shape):
    return RNG.standard_normal(shape, np.float32)


def model_of(nodes, inputs, outputs=("y",), **weights):
    """`inputs` gives the declared shape of each float input, or a type and a shape."""
    model = graph_model(nodes, {}, outputs, weights)
    for name, declared in inputs.items():
        kind, shape = declared if isinstance(declared, tuple) else (TensorProto.FLOAT, declared)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
    return model


def attention(width):
    """Each width gives another model, so that tests share no recording."""
    nodes = [
        make_node("Shape", ["x"], ["length"], start=1, end=2),
        make_node("Slice", ["positions", "zero", "length"], ["used"]),
        make_node("Add", ["x", "used"], ["a"]),
        make_node("Transpose", ["a"], ["b"], perm=[0, 2, 1]),
        make_node("MatMul", ["a", "b"], ["scores"]),
        make_node("Softmax", ["scores"], ["weights"]),
        make_node("MatMul", ["weights", "a"], ["y"]),
    ]
    return model_of(nodes, {"x": ["batch", "length", width]}, positions=real(300, width) / 4, zero=[0])


def check(session, model, feeds):
    names = [output.name for output in session.get_outputs()]
    assert_same_outputs(dict(zip(names, session.run(None, feeds), strict=True)), oracle(model, feeds))


def test_a_session_moves_to_ranges_and_a_later_one_finds_them_offline(server, loads):
    model = attention(3)
    with grt.Session(model, server=server) as session:
        for batch, length in [
            (1, 5),
            (1, 5),
            (1, 9),
            *((1, n) for n in range(1, 250, 31)),
            (3, 7),
            (1, 5),
            (8, 200),
        ]:
            check(session, model, {"x": real(batch, length, 3)})
        assert len(loads) == 3
        with pytest.raises(grt.InputError, match=r"\(Add\)"):
            session.run(None, {"x": real(1, 301, 3)})
        check(session, model, {"x": real(2, 300, 3)})
    with grt.Session(model, offline=True) as session:
        for shape in ((4, 77), (1, 1), (16, 299)):
            check(session, model, {"x": real(*shape, 3)})
        with pytest.raises(grt.LinkError, match=r"cached for: .*x=1\.\.16x1\.\.1024x3"):
            session.run(None, {"x": real(17, 2, 3)})


def test_given_ranges_are_recorded_once_and_are_binding(server, loads):
    model = attention(4)
    with grt.Session(model, server=server, dims={"batch": range(3), "length": range(1, 401)}) as session:
        for shape in ((1, 1), (2, 300), (0, 5)):
            check(session, model, {"x": real(*shape, 4)})
        with pytest.raises(grt.InputError, match=r"is 3x5x4, and the recording is for 0\.\.2x1\.\.400x4"):
            session.run(None, {"x": real(3, 5, 4)})
        with pytest.raises(grt.SizeRefused, match=r"cannot take these inputs: node 2 \(Add\).*30[01]"):
            session.run(None, {"x": real(1, 301, 4)})
        check(session, model, {"x": real(1, 2, 4)})
    assert len(loads) == 1


def test_prepared_ranges_serve_and_need_no_recorder(server):
    model = attention(5)
    with grt.Session(model, server=server) as session:
        session.prepare({"x": [range(1, 3), range(1, 17), 5]})
    with grt.Session(model, server="ws://127.0.0.1:1") as session:
        for shape in ((1, 16), (2, 3)):
            check(session, model, {"x": real(*shape, 5)})


def test_shapes_that_a_range_cannot_run_get_a_recording_of_their_own(server):
    model = model_of([make_node("Sub", ["x", "z"], ["y"])], {"x": ["n"], "z": ["m"]})
    with grt.Session(model, server=server) as session:
        for n, m in ((2, 2), (5, 5), (1, 4), (3, 1), (6, 6), (1, 4)):
            check(session, model, {"x": real(n), "z": real(m)})


def test_inputs_larger_than_the_window_keep_their_true_size(server):
    model = model_of([make_node("Concat", ["x", "z"], ["y"], axis=0)], {"x": ["n"], "z": ["m"]})
    with grt.Session(model, server=server, dims=dict.fromkeys("nm", range(WINDOW_SIZE))) as session:
        for n, m in ((WINDOW_SIZE // 4 + 5, 9), (3, 0), (7, WINDOW_SIZE // 3)):
            feeds = {"x": real(n), "z": real(m)}
            assert np.array_equal(session.run(None, feeds)[0], np.concatenate(list(feeds.values())))


def counter(start):
    nodes = [make_node("Range", ["start", "n", "step"], ["y"]), make_node("Add", ["sum", "n"], ["next"])]
    inputs = dict.fromkeys(("n", "sum"), (TensorProto.INT64, []))
    return model_of(nodes, inputs, ["y", "next"], start=np.int64(start), step=np.int64(1))


def test_a_session_raises_a_bound_and_keeps_its_state(server, loads):
    model = counter(0)
    model.graph.node.append(make_node("Identity", ["next"], ["total"]))
    model.graph.output.append(onnx.ValueInfoProto(name="total"))
    with grt.Session(model, server=server, bounds={"y": 8}, state={"next": "sum"}) as session:
        results = [session.run(None, {"n": np.array(n)}) for n in (3, 50, 60)]
    assert [(len(y), total) for y, total in results] == [(3, 3), (50, 53), (60, 113)]
    assert [split.bounds for split in loads] == [{"y": 8}, {"y": 128}]
    with grt.Session(model, offline=True, bounds={"y": 8}, state={"next": "sum"}) as session:
        assert session.run(None, {"n": np.array(100)})[1] == 100
        with pytest.raises(grt.BoundExceeded, match="--bound y=N"):
            session.run(None, {"n": np.array(129)})
        assert session.run(None, {"n": np.array(2)})[1] == 102


def test_state_grows_within_its_range_and_is_kept_past_its_end(server):
    nodes = [make_node("Concat", ["past", "x"], ["present"], axis=1), make_node("Neg", ["present"], ["y"])]
    model = model_of(nodes, {"x": ["batch", "new"], "past": ["batch", "old"]}, ["y", "present"])
    dims = {"batch": range(1, 4), "new": range(5), "old": range(7)}
    with grt.Session(model, server=server, dims=dims, state={"present": "past"}) as session:
        parts = [real(2, count) for count in (3, 1, 2)]
        for number, part in enumerate(parts, 1):
            assert np.array_equal(-session.run(None, {"x": part})[0], np.hstack(parts[:number]))
        with pytest.raises(grt.InputError, match="state has outgrown"):
            session.run(None, {"x": real(2, 1)})
        with pytest.raises(grt.InputError, match="reset_state"):
            session.run(None, {"x": real(3, 0)})
        assert np.array_equal(-session.run(None, {"x": real(2, 0)})[0], np.hstack(parts))
        session.reset_state()
        assert session.run(None, {"x": real(3, 1)})[0].shape == (3, 1)


def test_random_numbers_are_secret_unless_a_seed_is_given(server):
    model = model_of([make_node("RandomNormalLike", ["x"], ["y"])], {"x": ["n"]})

    def draws(**options):
        with grt.Session(model, server=server, **options) as session:
            return np.concatenate([session.run(None, {"x": real(n)})[0] for n in (4, 4, 6)])

    seeded = draws(seed=7)
    assert len(set(seeded)) == 14 and np.array_equal(draws(seed=7), seeded)
    assert not set(draws()) & set(draws())
    with pytest.raises(grt.InputError, match="seed must be"):
        grt.Session(model, seed=-1)


def test_the_commands_record_check_and_replay_ranges(served):
    device, url = served
    model = attention(6)
    onnx.save(model, device.folder / "ranged.onnx")
    ranges = ("--shape", "x=1..3x1..40x6")
    assert "float32[1..3x1..40x6]" in device.run("check", "ranged.onnx", *ranges)
    device.run("record", "ranged.onnx", "-o", "ranged.grt", "--server", url, *ranges)
    dims = ("--dim", "batch=4", "--dim", "length=2,50..60")
    assert device.report("cache", "add", "ranged.onnx", "--server", url, *dims)["recorded"] == 2
    files = ("--input", "ranged.npz", "-o", "out.npz")
    replay = ("replay", "ranged.grt", "--model", "ranged.onnx", *files)
    for words, shape in (
        (replay, (3, 17)),
        (("run", "ranged.onnx", "--offline", *files), (4, 55)),
        (("native", "ranged.onnx", *ranges, *files), (2, 9)),
    ):
        feeds = {"x": real(*shape, 6)}
        np.savez(device.folder / "ranged.npz", **feeds)
        device.run(*words)
        assert_same_outputs(dict(np.load(device.folder / "out.npz")), oracle(model, feeds))
    np.savez(device.folder / "ranged.npz", x=real(1, 41, 6))
    for words, cause in (
        (replay, "is for 1..3x1..40x6"),
        (("check", "ranged.onnx", "--dim", "batch=5..2"), "empty"),
    ):
        done = device.attempt(*words)
        assert done.returncode == 2 and cause in done.stderr


def test_given_ranges_are_binding_under_a_wider_recording(server):
    model = attention(9)
    grt.record(model, dims={"batch": range(1, 9), "length": range(1, 65)}, server=server)
    for given in ({"dims": {"length": range(1, 5)}}, {"shapes": {"x": [1, range(1, 5), 9]}}):
        with grt.Session(model, offline=True, **given) as session:
            for length in (2, 4):
                check(session, model, {"x": real(1, length, 9)})
                with pytest.raises(grt.InputError, match="give wider ranges"):
                    session.run(None, {"x": real(1, 5, 9)})


def test_a_raised_bound_leaves_only_as_much_room_as_the_model_can_take(server, loads):
    model = model_of(
        [make_node("Expand", ["x", "sizes"], ["y"])], {"x": [1], "sizes": (TensorProto.INT64, [3])}
    )
    with grt.Session(model, server=server) as session:
        check(session, model, {"x": real(1), "sizes": np.array([1, 4, 300])})
        with pytest.raises(grt.InputError, match=r"need a size of 50,000.*That failed here"):
            session.run(None, {"x": real(1), "sizes": np.array([1, 4, 50_000])})
        check(session, model, {"x": real(1), "sizes": np.array([1, 4, 400])})
    assert [split.bounds["y"] for split in loads[1:]] == [450]


def test_a_named_recording_with_a_higher_bound_takes_over_with_the_state(server):
    model = counter(1)
    model.graph.node.append(make_node("Identity", ["next"], ["total"]))
    model.graph.output.append(onnx.ValueInfoProto(name="total"))
    recordings = [grt.record(model, bounds={"y": bound}, server=server) for bound in (100, 10)]
    with grt.Session(model, recording=recordings, state={"next": "sum"}) as session:
        results = [session.run(None, {"n": np.array(n)}) for n in (3, 51, 2)]
        with pytest.raises(grt.BoundExceeded):
            session.run(None, {"n": np.array(102)})
    assert [(len(y), total) for y, total in results] == [(2, 3), (50, 54), (1, 56)]


def test_bounds_must_be_named(server):
    for call in (grt.Session, grt.record):
        with pytest.raises(grt.InputError, match=r'all of them as \{"\*": N\}'):
            call(counter(0), bounds=5, server=server)


def test_a_range_whose_count_would_overflow_is_refused(server):
    inputs = dict.fromkeys(("start", "limit", "delta"), (TensorProto.INT64, []))
    model = model_of([make_node("Range", list(inputs), ["y"])], inputs)
    most = np.iinfo(np.int64).max
    with grt.Session(model, server=server) as session:
        for values in ((0, most, 2**62), (0, most, 2), (-most, most, 2**61), (0, 5, most)):
            with pytest.raises(grt.SizeRefused, match=r"at most 2\*\*62"):
                session.run(None, dict(zip(inputs, map(np.array, values), strict=True)))
        (y,) = session.run(None, dict(zip(inputs, map(np.array, (most - 5, most, 2)), strict=True)))
        assert y.tolist() == [most - 5, most - 3, most - 1]


def test_outliers_that_no_range_covers_are_forgotten(server, loads):
    nodes = [
        make_node("Einsum", ["x", "x"], ["outer"], equation="bi,bj->bij"),
        make_node("Softmax", ["outer"], ["y"]),
    ]
    model = model_of(nodes, {"x": ["batch", "n"]})
    with grt.Session(model, server=server) as session:
        for shape in ((1, 8), (2, 9), (1, 1100), (600, 2)):
            session.run(None, {"x": real(*shape)})
        loads.clear()
        for step in range(8):
            check(session, model, {"x": real(20 + step, 10 + step)})
    assert len(loads) == 1


def test_ranges_are_recorded_once_the_recorder_is_back(server, loads, monkeypatch):
    model = attention(10)
    with grt.Session(model, server=server) as session:
        for length in (1, 2):
            session.prepare({"x": [1, length, 10]})
        with monkeypatch.context() as outage:
            outage.setattr(pool, "MAX_WEIGHT_BYTES_SET_ASIDE", 0)
            attempts = []

            def unreachable(*_):
                attempts.append(None)
                raise grt.LinkError("the recorder is down")

            outage.setattr(provider, "record_skeleton", unreachable)
            for length in (1, 2, 1, 2, 1):
                check(session, model, {"x": real(1, length, 10)})
            assert len(attempts) == 1
        loads.clear()
        for length in range(3, 13):
            check(session, model, {"x": real(1, length, 10)})
    assert len(loads) == 1


def test_shapes_that_are_still_loaded_need_no_recorder(server, loads):
    model = attention(11)
    with grt.Session(model, server=server) as session:
        for length in (1, 2):
            session.prepare({"x": [1, length, 11]})
        for length in (1, 2, 1, 2):
            check(session, model, {"x": real(1, length, 11)})
    assert [split.has_ranges for split in loads] == [False, False]


def accumulator(width):
    nodes = [make_node("Add", ["sum", "x"], ["next"]), make_node("Neg", ["next"], ["y"])]
    return model_of(nodes, {"sum": ["n", width], "x": ["n", width]}, ["next", "y"])


def test_a_session_with_state_moves_to_ranges(server, loads):
    with grt.Session(accumulator(2), server=server, state={"next": "sum"}) as session:
        for n in range(2, 10):
            session.reset_state()
            x = real(n, 2)
            assert np.array_equal([session.run(None, {"x": x})[0] for _ in range(2)], [-x, -2 * x])
    assert len(loads) == 2


def test_preparing_keeps_the_loaded_model_and_its_state(server, loads, tees):
    with grt.Session(accumulator(3), server=server, state={"next": "sum"}) as session:
        x = np.ones((1, 3), np.float32)
        for count, n in enumerate((1, 5, 1), 1):
            assert np.array_equal(session.run(None, {"x": x})[0], -count * x)
            session.prepare(dims={"n": n})
        assert len(loads) == len(tees()) == 1


def test_a_nodes_own_seed_repeats_no_draw_under_another_recording(server):
    model = model_of([make_node("RandomUniformLike", ["x"], ["y"], seed=4.0)], {"x": ["n"]})
    with grt.Session(model, server=server) as session:
        assert len({session.run(None, {"x": real(n)})[0][0] for n in (2, 2, 3, 3, 40)}) == 5


def test_going_between_recordings_reloads_no_weights(server, loads, tees):
    model, lengths = attention(6), (2, 5, 9)
    recordings = [grt.record(model, shapes={"x": [1, n, 6]}, server=server) for n in lengths]
    with grt.Session(model, server=server) as session:
        for length in lengths:
            session.prepare({"x": [1, length, 6]})
    for source in ({"offline": True}, {"recording": recordings}):
        loads.clear()
        with grt.Session(model, **source) as session:
            for length in (*lengths, 5, 2, 9, 2):
                check(session, model, {"x": real(1, length, 6)})
            pids = tees()
        assert len(loads) == len(pids) == 3 and not any(map(is_running, pids))


@pytest.mark.parametrize("limit", [("MAX_SET_ASIDE", 1), ("MAX_WEIGHT_BYTES_SET_ASIDE", 300)])
def test_past_the_limits_the_least_recently_used_loads_again(server, loads, tees, monkeypatch, limit):
    monkeypatch.setattr(pool, *limit)
    model = model_of([make_node("Add", ["x", "w"], ["y"])], {"x": ["n", 50]}, w=real(50))
    recordings = [grt.record(model, dims={"n": n}, server=server) for n in (1, 2, 3)]
    with grt.Session(model, recording=recordings) as session:
        for n, loaded in ((2, 3), (3, 3), (1, 4), (3, 4), (2, 5)):
            check(session, model, {"x": real(n, 50)})
            assert (len(loads), len(tees())) == (loaded, 2)


def test_a_tee_that_dies_while_it_is_set_aside_is_replaced(server, tees):
    model = attention(7)
    recordings = [grt.record(model, shapes={"x": [1, n, 7]}, server=server) for n in (2, 3)]
    with grt.Session(model, recording=recordings) as session:
        for pid in tees():
            os.kill(pid, signal.SIGKILL)
        for length in (2, 3, 2):
            check(session, model, {"x": real(1, length, 7)})


def test_a_range_takes_the_place_of_the_recordings_that_it_covers(server, tees):
    model = attention(8)
    with grt.Session(model, server=server) as session:
        for length in (2, 3):
            session.prepare({"x": [1, length, 8]})
        for length in (2, 3, 4):
            check(session, model, {"x": real(1, length, 8)})
        assert len(tees()) == 1
