"""What docs/porting.md has an engineer do: provision the replayer in C, replay, and check the libraries."""

import ctypes.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from gpuspec.skus import DEFAULT_SKU, SKUS
from grt.home.folder import Home
from grt.model.sealed_weights_file import SealedWeightsFile
from simgpu.gpu import SimulatedGpu
from support.conformance import in_c
from support.conformance.boards import Board, Simulator
from support.networks import oracle, small_network
from support.parties import edit_policy
from support.paths import ROOT
from support.replaying import FEEDS

LIBRARIES = Path(__file__).with_name("openssl_libraries.c")


@pytest.mark.slow
def test_a_homes_record_recording_and_sealed_weights_make_a_first_replay(device, tmp_path):
    onnx.save(model := small_network(0), tmp_path / "model.onnx")
    device.report("platform", "provision", "-o", "device.record")
    device.report("record", "model.onnx", "-o", "model.grt")
    device.report("seal", "weights", "model.onnx", "-o", "model.weights")
    facts, weights = device.report("inspect", "model.grt"), SealedWeightsFile(tmp_path / "model.weights")
    library, board = in_c.Library(in_c.build(tmp_path)), Board(Simulator(SimulatedGpu(SKUS[DEFAULT_SKU])))
    with in_c.CReplayer(library, board, (tmp_path / "device.record").read_bytes()) as replayer:
        replayer.receive(0, (tmp_path / "model.grt").read_bytes())
        assert replayer.open()[0] == "ok", replayer.reason
        replayer.load(facts["skeleton_hash"], weights.seal_id)
        for chunk in weights.chunks():
            assert replayer.unseal(chunk)[0] == "ok", replayer.reason
        replayer.set_up()
        replayer.put("inputs", [0], 0, FEEDS["x"].tobytes())
        replayer.run(0, len(facts["layers"]))
        _, output = replayer.get("outputs", [0], 0, 40)
    assert np.allclose(np.frombuffer(output, np.float32), oracle(model, FEEDS)["y"].ravel(), atol=1e-4)


def test_only_its_owner_can_read_a_record_and_the_policy_can_withhold_one(device, tmp_path):
    (record := tmp_path / "device.record").touch(0o644)
    words = ("platform", "provision", "-o", record, "--engine", "numpy")
    assert device.report(*words)["device"] == Home(device.home).device
    assert record.stat().st_mode & 0o777 == 0o600
    record.unlink()
    edit_policy(device.home, "\n[this_device]", '\n[this_device]\nplatforms = ["process"]\n')
    assert "uses the platform optee" in device.refusal(3, *words)
    assert not record.exists()


def check_port(source):
    words = [sys.executable, ROOT / "scripts/check_port.py", source, "-lcrypto", "-l:libzstd.so.1", "-O0"]
    return subprocess.run(words, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.skipif(
    not (Path("/usr/include/openssl/kdf.h").exists() and ctypes.util.find_library("zstd")),
    reason="it needs OpenSSL's headers and zstd's library",
)
@pytest.mark.parametrize(
    "old, new, status, words",
    [
        ("", "", 0, "vectors pass"),
        ("return valid;", "return true;", 1, "signature-of-another-body: call 1, open"),
        ("data, (int)size) &&", "data, (int)(size == 48 ? 32 : size)) &&", 1, "sealing-whole-blocks: call 4"),
        ("bool grt_sha256(", "bool other(", 2, "grt_sha256"),
    ],
    ids=["honest", "any signature", "three blocks", "missing"],
)
def test_the_script_passes_right_libraries_and_names_what_is_wrong(tmp_path, old, new, status, words):
    (source := tmp_path / "libraries.c").write_text(LIBRARIES.read_text().replace(old, new))
    result = check_port(source)
    assert result.returncode == status
    assert words in result.stdout + result.stderr
