"""`grt demo`."""

import tempfile
from pathlib import Path

from gpushim.modes import MODES
from grt.cli import options
from grt.cli.output import ProgressDisplay, emit, print_table, report, size_text
from grt.errors import GpuError
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording, RecordOptions
from grt.recordings.remote.link_emulator import PRESETS

_TOLERANCE = 1e-4
_IMAGE_SHAPE = (1, 1, 28, 28)


def demo(as_json: options.Json = False) -> None:
    """Record and replay a small network on this machine, and show what each mode costs."""
    with tempfile.TemporaryDirectory(prefix="grt-demo-") as folder, ProgressDisplay() as progress:
        recordings, error = _record_and_replay(Home(Path(folder, "home")), progress)
    if not error <= _TOLERANCE:
        raise GpuError(f"the replay's output is off by {error:.1e} from ONNX's reference; please report this")
    reports = {mode: recording.report for mode, recording in recordings.items()}
    if as_json:
        report(as_json, {"modes": reports, "relative_error": error}, "")
        return

    link = PRESETS["cellular"]
    rows = []
    for mode, facts in reports.items():
        traffic = 8 * (facts["bytes_sent"] + facts["bytes_received"]) / link.bits_per_second
        estimate = facts["seconds"] + facts["blocking_round_trips"] * link.rtt + traffic
        trips, synced = str(facts["blocking_round_trips"]), size_text(facts["memory_sync_bytes"])
        rows.append((mode, trips, synced, f"{facts['seconds']:.2f} s", f"{estimate:.1f} s"))
    emit(
        f"A recorder with no GPU ran its driver on a simulated {facts['sku']} in a simulated TEE, and\n"
        f"recorded LeNet ({facts['jobs']} jobs) in each mode, without seeing its weights:\n"
    )
    print_table(("mode", "round trips", "memory sync", "on loopback", "on cellular (estimate)"), rows)
    emit(
        "\nWith the recorder gone, the TEE replayed the last recording on the real weights and an input.\n"
        f"Its output matches ONNX's reference implementation (relative error {error:.1e}).\n\n"
        "Next: grt run MODEL.onnx --input in.npz -o out.npz"
    )


def _record_and_replay(home: Home, progress: ProgressDisplay) -> tuple[dict[str, Recording], float]:
    with RecordingProvider(home) as device:
        device.recorder.warm_up()
        import numpy as np
        from onnx.reference import ReferenceEvaluator

        import grt_models
        from grt.model import Model

        network = grt_models.build("mnist")
        split = Model.load(network).split()
        progress.stage("building the driver")
        device.record(split.skeleton, RecordOptions("mds"))  # teaches the history
        recordings = {}
        for mode in MODES:
            progress.stage(f"recording in mode {mode}")
            recordings[mode] = device.record(split.skeleton, RecordOptions(mode))
        device.recorder.close()
        device.tee.open(recordings[mode].data)
        device.tee.load(split)
        (port,) = split.inputs
        image = np.random.default_rng().standard_normal(_IMAGE_SHAPE, np.float32)
        (output,) = device.tee.run([image]).values()
    (reference,) = ReferenceEvaluator(network).run(None, {port.name: image})
    return recordings, float(np.abs(output - reference).max() / np.abs(reference).max())
