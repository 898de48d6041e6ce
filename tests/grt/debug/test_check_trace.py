import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuspec.registers import WINDOW_SIZE, register_name
from gpuspec.skus import SKUS
from gpustack.runtime import Runtime
from grt.debug.register_trace import MAX_TRACE_SIZE, TracedAccess, parse_trace
from grt.debug.trace_check import Skip, check, sku_of
from grt.errors import InputError
from support.stack import native_stack, tiny_program

G71 = SKUS["g71-mp8"]
OFFSETS = {register_name(offset): offset for offset in range(0, WINDOW_SIZE, 4)}
RESET = "GPU_COMMAND=1 GPU_IRQ_RAWSTAT?100 GPU_IRQ_CLEAR=100 GPU_STATUS?0 "
POWERED = RESET + "SHADER_PWRON_LO=ff SHADER_READY_LO?ff JOB_IRQ_MASK=ffffffff "
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def csv(rows):
    return "".join(f"7,{kind},{OFFSETS[name]:#010x},{value:08x}\n" for kind, name, value in rows)


@cache
def driver_trace(sku="g71-mp8", seed=0):
    with native_stack(SKUS[sku], seed=seed) as stack:
        runtime = Runtime(stack.kernel, stack.memory, tiny_program(SKUS[sku], 2))
        runtime.set_up()
        runtime.submit(0)
        runtime.submit(1)
        runtime.tear_down()
        return csv(stack.registers.take())


def play(script):
    """NAME=VALUE writes and NAME?VALUE reads. NAME!VALUE is a read that must be a mismatch."""
    words = [word.replace("!", "?").replace("=", "?").split("?") for word in script.split()]
    kinds = ["W" if "=" in word else "R" for word in script.split()]
    rows = [(kind, name, int(value, 16)) for kind, (name, value) in zip(kinds, words, strict=True)]
    verdict = check(parse_trace(csv(rows).encode()), G71)
    wrong = [line for line, word in enumerate(script.split(), 1) if "!" in word]
    assert [mismatch.line for mismatch in verdict.mismatches] == wrong
    return verdict


def submit(slot):
    return f"JS{slot}_AFFINITY_NEXT_LO=ff JS{slot}_COMMAND_NEXT=1 "


@pytest.mark.parametrize("sku", SKUS)
@pytest.mark.parametrize("seed", range(3))
def test_whatever_the_timed_simulator_does_is_allowed(sku, seed):
    accesses = parse_trace(driver_trace(sku, seed).encode())
    verdict = check(accesses, sku_of(accesses))
    reads = sum(not access.is_write for access in accesses)
    assert (verdict.mismatches, verdict.compared + verdict.skipped.total()) == ([], reads)
    assert verdict.compared > 0.7 * reads


def test_a_wrong_value_shows_in_every_read_but_the_one_from_an_earlier_boot():
    accesses = parse_trace(driver_trace().encode())
    reads = [access for access in accesses if not access.is_write]
    wrong = [
        copy
        for access in accesses
        for copy in ([access] if access.is_write else [access._replace(value=access.value ^ 1 << 30), access])
    ]
    missed = {access.line for access in reads} - {mismatch.line for mismatch in check(wrong, G71).mismatches}
    assert [register_name(accesses[line - 1].register) for line in missed] == ["COHERENCY_FEATURES"]


def test_the_last_read_of_each_register_has_one_right_value():
    accesses = parse_trace(driver_trace().encode())
    last = {access.register: access for access in accesses if not access.is_write}
    for name in ("LATEST_FLUSH", "AS0_STATUS"):
        del last[OFFSETS[name]]
    for read in last.values():
        trace = [*accesses[: read.line - 1], read._replace(value=read.value ^ 1)]
        (mismatch,) = check(trace, G71).mismatches
        assert mismatch[:3] == (read.line, register_name(read.register), read.value ^ 1)
        assert f"{read.value:#010x}" in mismatch.simulated


@pytest.mark.parametrize("busy", [0, 1, 700])
def test_a_flush_takes_any_time_but_ends_once(busy):
    script = RESET + "AS5_COMMAND=2 AS5_STATUS?1 AS5_STATUS?0 AS5_COMMAND=4 AS0_STATUS!1 "
    verdict = play(script + "AS5_STATUS?1 " * busy + "AS5_STATUS?0 AS5_STATUS?0 AS5_STATUS!1")
    assert verdict.skipped[Skip.MMU_BUSY] == busy + 3


