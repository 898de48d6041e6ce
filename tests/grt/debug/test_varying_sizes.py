"""`grt inspect` and `grt diff` on recordings whose sizes vary."""

import random

import msgspec
import onnx
import pytest
from msgspec.structs import replace

from gpuspec.sizes import MAX_DEPTH, Cell, Derived, minimum, size_in
from grt.debug import describe, memory_contents
from grt.debug.memory_contents import MemoryContents, job_lines
from grt.debug.varying_sizes import spelled_out
from grt_trust.errors import Malformed
from replayer.verify import parse_verified
from support.hostile import altered
from support.loopback import record
from support.ranged_model import ranged_model, ranged_split

N, M = size_in(Cell(6)), size_in(Cell(7))


@pytest.fixture(scope="module")
def recording():
    return record(ranged_split().skeleton, "md", chain=0).result


def test_the_commands_show_ranges(served):
    device, url = served
    onnx.save(ranged_model(), device.folder / "ranged.onnx")
    for name, length in (("short.grt", "3..9"), ("long.grt", "3..20")):
        dims = ("--dim", "batch=1..3", "--dim", f"length={length}")
        device.run("record", "ranged.onnx", "-o", name, "--server", url, *dims)
    text = device.run("inspect", "short.grt", "--jobs")
    for part in (
        "inputs    float32[1..3, 3..9, 4]",
        "outputs   float32[1..3, 1..7, 4], int64[3, 0..",
        "float32[c6, c7 - 2, 4]",
        "(the size table)",
        "only if   c8",
    ):
        assert part in text
    assert "cannot be decoded" not in text
    facts = device.report("inspect", "short.grt", "--jobs")
    assert facts["inputs"][0]["axes"][1:] == [
        {"cell": 7, "low": 3, "high": 9},
        {"cell": None, "low": 4, "high": 4},
    ]
    assert facts["size_table"]["cells"] > 8
    assert (
        "[1..3, 3..9, 4] against [1..3, 3..20, 4]" in device.attempt("diff", "short.grt", "long.grt").stdout
    )


def test_a_table_in_another_place_is_a_difference(recording):
    moved = replace(recording, size_table=replace(recording.size_table, address=0))
    assert describe.first_difference(recording, recording) is None
    assert "size table" in describe.first_difference(recording, moved)


def test_formulas_are_spelled_out_but_never_at_great_length():
    assert str(spelled_out((3, 1 - N, 4 * N * M - 2, minimum(N, 0) // 3))) == (
        "(3, -c6 + 1, 4*c6*c7 - 2, floordiv(min(0, c6), 3))"
    )
    size = N
    for _ in range(MAX_DEPTH):
        size = size_in(Derived("if", (size, size, size)))
    assert spelled_out(size).endswith("...")


def test_the_work_on_formulas_is_limited(recording, monkeypatch):
    monkeypatch.setattr(memory_contents, "_MAX_WORK_ON_SIZES", 50)
    assert any("too complicated" in (job.problem or "") for job in MemoryContents(recording).jobs)


def test_a_malformed_recording_is_described_in_printable_text(recording):
    body, rng, described = msgspec.msgpack.encode(recording), random.Random(0), 0
    for _ in range(60):
        try:
            hostile = parse_verified(altered(body, rng, 3))
        except Malformed:
            continue
        lines = [
            *job_lines(MemoryContents(hostile).jobs),
            describe.first_difference(recording, hostile) or "",
        ]
        assert "".join(lines).isprintable()
        described += 1
    assert described > 10
