"""Fuzzes one of the parsers that face an untrusted party, and all that follows it, with atheris.

pip install atheris
python scripts/fuzz.py recording|from-cloud|from-device [libFuzzer's options, like -max_total_time=600]
"""

import random
import sys
import tempfile
from pathlib import Path

import atheris
import msgspec

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
with atheris.instrument_imports(include=["replayer", "gpushim", "gpuspec", "cloud_recorder", "drivershim"]):
    from support import hostile


def from_cloud(data: bytes) -> None:
    """Gives a device one uncompressed message from a recorder."""
    hostile.obey_cloud(b"\0" + data)


def from_device(data: bytes) -> None:
    """Gives a worker a device's messages: the elements of `data` if it is an array, or else all of it."""
    try:
        script = msgspec.msgpack.decode(data, type=list[msgspec.Raw])
    except (ValueError, RecursionError):
        script = []
    hostile.obey_device(*(b"\0" + bytes(message) for message in script or [data]))


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Alters the structure half of the time, to get past the parser, and otherwise the bytes, to test it."""
    rng = random.Random(seed)
    if rng.random() < 0.5:
        try:
            return hostile.altered(data, rng, rng.randint(1, 3))[:max_size]
        except (ValueError, TypeError, LookupError, RecursionError, OverflowError):
            pass  # it is not msgpack any more
    return atheris.Mutate(data, max_size)


def main() -> None:
    device_script = [msgspec.Raw(message[1:]) for message in hostile.honest_device_messages()]
    targets = {
        "recording": (hostile.replay_body, hostile.honest_recording()),
        "from-cloud": (from_cloud, hostile.honest_batch()[1:]),
        "from-device": (from_device, msgspec.msgpack.encode(device_script)),
    }
    if len(sys.argv) < 2 or sys.argv[1] not in targets:
        sys.exit(__doc__)
    target, seed = targets[sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus:
        Path(corpus, "honest").write_bytes(seed)
        options = [corpus, f"-max_len={2 * len(seed)}", "-timeout=60", *sys.argv[2:]]
        atheris.Setup([sys.argv[0], *options], target, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
