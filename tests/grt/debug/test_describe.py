import random
import shutil
from collections import Counter
from functools import cache

import msgspec
import pytest
from msgspec.structs import replace

import grt_models
from gpuspec import jobs
from gpuspec.faults import AccessType
from gpuspec.registers import SpaceReg, space_base
from gpuspec.skus import SKUS
from grt.debug import describe, memory_image
from grt.debug.memory_contents import MemoryContents, job_lines, table_lines
from grt.errors import InputError
from grt.home.folder import Home
from grt_trust.errors import Malformed
from replayer.actions import Poll, Read, Write, WriteMemory
from replayer.expressions import Op
from replayer.replay import Replayer
from replayer.verify import parse_verified
from support.hostile import altered
from support.loopback import TracedGpu, record, skeleton_of
from support.paths import ROOT


@cache
def recorded(sku="g71-mp8", mode="pipelined", chain=1):
    return record(skeleton_of(grt_models.chain(2)), mode, gpu=TracedGpu(sku), chain=chain)


def after_set_up(recording, *more):
    return replace(recording, setup=replace(recording.setup, actions=recording.setup.actions + more))


def flipped(recording, address):
    """With one bit changed in the set-up's last write to that byte."""
    actions = list(recording.setup.actions)
    number, write = [
        (number, each)
        for number, each in enumerate(actions)
        if isinstance(each, WriteMemory) and 0 <= address - each.address < len(each.data)
    ][-1]
    data = bytearray(write.data)
    data[address - write.address] ^= 0x80
    actions[number] = WriteMemory(write.address, bytes(data))
    return replace(recording, setup=replace(recording.setup, actions=tuple(actions)))


def physical(recording, virtual):
    (space,) = MemoryContents(recording).page_tables()
    (found,) = (entry for entry in space["ranges"] if 0 <= virtual - entry["virtual"] < entry["size"])
    return found["physical"] + virtual - found["virtual"]


@pytest.mark.parametrize(("sku", "form"), [("g71-mp8", "aarch64"), ("t860-mp4", "legacy")])
def test_jobs_and_tables_are_those_that_the_gpu_sees(sku, form):
    recording = recorded(sku, chain=0).result
    contents, gpu = MemoryContents(recording), TracedGpu(sku)
    Replayer(gpu, recording).set_up()
    mmu = gpu._slots[0]._spaces[0]
    (space,) = contents.page_tables()
    assert space["format"] == form
    for entry in space["ranges"]:
        access = {"rw-": AccessType.WRITE, "r-x": AccessType.EXECUTE}[entry["permissions"]]
        assert mmu.translate(entry["virtual"], entry["size"], access) == [(entry["physical"], entry["size"])]

    null, *computing = contents.jobs
    assert (len(contents.jobs), null.type) == (recording.jobs, "NULL")
    assert not any(job.problem for job in contents.jobs)
    for job in computing:
        assert (job.type, job.groups) == ("COMPUTE", SKUS[sku].cores)
        assert mmu.read(job.shader["address"], 3, AccessType.EXECUTE) == b"SHD"
    assert computing[-2].next_job == computing[-1].address
    assert {"input 0", "output 0"} <= {entry["tensor"] for job in computing for entry in job.buffers}


def test_functions_account_for_every_access_alike_in_all_modes():
    recording = recorded().result
    counts = describe.accesses_by_function(recording)
    kinds = Counter(type(action) for _, segment in recording.segments() for action in segment.actions)
    assert counts.total() == kinds[Read] + kinds[Write] + kinds[Poll]
    assert counts["gpu.c:try_reset"] == 2
    naive = recorded(mode="naive")
    assert naive.result == recording
    # With no deferral each access is a commit, so the device has counted the same by itself.
    for function in ("gpu.c:read_features", "job.c:write_slot"):
        assert counts[function] == naive.stats.awaited_by_origin[function]


def test_a_difference_in_memory_is_named():
    recording = recorded().result
    job, (space,) = MemoryContents(recording).jobs[-1], MemoryContents(recording).page_tables()
    last = f"job {recording.jobs - 1} in layer"
    for address, what in {
        physical(recording, job.address) + 0x12: f"byte 0x12 of the descriptor of {last}",
        physical(recording, job.shader["address"]) + 5: "byte 0x5 of the shader of job",
        space["root"] + 7: "the level-0 page-table entry for 0x0 in AS0",
    }.items():
        said = describe.first_difference(recording, flipped(recording, address))
        assert f"the memory at {address:#x} is" in said
        assert what in said
    overwriting = after_set_up(recording, WriteMemory(recording.inputs[0].address + 4, b"x"))
    assert "(from byte 0x4 of input 0)" in describe.first_difference(recording, overwriting)


def test_a_difference_in_registers_names_the_function():
    said = describe.first_difference(recorded().result, recorded("t860-mp4", chain=0).result)
    assert said.startswith(
        "set-up, action 0 in gpu.c:read_features: `read GPU_ID, expect 0x60a00002` against"
    )


def test_loops_in_chains_and_tables_end():
    recording = recorded().result
    job, (space,) = MemoryContents(recording).jobs[-1], MemoryContents(recording).page_tables()
    loop = WriteMemory(physical(recording, job.address) + 0x18, jobs.POINTER.pack(job.address))
    assert MemoryContents(after_set_up(recording, loop)).jobs[-1].problem == "the chain loops back to it"
    everywhere = WriteMemory(space["root"], jobs.POINTER.pack(space["root"] | 0x403) * 512)
    assert MemoryContents(after_set_up(recording, everywhere)).page_tables()[0]["tables"] == 1
    base = space_base(0)
    off = after_set_up(recording, Write(base + SpaceReg.TRANSCFG_LO, 1), Write(base + SpaceReg.COMMAND, 1))
    assert MemoryContents(off).jobs[-1].problem == "its address space has no page tables"


def test_an_oversized_recording_is_refused():
    recording, deep = recorded().result, 0
    for _ in range(1200):
        deep = Op("add", deep, 1)
    with pytest.raises(InputError, match="nested too deeply"), describe.refusing_oversized():
        list(describe.listing(after_set_up(recording, Write(0, deep))))
    scattered = (WriteMemory(page << 12, b"x") for page in range(memory_image.MAX_PAGES))
    with pytest.raises(InputError, match="pages"), describe.refusing_oversized():
        MemoryContents(after_set_up(recording, *scattered))


def test_a_malformed_recording_is_described_in_printable_text():
    honest, rng, described = recorded().result, random.Random(0), 0
    body = msgspec.msgpack.encode(honest)
    for _ in range(120):
        try:
            recording = parse_verified(altered(body, rng, 4))
        except Malformed:
            continue
        contents = MemoryContents(recording)
        lines = [
            *describe.listing(recording),
            *job_lines(contents.jobs),
            *table_lines(contents.page_tables()),
        ]
        lines += [
            *describe.accesses_by_function(recording),
            describe.first_difference(honest, recording) or "",
        ]
        assert "".join(lines).isprintable()
        described += 1
    assert described > 20


def test_a_recording_of_the_first_release_is_described(tmp_path):
    kept = ROOT / "tests/grt_trust/release_0_1"
    home = Home(shutil.copytree(kept / "home", tmp_path / "home"))
    recording = describe.read_recording(home, kept / "recording").recording
    assert not describe.accesses_by_function(recording)
    assert "     0  read GPU_ID, expect 0x60a00002" in describe.listing(recording)
    assert [job.problem for job in MemoryContents(recording).jobs] == [None] * recording.jobs
