"""Under `ulimit`, a command works within the limit, or names it and the way out."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from support.commands import GRT, Device
from support.networks import assert_same_outputs, graph_model, oracle, small_network


class LimitedDevice(Device):
    def __init__(self, folder, limit):
        super().__init__(folder)
        self.program = ("bash", "-c", f'ulimit {limit} && exec "$@"', "bash", *GRT)


def save_wide_model(folder, mib):
    """Its one input has this many MiB, and its file is tiny."""
    x = np.broadcast_to(np.float32(0), (mib, 1 << 18))
    onnx.save(graph_model([make_node("ReduceSum", ["x"], ["y"])], {"x": x}), folder / "model.onnx")


@pytest.mark.parametrize("limit", ["-v 6000000", "-v 3000000 -d 2500000", "-f 10000"])
def test_a_small_model_records_and_replays(tmp_path, limit):
    model, feeds = small_network(0), {"x": np.random.default_rng(0).standard_normal((1, 3, 16, 16), "f4")}
    onnx.save(model, tmp_path / "model.onnx")
    outputs = LimitedDevice(tmp_path, limit).outputs("run", "model.onnx", feeds=feeds)
    assert_same_outputs(outputs, oracle(model, feeds))


def test_tensors_larger_than_the_largest_file_cross_a_smaller_window(tmp_path):
    save_wide_model(tmp_path, 11)
    Device(tmp_path).run("record", "model.onnx", "-o", "model.grt")
    x = np.random.default_rng(0).integers(-3, 4, (11, 1 << 18)).astype("f4")
    replay = ("replay", "model.grt", "--model", "model.onnx")
    assert LimitedDevice(tmp_path, "-f 5000").outputs(*replay, feeds={"x": x})["y"] == x.sum()


@pytest.mark.parametrize(
    ("limit", "mib", "variables", "named"),
    [
        (
            "-f 10000",
            11,
            {},
            "recorder cannot mirror that much under the limit of 9.8 MiB on the size of a file",
        ),
        (
            "-v 3000000",
            1,
            {"GRT_SECURE_MEMORY": "3GiB"},
            "3072 MiB of secure memory do not fit under the limit",
        ),
        ("-v 300000", 1, {}, "on address space (`ulimit -v`) is too low for grt; raise it to at least"),
        ("-f 10", 1, {}, "the limit of 10.0 KiB on the size of a file"),
        ("-f 0", 1, {}, "the limit of 0 bytes on the size of a file"),
        ("-f 100", 1, {}, "on the size of a file (`ulimit -f`) is too low for grt; raise it to at least"),
    ],
)
def test_a_limit_that_is_too_low_is_named(tmp_path, limit, mib, variables, named):
    save_wide_model(tmp_path, mib)
    assert named in LimitedDevice(tmp_path, limit).refusal(2, "record", "model.onnx", "-o", "r", **variables)


def test_memory_that_runs_out_in_the_middle_of_a_command_is_explained(tmp_path):
    with (tmp_path / "large.onnx").open("wb") as file:
        file.truncate(1 << 30)
    refusal = LimitedDevice(tmp_path, "-d 530000").refusal(2, "check", "large.onnx")
    assert (
        refusal == "grt: memory ran out under the limit of 517.6 MiB on data (`ulimit -d`); raise the limit"
    )
