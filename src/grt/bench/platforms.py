"""Checks that the secure world and the process TEE give the same bits.

It replays each benchmark network, and MiniLM over a range of lengths, from one recording on both platforms.
It prints its counts as JSON, and exits with status 1 if any output differs. Run it as:

  python -m grt.bench.platforms --driver mali
"""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

import grt_models
from gpushim.messages import DEFAULT_DRIVER
from grt.bench.environment import scratch_folder
from grt.bench.replay import NetworkUnavailable, model_and_feeds
from grt.errors import Error
from grt.home.folder import Home
from grt.model import Model
from grt.model.inputs import conform
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.tee.client import Tee
from grt.tensors.arrays import Array

_MINILM = "minilm-128"
_LENGTHS = (1, 2, 7, 16, 33, 100, 128)


def compare(networks: Sequence[str], driver: str) -> dict[str, dict[str, int]]:
    """Returns, for each network, how many runs were compared and how many of them differ."""
    results = {}
    with scratch_folder() as folder:
        home = Home(folder / "home")
        with RecordingProvider(home) as provider, Tee(home, platform="optee") as secure:
            for network in networks:
                path, feeds = model_and_feeds(network, folder / "model.onnx")
                varies = network == _MINILM
                ranges = {name: (1, range(1, max(_LENGTHS) + 1)) for name in feeds} if varies else {}
                split = Model.load(path).split(ranges)
                recording = provider.record(split.skeleton, RecordOptions(driver=driver)).data
                for tee in (provider.tee, secure):
                    tee.open(recording)
                    tee.load(split)
                inputs = [conform(each, split) for each in (_prefixes(feeds) if varies else [feeds] * 2)]
                differing = sum(_differ(provider.tee.run(each), secure.run(each)) for each in inputs)
                results[network] = {"runs": len(inputs), "different": differing}
    return results


def _prefixes(feeds: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
    for length in _LENGTHS:
        yield {name: np.ascontiguousarray(feed[:, :length]) for name, feed in feeds.items()}


def _differ(first: Mapping[str, Array], second: Mapping[str, Array]) -> bool:
    return any(
        (first[name].shape, first[name].tobytes()) != (value.shape, value.tobytes())
        for name, value in second.items()
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--driver", default=DEFAULT_DRIVER)
    try:
        results = compare((*grt_models.NAMES, _MINILM), parser.parse_args().driver)
    except (Error, NetworkUnavailable) as error:
        parser.error(str(error))
    print(json.dumps(results))
    return int(any(counts["different"] for counts in results.values()))


if __name__ == "__main__":
    sys.exit(main())
