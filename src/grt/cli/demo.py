"""The command `grt demo`, a first tour that needs no files and leaves the user's home alone.

In a temporary home, it records LeNet in every mode with a local recorder. It then stops the recorder, replays
the last recording in the TEE, and checks the output against ONNX's reference implementation.
"""

import tempfile
from pathlib import Path

from gpushim.modes import MODES
from grt import engine_build
from grt.cli import options
from grt.cli.output import ProgressDisplay, emit, print_table, report, size_text
from grt.errors import GpuError
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording, RecordOptions
from grt.recordings.remote.link import PRESETS
from grt.tee.platforms import DEFAULT_PLATFORM, choose_platform

_TOLERANCE = 1e-4
_IMAGE_SHAPE = (1, 1, 28, 28)


def demo(platform: options.Platform = DEFAULT_PLATFORM, as_json: options.Json = False) -> None:
    """Record and replay a small network on this machine, and show what each mode costs.

    With `--platform optee`, show instead what a real secure world keeps from root in Linux.
    """
    if choose_platform(platform) == "optee":
        from grt.cli.demo_optee import show_secure_world

        show_secure_world(as_json)
        return
    with tempfile.TemporaryDirectory(prefix="grt-demo-") as folder, ProgressDisplay() as progress:
        recordings, error = _record_and_replay(Home(Path(folder, "home")), progress)
    if not error <= _TOLERANCE:  # a NaN fails too
        raise GpuError(f"the replay's output is off by {error:.1e} from ONNX's reference; please report this")
    reports = {mode: recording.report for mode, recording in recordings.items()}
    if as_json:
        report(as_json, {"modes": reports, "relative_error": error}, "")
        return

    link = PRESETS["cellular"]
    rows = []
    for mode, stats in reports.items():
        transfer_seconds = 8 * (stats["bytes_sent"] + stats["bytes_received"]) / link.bits_per_second
        estimate = stats["seconds"] + stats["blocking_round_trips"] * link.rtt + transfer_seconds
        trips = str(stats["blocking_round_trips"])
        synced = size_text(stats["memory_sync_bytes"])
        rows.append((mode, trips, synced, f"{stats['seconds']:.2f} s", f"{estimate:.1f} s"))
    emit(
        f"A recorder with no GPU ran its driver on a simulated {stats['sku']} in a simulated TEE, and\n"
        f"recorded LeNet ({stats['jobs']} jobs) in each mode, without seeing its weights:\n"
    )
    print_table(("mode", "round trips", "memory sync", "on loopback", "on cellular (estimate)"), rows)
    emit(
        "\nWith the recorder gone, the TEE replayed the last recording on the real weights and an input.\n"
        f"Its output matches ONNX's reference implementation (relative error {error:.1e}).\n\n"
        "Next: grt run MODEL.onnx --input in.npz -o out.npz"
    )


def _record_and_replay(home: Home, progress: ProgressDisplay) -> tuple[dict[str, Recording], float]:
    """Returns a recording for each mode, and the relative error of the last one's replay."""
    # The cpu engine takes far longer to compile than it could save on so small a network.
    engine = engine_build.named_by_environment() or "numpy"
    with RecordingProvider(home, engine=engine) as provider:
        provider.recorder.warm_up()  # It builds its driver during the slow imports and the work below.
        import numpy as np
        from onnx.reference import ReferenceEvaluator

        import grt_models
        from grt.model import Model

        network = grt_models.build("mnist")
        split = Model.load(network).split()
        (model_input,) = split.inputs
        image = np.random.default_rng().standard_normal(_IMAGE_SHAPE, np.float32)
        (reference,) = ReferenceEvaluator(network).run(None, {model_input.name: image})
        progress.stage("building the driver")
        provider.record(split.skeleton, RecordOptions("mds"))  # warms up the history of predictions
        recordings = {}
        for mode in MODES:
            progress.stage(f"recording in mode {mode}")
            recordings[mode] = provider.record(split.skeleton, RecordOptions(mode))
        provider.recorder.close()
        provider.tee.open(recordings[mode].data)
        provider.tee.load(split)
        (output,) = provider.tee.run([image]).values()
    return recordings, float(np.abs(output - reference).max() / np.abs(reference).max())
