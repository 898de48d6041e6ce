"""The command `grt demo --platform optee`: what a real secure world keeps from root in Linux.

It works in a temporary home. Every line that it prints is the outcome of something that it has just tried.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

import grt_models
from client_tee.protocol.commands import BusAccess, BusValue, Done, Unload
from gpuspec.registers import Reg
from grt.cli.output import ProgressDisplay, report, size_text
from grt.errors import GpuError, TrustError
from grt.home.folder import Home
from grt.inference.seal_weights import seal_split
from grt.model import Model
from grt.model.sealed_weights import open_model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.tee.client import Tee
from grt_trust.attestation.policy import load_policy
from replayer.verify import open_recording

_PEEKED = 16
_BUS_ERROR = "a bus error"
_STORY = """\
A recorder with no GPU recorded LeNet, and its {weights} of weights were sealed to this device.
QEMU booted TF-A, OP-TEE and Linux in {boot_seconds:.1f} s. The GPU is simulated.

  Root in Linux reads the GPU's id ....................... {id_before}
  Linux passes OP-TEE a recording with one bit changed ... {altered}
  Linux passes the real one, and the sealed weights ...... loaded in {load_seconds:.2f} s
  Root reads the GPU's id ................................ {id_locked}
  Root reads the weights in the GPU's memory ............. {weights_locked}
  OP-TEE replays an inference ............................ in {run_ms:.0f} ms, with the process TEE's bits
  The model is unloaded, and root reads there again ...... {weights_after}

Next: grt run MODEL.onnx --input in.npz -o out.npz --platform optee"""


def show_secure_world(as_json: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="grt-demo-") as folder, ProgressDisplay() as progress:
        facts = _try_everything(Path(folder), progress)
    guarded = (
        facts["id_locked"] == facts["weights_locked"] == _BUS_ERROR and facts["weights_after"] == "zeros"
    )
    if not (guarded and facts["same_bits"] and facts["altered"] == "refused"):
        raise GpuError(f"the secure world has not behaved as it must ({facts}); please report this")
    report(as_json, facts, _STORY.format(**facts))


def _try_everything(folder: Path, progress: ProgressDisplay) -> dict[str, object]:
    home = Home(folder / "home")
    started = time.perf_counter()
    with Tee(home, platform="optee") as secure:
        progress.stage("booting the secure world")
        facts: dict[str, object] = {"id_before": _read_id(secure)}
        facts["boot_seconds"] = time.perf_counter() - started

        progress.stage("sealing and recording LeNet")
        with RecordingProvider(home) as provider:
            network = Model.load(grt_models.build("mnist"))
            sealed = seal_split(provider.tee, network, network.split(), folder / "lenet.weights")
            split = open_model(folder / "lenet.weights").split()
            recording = provider.record(split.skeleton, RecordOptions()).data
            image = np.random.default_rng().standard_normal((1, 1, 28, 28), np.float32)
            provider.tee.open(recording)
            provider.tee.load(split)
            (expected,) = provider.tee.run([image]).values()
        facts["weights"] = size_text(sealed["weight_bytes"])
        address = open_recording(recording, load_policy(home.folder)).weights[0].address

        progress.stage("replaying in the secure world")
        altered = bytearray(recording)
        altered[len(altered) // 2] ^= 1
        try:
            secure.open(bytes(altered))
            facts["altered"] = "accepted"
        except TrustError:
            facts["altered"] = "refused"
        started = time.perf_counter()
        secure.open(recording)
        secure.load(split)
        facts["load_seconds"] = time.perf_counter() - started
        facts["id_locked"] = _read_id(secure)
        facts["weights_locked"] = _read_memory(secure, address)
        started = time.perf_counter()
        (output,) = secure.run([image]).values()
        facts["run_ms"] = 1000 * (time.perf_counter() - started)
        facts["same_bits"] = output.tobytes() == expected.tobytes()
        secure.invoke(Unload(), Done)
        facts["weights_after"] = _read_memory(secure, address)
    return facts


def _read_id(tee: Tee) -> str:
    value = _as_root(tee, BusAccess("read register", Reg.GPU_ID))
    return _BUS_ERROR if value is None else f"{value:#x}"


def _read_memory(tee: Tee, address: int) -> str:
    if _as_root(tee, BusAccess("read memory", address, _PEEKED)) is None:
        return _BUS_ERROR
    return tee.window[:_PEEKED].hex() if any(tee.window[:_PEEKED]) else "zeros"


def _as_root(tee: Tee, access: BusAccess) -> int | None:
    try:
        return tee.invoke(access, BusValue).value
    except TrustError:
        return None
