"""The replayer in C: its size, its limits, and its agreement with the one in Python."""

import ctypes
import functools
import random
import re
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from client_tee.protocol.provisioning import provisioning_record
from gpuspec.skus import SKUS
from grt.model import Model
from grt.optee import layout
from grt_trust import device_bound
from grt_trust.attestation import revocations
from grt_trust.attestation.authority import provision
from grt_trust.boot.certificates import Role, issue
from grt_trust.boot.keys import key_id
from grt_trust.identity import DeviceIdentity, RecorderIdentity
from grt_trust.signed_file import sign
from replayer import verify
from replayer.page_table_rules import MAX_TABLES
from replayer.recording import MAX_TENSORS
from simgpu.gpu import SimulatedGpu
from support.conformance import cases, in_c, signing, vectors
from support.conformance.boards import BASE, Board, Simulator, ToyGpu
from support.conformance.in_python import PythonReplayer
from support.conformance.random_bodies import SKELETON_HASH, body
from support.loopback import TracedGpu, record, skeleton_of
from support.networks import small_network
from support.parties import edit_policy
from support.paths import ROOT
from support.replaying import FEEDS, replay

VECTORS = vectors.load()
COMPILERS = ("gcc", "aarch64-linux-gnu-gcc")
FLAGS = "-std=c11 -pedantic -O2 -ffreestanding -mgeneral-regs-only -Werror -Wall -Wextra -Wshadow -Wvla "
FLAGS += "-Wmissing-prototypes -Wdeclaration-after-statement -Wswitch-default -Wcast-align"
# The most frames that a function which recurses can have: by the depth of branches, or of page tables.
RECURSION = {"check_steps": 34, "run_steps": 33, "grt_add_table": 4, "check_entries": 4}
encode = msgspec.msgpack.encode


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return in_c.Library(in_c.build(tmp_path_factory.mktemp("library")))


@pytest.fixture
def start(library):
    def start(device=None, size=8 << 20, **options):
        return in_c.CReplayer(library, Board(ToyGpu(1, size)), device or signing.provisioning(), **options)

    return start


def opened(replayer, recording):
    file = signing.HONEST.sign(encode(recording)) if isinstance(recording, dict) else recording
    status, _ = replayer.receive(0, file)
    return replayer.open()[0] if status == "ok" else status


def run_script(name, *arguments):
    return subprocess.run(
        [sys.executable, ROOT / "scripts" / name, *arguments], capture_output=True, text=True
    )


@pytest.mark.parametrize("name", VECTORS)
def test_both_replayers_do_what_each_vector_says(library, name):
    cases.check(VECTORS[name], PythonReplayer)
    cases.check(VECTORS[name], functools.partial(in_c.CReplayer, library))


def test_the_vectors_stay_small_and_have_every_status():
    assert sum(path.stat().st_size for path in vectors.FOLDER.iterdir()) < 500_000
    statuses = {call["outcome"]["status"] for case in VECTORS.values() for call in case["calls"]}
    assert statuses == set(in_c.STATUSES)


@pytest.mark.slow
def test_the_script_still_writes_these_vectors(tmp_path):
    assert run_script("replayer_vectors.py", tmp_path).stderr == ""
    assert vectors.load(tmp_path).keys() == VECTORS.keys()


@pytest.mark.parametrize("count", [120, pytest.param(3000, marks=pytest.mark.slow)])
def test_fuzzing_under_the_sanitizers_finds_no_fault_and_no_disagreement(count):
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(runtime).is_absolute():
        pytest.skip("the C compiler has no address sanitizer")
    result = run_script("fuzz_c_replayer.py", "--cases", str(count), "--seconds", "600")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.match(rf"(?s)(.*\n)?{count} cases .* 0 findings\nCalls: \d+ ok", result.stdout)


def test_it_stays_short_enough_to_read():
    lines = [line for path in in_c.FOLDER.glob("*.[ch]") for line in path.read_text().splitlines() if line]
    assert 1000 < len(lines) <= 2500
    assert max(len(line.expandtabs()) for line in lines) <= 121


