import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuspec.registers import Reg
from gpuspec.skus import SKUS
from grt_trust.attestation.authority import provision
from grt_trust.attestation.policy import load_policy
from grt_trust.errors import Malformed, Refused
from grt_trust.identity import RecorderIdentity
from grt_trust.signed_file import sign
from replayer import interpreter
from replayer.actions import Assign, Branch, Leave, Poll, WriteMemory
from replayer.expressions import OPERATORS, WORD, Op, Slot, evaluate
from replayer.interpreter import Divergence, Interpreter
from replayer.verify import RECORDING, open_recording
from support.loopback import TracedGpu, record, skeleton_of
from support.networks import assert_same_outputs, oracle, small_network
from support.replaying import FEEDS, replay
from trusted_code import python_lines


@pytest.fixture(scope="module")
def recording():
    return record(skeleton_of(small_network(0)), "pipelined").result


def test_it_replays_under_other_jitter_with_weights_that_it_never_saw(recording):
    model = small_network(1)
    gpus = [TracedGpu(seed=seed) for seed in range(1, 21)]
    for gpu in gpus:
        assert_same_outputs(replay(recording, gpu, model, runs=2), oracle(model, FEEDS))
    flush_ids = {value for gpu in gpus for _, register, value in gpu.trace if register == Reg.LATEST_FLUSH}
    assert len({len(gpu.trace) for gpu in gpus}) > 3, "polls should take different numbers of reads"
    assert len(flush_ids) > 20


@pytest.mark.parametrize("sku", ["g52-mp2", "t860-mp4"])
def test_another_gpu_diverges_before_any_write(recording, sku):
    gpu = TracedGpu(sku)
    with pytest.raises(Divergence, match=f"set-up, action 0: GPU_ID read {SKUS[sku].gpu_id:#x}"):
        replay(recording, gpu, small_network(0))
    assert len(gpu.trace) == 1


def test_a_failed_job_stops_the_replay_in_its_layer(recording):
    layer = recording.layers[1]
    corrupted = [
        replace(a, data=b"\1" * len(a.data)) if isinstance(a, WriteMemory) else a for a in layer.actions
    ]
    layers = (recording.layers[0], replace(layer, actions=tuple(corrupted)), *recording.layers[2:])
    with pytest.raises(Divergence, match=r"layer 1 \(Conv\+Relu\), action \d+: JOB_IRQ_STATUS read 0x20000"):
        replay(replace(recording, layers=layers), TracedGpu(), small_network(0))


def test_polls_that_never_end_or_hardly_ever_are_cut_off(monkeypatch):
    monkeypatch.setattr(interpreter, "POLL_STEPS", 3000)
    count = Slot(0)
    step = Assign((0,), (Op("sub", count, 1),))
    player = Interpreter(TracedGpu())
    short, long = (Poll(Assign((0,), (n,)), (Branch(count, (step,), (Leave(),)),)) for n in (50, 500))
    for poll in (*[short] * 100, long):
        player.run(poll)
    with pytest.raises(Divergence, match="has not ended"):
        player.run(long)


def test_a_signed_recording_opens_whole_and_signed_garbage_does_not(recording, tmp_path):
    provision(tmp_path, "g71-mp8")
    recorder = RecorderIdentity.load(tmp_path)
    body = msgspec.msgpack.encode(recording)
    assert open_recording(sign(RECORDING, body, recorder.signer), load_policy(tmp_path)) == recording
    with pytest.raises(Malformed, match="signed but unreadable"):
        open_recording(sign(RECORDING, body[:-9], recorder.signer), load_policy(tmp_path))
    misnamed = msgspec.msgpack.encode(msgspec.structs.replace(recording, stack_measurement="0" * 64))
    with pytest.raises(Refused, match="another stack than its recorder attests"):
        open_recording(sign(RECORDING, misnamed, recorder.signer), load_policy(tmp_path))


words = st.integers(0, WORD) | st.integers(0, 70) | st.integers(WORD - 3, WORD)


@settings(derandomize=True, deadline=None, database=None)
@given(words, words)
def test_operators_agree_with_machine_arithmetic(a, b):
    x, y = np.array([a], np.uint64), np.array([b], np.uint64)
    shift, spare = y & np.uint64(63), (-b) % 64
    machine = {
        "add": x + y,
        "sub": x - y,
        "mul": x * y,
        "and": x & y,
        "or": x | y,
        "xor": x ^ y,
        "shl": x << shift,
        "shr": x >> shift,
        "sar": x.view(np.int64) >> shift.view(np.int64),
        "eq": x == y,
        "ne": x != y,
        "ltu": x < y,
        "lts": x.view(np.int64) < y.view(np.int64),
        "sext": (x << np.uint64(spare)).view(np.int64) >> spare,
    }
    assert machine.keys() == OPERATORS.keys()
    for operator, result in machine.items():
        assert evaluate(Op(operator, Slot(0), b), {0: a}) == int(result[0]) & WORD, operator


def test_the_replayer_stays_small():
    assert 100 < python_lines("replayer") <= 900
