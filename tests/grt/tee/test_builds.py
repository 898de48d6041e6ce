"""The engine and the driver as the commands build them: interrupted, and with the compiler gone."""

import json
import os
import signal

import numpy as np
import onnx
import pytest

from cloud_recorder.drivers import load_stack
from gpustack import toolchain
from grt import engine_build
from support.commands import descendants, is_running, wait_until
from support.networks import assert_same_outputs, oracle, small_network

FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)}


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_recording_that_is_ended_in_a_build_leaves_no_file(device, monkeypatch, number):
    (temporary := device.folder / "tmp").mkdir()
    cache = device.folder / "cache" / "grt"
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache.parent))
    process = device.start("record", "zoo:mnist", "-o", "r.grt", TMPDIR=str(temporary))
    wait_until(lambda: any("library.so" in command for command in descendants(process.pid).values()))
    family = descendants(process.pid)
    os.killpg(process.pid, number)
    process.communicate(timeout=120)
    wait_until(lambda: not any(map(is_running, family)))
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    assert not list(temporary.iterdir())
    if number == signal.SIGKILL:  # The next user of the cache tidies it.
        toolchain.cached([b"anything"], ".so", bytes)
    assert {path.suffix for path in cache.iterdir() if path.name != "digests"} <= {".so", ".rewritten"}


def test_a_machine_whose_compiler_is_gone_records_and_replays_with_its_builds(device, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    load_stack()
    engine_build.build_library()
    onnx.save(small_network(0), device.folder / "model.onnx")
    np.savez(device.folder / "in.npz", **FEEDS)
    monkeypatch.setenv("PATH", str(device.folder))
    device.run("record", "model.onnx", "-o", "r.grt")
    files = ("--model", "model.onnx", "--input", "in.npz", "-o", "out.npz")
    done = device.attempt("replay", "r.grt", *files, "--json")
    assert json.loads(done.stdout)["engine"] == "cpu" and "slower" not in done.stderr
    assert_same_outputs(dict(np.load(device.folder / "out.npz")), oracle(small_network(0), FEEDS))