def deepest_stack(graphs):
    """Returns the bytes of stack on the deepest path through gcc's call graphs, without the board's own."""
    frames, callees = {}, {}
    for graph in graphs:
        for name, size, kind in re.findall(r'title: "([^"]+)" label: "[^"]*\\n(\d+) bytes \((.*?)\)', graph):
            assert kind in ("static", "dynamic,bounded")
            frames[name] = int(size)
        for caller, callee in re.findall(r'sourcename: "([^"]+)" targetname: "([^"]+)"', graph):
            callees.setdefault(caller, set()).add(callee)

    def depth(name, path):
        most = RECURSION.get(name.split(":")[-1].split(".")[0])
        assert most or name not in path, f"{name} recurses"
        if path.count(name) == most:
            return 0
        return frames.get(name, 0) + max(
            (depth(each, (*path, name)) for each in callees.get(name, ())), default=0
        )

    return max(depth(name, ()) for name in frames)


@pytest.mark.parametrize("compiler", [pytest.param(COMPILERS[0], marks=pytest.mark.slow), COMPILERS[1]])
def test_it_is_freestanding_and_fits_a_secure_kernel(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")

    def output(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    output(compiler, *FLAGS.split(), "-fno-stack-protector", "-fcallgraph-info=su", "-c", *in_c.SOURCES)
    output(compiler, "-r", "-nostdlib", *tmp_path.glob("*.o"), "-o", "whole")
    code, data, zeros = map(int, output(compiler.replace("gcc", "size"), "whole").split("\n")[1].split()[:3])
    assert code <= 64_000
    assert data == zeros == 0
    needed = set(
        output(compiler.replace("gcc", "nm"), "--undefined-only", "--format=just-symbols", "whole").split()
    )
    board = set(re.findall(r"(grt_\w+)\(", (in_c.FOLDER / "grt_board.h").read_text()))
    assert needed - {"memcpy", "memset", "memcmp", "memmove", "_GLOBAL_OFFSET_TABLE_"} == board
    stack = deepest_stack([path.read_text() for path in tmp_path.glob("*.ci")])
    print(f"{compiler}: {code} bytes of code, and at most {stack} of stack")
    assert 1000 < stack <= 6000


def test_a_home_provisions_it_with_its_policy_and_its_sealing_secret(start, tmp_path):
    provision(tmp_path, "g52-mp2")
    device, recorder = DeviceIdentity.load(tmp_path), RecorderIdentity.load(tmp_path)
    measurement = verify.open_signed(
        verify.RECORDING, sign(verify.RECORDING, b"", recorder.signer), device.policy
    )
    names = {"device": device.id, "sku": "g52-mp2", "stack_measurement": measurement.signer.measurement}
    file = sign(verify.RECORDING, encode(body(**names)), recorder.signer)
    with start(provisioning_record(device)) as replayer:
        assert opened(replayer, file) == "ok"
        _, seal_id = replayer.begin_sealing(SKELETON_HASH)
        _, chunk = replayer.seal(b"weights")
    assert device.decrypt_for_device(f"weights {SKELETON_HASH} {seal_id.hex()} 0", chunk) == b"weights"
    edit_policy(tmp_path, "keys = []", f'keys = ["{recorder.id}"]')
    with start(provisioning_record(DeviceIdentity.load(tmp_path))) as replayer:
        assert opened(replayer, file) == "refused"
        assert f"{recorder.id} is revoked" in replayer.reason


def test_a_record_and_a_recording_of_release_0_2_still_open(start):
    kept = ROOT / "tests/grt/release_0_2"
    with start((kept / "provisioning").read_bytes()) as replayer:
        assert opened(replayer, (kept / "inference.grt").read_bytes()) == "ok"


def test_it_does_not_start_on_a_bad_record_or_memory_or_arena(start):
    good = signing.provisioning()
    for options in (
        {"device": good[:-1]},
        {"device": good + b"\0"},
        {"device": good[:1] + b"\1" + good[2:]},
        {"device": good[:1] + b"\3" + good[2:]},
        {"device": signing.provisioning(keys=signing.sealing_keys(1)._replace(generation=4096))},
        {"device": signing.provisioning(keys=signing.sealing_keys(1)._replace(generation_key=b""))},
        {"device": signing.provisioning(keys=signing.sealing_keys(1)._replace(secret=b"short"))},
        {"size": 4097},
        {"size": 1 << 48},
        {"arena_size": 1000},
    ):
        with start(**options) as replayer:
            assert not replayer.has_started, options


@pytest.mark.parametrize(
    "large",
    [
        {"signature": bytes(200_000)},
        {"signature": random.Random(0).randbytes(400_000)},
        {"weights": [[BASE, "int8", [0]]] * 2000},
        {"inputs": [[BASE, "int8", [0]]] * 1400, "size_table": [BASE, [8192, [], [[0]] * 1400, []]]},
        {"setup": ["", 0, [[2, 0, slot] for slot in range(14_000)]]},
        {"layers": [["", 0, []]] * 22_000, "weights": [[BASE, "int8", [0]]] * 900},
    ],
    ids=["body", "file", "tensors", "cells", "slots", "layers"],
)
def test_a_small_arena_refuses_a_large_recording_and_goes_on(start, large):
    with start() as replayer:
        assert opened(replayer, body(**large)) == "ok"
    with start(arena_size=400_000) as replayer:
        assert opened(replayer, body(**large)) == "malformed"
        assert "too large for this device" in replayer.reason
        assert opened(replayer, body()) == "ok"


@pytest.mark.parametrize("failing", ["sha256", "sha512", "hkdf_sha512", "ed25519_verify", "zstd_expand"])
def test_a_library_that_fails_makes_it_refuse(start, failing):
    with start(failing=failing) as replayer:
        assert opened(replayer, body()) == "refused"


@pytest.mark.parametrize("failing", ["board_random", "hkdf_sha512", "gcm_encrypt"])
def test_it_seals_nothing_without_randomness_or_a_key(start, library, failing):
    with start() as replayer:
        assert replayer.begin_sealing(SKELETON_HASH)[0] == "ok"
        library.failing = failing
        assert replayer.seal(b"weights") == ("refused", None)
        assert (replayer.begin_sealing(SKELETON_HASH)[0] == "refused") == (failing == "board_random")


@pytest.mark.parametrize("ending", ["unload", "divergence"])
def test_sealed_weights_are_left_neither_in_the_arena_nor_in_a_reason(start, ending):
    marker, seal_id = b"\x5e\xc2\xe7\x11" * 4, bytes(16)
    chunk = device_bound.encrypt(
        device_bound.SealingKeys(signing.SEALING_SECRET), f"weights {SKELETON_HASH} {seal_id.hex()} 0", marker
    )
    leak = [[3, ToyGpu.KEPT, 0x11E7C25E], [2, ToyGpu.KEPT, 1, 0]]
    with start() as replayer:
        assert opened(replayer, body(weights=[[BASE, "int8", [16]]], setup=["", 0, leak])) == "ok"
        assert replayer.load(SKELETON_HASH, seal_id) == replayer.unseal(chunk) == ("ok", None)
        assert marker in ctypes.string_at(replayer.arena, replayer.arena_size)
        if ending == "unload":
            replayer.unload()
        else:
            assert replayer.set_up()[0] == "diverged"
            assert replayer.reason.startswith("replay stopped in set-up, action 1: the GPU has not answered")
        assert marker[:4] not in ctypes.string_at(replayer.arena, replayer.arena_size)
        assert replayer.is_idle and not replayer.board.locked


def test_an_earlier_generations_key_is_wiped_and_a_later_generation_is_named(start, library):
    seal_id, recording = bytes(16), body(weights=[[BASE, "int8", [2]]])

    def unseal(replayer, generation):
        purpose = f"weights {SKELETON_HASH} {seal_id.hex()} 0"
        assert opened(replayer, recording) == replayer.load(SKELETON_HASH, seal_id)[0] == "ok"
        library.failing = "sha256" if generation == 4 else None
        return replayer.unseal(device_bound.encrypt(signing.sealing_keys(generation), purpose, b"w"))[0]

    with start(signing.provisioning(keys=signing.sealing_keys(5)), arena_size=2 << 20) as replayer:
        assert unseal(replayer, 2) == "ok"
        arena = ctypes.string_at(replayer.arena, replayer.arena_size)
        assert [signing.sealing_keys(each).generation_key in arena for each in (2, 3, 5)] == [0, 0, 1]
        assert unseal(replayer, 6) == "refused"
        assert "sealed by code of generation 6, and this code's is 5" in replayer.reason
        assert unseal(replayer, 4) == "refused"


@functools.cache
def with_full_lists(last_id="f" * 40):
    """Returns a record that fills optee's secure flash. The recorder's authority comes last."""
    ids = [*(f"{number:040x}" for number in range(revocations.MAX_IDS - 1)), last_id]
    code = [f"{number:064x}" for number in range(revocations.MAX_MEASUREMENTS)]
    others = [issue(Role.AUTHORITY, signing.key(str(number)), None) for number in range(17)]
    authorities = [*others, signing.AUTHORITY]
    lists = [signing.revocations(ids, code, authority=each) for each in authorities]
    return signing.provisioning(roots=[each.certificate for each in authorities], lists=lists)


def test_it_reads_the_longest_lists_of_18_authorities_to_their_end(start):
    recorder = key_id(signing.HONEST.keys[3].public_key())
    assert 0 < layout.PROVISIONING_SIZE - len(with_full_lists()) - 80 < 100_000
    for device, verdict in ((with_full_lists(), "ok"), (with_full_lists(recorder), "refused")):
        with start(device, arena_size=16 << 20) as replayer:
            assert opened(replayer, body()) == verdict
            assert verdict == "ok" or f"{recorder} is revoked" in replayer.reason


def test_reasons_give_the_place_the_cause_and_the_way_out(start):
    layer = ["Conv+Relu", 1, [[4, 0], [2, 0, None, 0xABC]]]
    table = [BASE, [7, [[2, 8]], [[3, -6]], []]]
    recording = body(layers=[layer], inputs=[[BASE + 64, "int8", [24]]], size_table=table, settled=True)
    with start() as replayer:
        assert opened(replayer, recording) == "ok"
        replayer.load(SKELETON_HASH)
        replayer.set_up()
        replayer.set_shapes([0, 2, 3, 9])
        assert replayer.reason == "the shape of input 0 is outside its range, 3x2..8"
        replayer.set_shapes([0, 2, 3, 8])
        replayer.run(0, 1)
        assert replayer.reason == (
            "replay stopped in layer 0 (Conv+Relu), action 1: register 0x0 read 0x0, but 0xabc was recorded"
        )
        opened(replayer, body(teardown=["", 0, [[3, 0x60, 5]]]))
        assert replayer.reason == (
            "the recording is unsafe in teardown, action 0: register 0x60 may not be written with 0x5 here; "
            "do not trust its recorder"
        )


@pytest.mark.slow
@pytest.mark.parametrize("sku", ["g71-mp8", "t860-mp4"])
def test_they_agree_on_every_register(library, sku):
    blocks = (
        range(0x400),
        range(0xEF0, 0x1020),
        range(0x17F0, 0x1A00),
        range(0x1FF0, 0x2020),
        range(0x23F0, 0x2640),
    )
    accepted = 0
    for register in (register for block in blocks for register in block[::4]):
        for part, value in (("setup", 1), ("setup", [1, "add", 0, 0]), ("layers", 1)):
            segment = ["", 0, [[3, register, value]]]
            recording = body(sku=sku, settled=True) | {part: [segment] if part == "layers" else segment}
            call = cases.Recorder(ToyGpu(register, 4096), signing.provisioning(sku))
            call("receive", offset=0, data=signing.HONEST.sign(encode(recording)))
            accepted += call("open")["status"] == "ok"
            call("load", skeleton_hash=SKELETON_HASH)
            call("set_up")
            cases.check(call.case, functools.partial(in_c.CReplayer, library))
    assert 200 < accepted < 400


@pytest.mark.parametrize("sku", SKUS)
def test_it_replays_what_the_recorder_makes_today(library, sku):
    model = small_network(0)
    recording = record(skeleton_of(model), "pipelined", gpu=TracedGpu(sku)).result
    recording = replace(recording, device=signing.DEVICE, stack_measurement=signing.CODE.measurement)
    weights = b"".join(weight.tobytes() for weight in Model.load(model).split().weights())
    board = Board(Simulator(SimulatedGpu(SKUS[sku], seed=5, timing="erratic")))
    with in_c.CReplayer(library, board, signing.provisioning(sku)) as replayer:
        assert opened(replayer, signing.HONEST.sign(encode(recording))) == "ok"
        replayer.load(recording.skeleton_hash)
        replayer.put("weights", [], 0, weights)
        replayer.set_up()
        replayer.put("inputs", [0], 0, FEEDS["x"].tobytes())
        replayer.run(0, len(recording.layers))
        outcome = replayer.get("outputs", [0], 0, 40)
    assert outcome == ("ok", replay(recording, TracedGpu(sku), model)["y"].tobytes())


def with_tables(count):
    """A root, then tables of level 1 that it points at, and then the rest beneath those."""
    links = struct.pack(f"<{count - 1}Q", *((BASE + 4096 * page) | 3 for page in range(1, count)))
    actions = [
        [11, BASE, links[: 8 * 32]],
        [11, BASE + 4096, links[8 * 32 :]],
        [3, 0x2400, BASE | 3],
        [3, 0x2418, 1],
    ]
    return body(setup=["", 0, actions])


def with_tensors(count):
    places = random.Random(0).sample(range(3 * count), 3 * count)
    parts = ("weights", "inputs", "outputs")
    return body(**{part: [[BASE + at, "int8", []] for at in places[n::3]] for n, part in enumerate(parts)})


def with_slots(count):
    """Their numbers agree in their low bits, and tensors and layers fill the rest of the largest body."""
    chunks = (range(first, min(first + 4000, count)) for first in range(0, count, 4000))
    polls = [[10, [7, [slot << 8 for slot in chunk], [0] * len(chunk)], [[8]]] for chunk in chunks]
    recording = with_tensors(MAX_TENSORS) | {"setup": ["", 0, polls]}
    count = ((48 << 20) - len(encode(recording)) - 4) // 4
    return recording | {"layers": msgspec.Raw(b"\xdd" + count.to_bytes(4) + encode(["", 0, []]) * count)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "most", "verdict"),
    [
        (with_tables, MAX_TABLES, "refused"),
        (with_tensors, MAX_TENSORS, "malformed"),
        (with_slots, verify.MAX_SLOTS, "refused"),
    ],
)
def test_the_full_arena_verifies_the_largest_recordings_in_seconds(start, make, most, verdict):
    for count, expected in ((most, "ok"), (most + 1, verdict)):
        file = signing.HONEST.sign(encode(make(count)))
        with start(with_full_lists(), size=4 << 30, arena_size=in_c.FULL_ARENA) as replayer:
            started = time.process_time()
            assert opened(replayer, file) == expected, replayer.reason
            print(make.__name__, f"{time.process_time() - started:.1f} s")
            assert time.process_time() - started < 30
        if make is not with_slots:  # Python would need gigabytes for that one.
            assert opened(PythonReplayer(Board(ToyGpu(1, 4 << 30)), signing.provisioning()), file) == expected


def test_python_counts_the_slots_of_polls_towards_the_limit_too(monkeypatch):
    monkeypatch.setattr(verify, "MAX_SLOTS", 2)
    for slot, expected in ((1, "ok"), (3, "refused")):
        actions = [[2, 0, 1], [10, [7, [], []], [[9, 0, [[2, 0, 2]], [[2, 0, slot]]], [8]]]]
        replayer = PythonReplayer(Board(ToyGpu(1, 4096)), signing.provisioning())
        assert opened(replayer, body(setup=["", 0, actions])) == expected


def test_a_file_beyond_the_greatest_size_is_refused_without_being_kept(start):
    piece = b"GRT-REC\n" + bytes((20 << 20) - 8)
    with start(arena_size=50 << 20) as replayer:
        assert [replayer.receive(number * len(piece), piece)[0] for number in range(4)] == ["ok"] * 4
        assert replayer.open()[0] == "refused"
        assert "its size is impossible" in replayer.reason