SCRIPTS = {
    "slots end in any order": POWERED + submit(0) + submit(1) + "JOB_IRQ_STATUS?2 JOB_IRQ_CLEAR=2 "
    "JOB_IRQ_JS_STATE?0 JS0_STATUS?8 JS1_STATUS!8 JOB_IRQ_STATUS!2 JOB_IRQ_STATUS?1 JOB_IRQ_STATUS!0",
    "a queued job follows": POWERED + submit(1) * 2 + "JS1_COMMAND_NEXT?1 JOB_IRQ_RAWSTAT?2 "
    "JS1_COMMAND_NEXT!1 JOB_IRQ_CLEAR=2 JOB_IRQ_JS_STATE!20002 JOB_IRQ_JS_STATE?2 JOB_IRQ_RAWSTAT?2 "
    "JOB_IRQ_CLEAR=2 JOB_IRQ_JS_STATE!2 JOB_IRQ_RAWSTAT!2",
    "two jobs share an interrupt": POWERED + submit(1) * 2 + "JOB_IRQ_RAWSTAT?2 JOB_IRQ_CLEAR=2 "
    "JOB_IRQ_JS_STATE?0 JOB_IRQ_RAWSTAT!2 JS1_STATUS?1",
    "a flush ends during a job": POWERED + submit(1) + "AS0_COMMAND=4 AS0_STATUS?0 JOB_IRQ_RAWSTAT?0 "
    "AS0_COMMAND=5 JOB_IRQ_RAWSTAT?2 AS0_STATUS?1",
    "a job needs power": RESET + submit(1) + "JOB_IRQ_RAWSTAT!2 JOB_IRQ_RAWSTAT?20000 JS1_STATUS?41",
    "a job does not fail by itself": POWERED + submit(1) + "JOB_IRQ_RAWSTAT!20000",
    "a stop takes time": POWERED + submit(1) + "JS1_COMMAND=2 JS1_STATUS?8 JS1_STATUS!4 JS1_STATUS?3 "
    "JOB_IRQ_RAWSTAT?20000 JS1_TAIL_LO?1234",
    "a job can beat its stop": POWERED + submit(1) + "JS1_COMMAND=2 JS1_STATUS?1 JOB_IRQ_RAWSTAT!20002",
    "a masked interrupt stays low": POWERED + "JOB_IRQ_MASK=0 " + submit(1) + "JOB_IRQ_STATUS!2",
    "the L2 comes up first": RESET + "TILER_PWRON_LO=1 L2_READY_LO?1 TILER_READY_LO?0 TILER_READY_LO?1",
    "the tiler never does": RESET + "TILER_PWRON_LO=1 TILER_READY_LO?1 L2_READY_LO!0",
    "cores come up one by one": RESET + "SHADER_PWRON_LO=f SHADER_READY_LO?3 SHADER_READY_LO!13 "
    "SHADER_PWRTRANS_LO?c SHADER_READY_LO?f SHADER_READY_LO!3 SHADER_PWRTRANS_LO!f",
    "a power cycle": POWERED + "L2_PWROFF_LO=1 SHADER_READY_LO?0 L2_READY_LO?1 L2_PWRTRANS_LO?0 "
    "L2_READY_LO!1 SHADER_PWRON_LO=ff SHADER_PWRTRANS_LO?0 SHADER_READY_LO?ff",
    "a reset ends everything": POWERED + submit(1) + "JM_CONFIG=4 JM_CONFIG?4 " + RESET + "JM_CONFIG!4 "
    "SHADER_READY_LO!ff JOB_IRQ_RAWSTAT!2",
    "an interrupt is cleared unseen": RESET + "GPU_COMMAND=8 GPU_IRQ_CLEAR=20000 GPU_IRQ_RAWSTAT?0 "
    "GPU_IRQ_RAWSTAT?20000 GPU_IRQ_CLEAR=20000 GPU_IRQ_RAWSTAT!20000",
    "a second load finds the first one's setting": RESET
    + "JM_CONFIG=4 COHERENCY_FEATURES?3 "
    + RESET
    + "COHERENCY_FEATURES!3",
    "only ids outlast a boot": "SHADER_READY_LO?ff GPU_ID!1 JS9_FEATURES!1 " + RESET + "TIMESTAMP_LO?5",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_timing_is_free_and_nothing_else_is(name):
    play(SCRIPTS[name])


def test_a_trace_that_proves_nothing_is_refused():
    with pytest.raises(InputError, match="never resets"):
        play("SHADER_READY_LO?ff")
    with pytest.raises(InputError, match="no read in it"):
        play("GPU_COMMAND=1")
    flushes = " ".join(f"AS{space}_COMMAND=4" for space in range(8))
    with pytest.raises(InputError, match=r"line \d+: too many operations"):
        play(POWERED + flushes + " " + submit(0) + submit(1) + submit(2))
    assert play(POWERED + "GPU_ID!1 " + flushes + " " + submit(0) + submit(1) + submit(2)).stopped_at


PLAIN = "7,R,0x00000000,60a00002\n7,W,0x00000030,00000001\n"
FORMS = {
    "header": ("time (ns),op,offset,value\n" + PLAIN).encode(),
    "windows": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "spaces": (" " + PLAIN.replace(",", " , ") + "\n \n,,,\n").encode(),
    "case": PLAIN.swapcase().encode(),
    "quoted": "".join('"' + line.replace(",", '";"') + '"\r' for line in PLAIN.split()).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_how_a_file_was_saved_changes_nothing(form):
    assert [access[1:] for access in parse_trace(FORMS[form])] == [(False, 0, 0x60A00002), (True, 0x30, 1)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0,R,0x0", "4 columns, not 3"),
        ("0,X,0x0,1", "neither R nor W"),
        ("soon,R,0x0,1", "nanoseconds"),
        ("#VALUE!,R,0x0,1", "nanoseconds"),
        ("0,R,0x2,1", "no register"),
        ("0,R,0x4000,1", "no register"),
        ("0,R,0x0,100000000", "32 bits"),
        ("0,R,0x0,7.13E+06", "not a hexadecimal"),
        ("0,R,0x0,\x1b[2J", r"'\\x1b"),
    ],
)
def test_a_bad_row_is_named_even_where_a_header_could_be(row, cause):
    for before in ("", PLAIN):
        with pytest.raises(InputError, match=f"^line {before.count(chr(10)) + 1}: .*{cause}"):
            parse_trace(f"{before}{row}\n{PLAIN}".encode())


@SEEDED
@given(st.lists(st.binary(max_size=4) | st.sampled_from([b",", b"\n", b"R", b"0x", b"8", PLAIN.encode()])))
def test_any_bytes_are_read_or_refused_in_one_line(pieces):
    try:
        assert all(access.register < WINDOW_SIZE for access in parse_trace(b"".join(pieces)))
    except InputError as error:
        assert str(error).isprintable()


ACTIVE = [OFFSETS[name] for name in OFFSETS if any(part in name for part in ("COMMAND", "PWRO", "IRQ_"))]


@SEEDED
@given(st.lists(st.tuples(st.booleans(), st.sampled_from(ACTIVE), st.integers(0, 9)), max_size=8))
def test_any_accesses_survive_the_file_and_the_check(rows):
    rows = [(False, 0, G71.gpu_id), (True, OFFSETS["GPU_COMMAND"], 1), *rows]
    text = "".join(f"0,{'RW'[write]},{offset:x},{value:#x}\n" for write, offset, value in rows)
    accesses = parse_trace(text.encode())
    assert accesses == [TracedAccess(line, *row) for line, row in enumerate(rows, 1)]
    verdict = check(accesses, G71)
    assert verdict.compared + verdict.skipped.total() == sum(not write for write, _, _ in rows)


def test_the_command(device):
    trace = device.folder / "t.csv"
    trace.write_text(driver_trace("t860-mp4"))
    facts = device.report("check-trace", trace)
    assert (facts["sku"], facts["mismatches"]) == ("t860-mp4", 0)
    assert facts["compared"] + sum(kind["reads"] for kind in facts["skipped"]) == facts["reads"]
    done = device.attempt("check-trace", trace, "--sku", "g71-mp8")
    assert done.returncode == 1
    assert "line 1: GPU_ID read 0x08602000; the simulator gives 0x60a00002" in done.stdout
    trace.write_text(json.dumps(facts))
    assert "t.csv: " in device.refusal(2, "check-trace", trace)
    trace.write_bytes(bytes(MAX_TRACE_SIZE + 1))
    assert "above the limit" in device.refusal(2, "check-trace", trace)
