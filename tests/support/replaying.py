"""Replays a recording of `small_network` on a GPU in this process."""

import numpy as np

from grt.model import Model
from replayer.replay import Replayer

FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)}


def replay(recording, gpu, model, runs=1):
    player = Replayer(gpu, recording)

    def view(binding):
        return gpu.memory.view(binding.address, binding.size)

    for binding, weight in zip(recording.weights, Model.load(model).split().weights(), strict=True):
        view(binding)[:] = weight.tobytes()
    player.set_up()
    for _ in range(runs):
        view(recording.inputs[0])[:] = FEEDS["x"].tobytes()
        player.run()
    output = np.frombuffer(view(recording.outputs[0]), np.float32).reshape(1, 10).copy()
    player.tear_down()
    return {"y": output}
