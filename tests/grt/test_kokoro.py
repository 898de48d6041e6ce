"""Kokoro, a published speech synthesiser whose output's length depends on its data. Set GRT_ALL_NETWORKS.

Its vocoder takes the phase of a spectrum in which many bins hold only rounding errors, so even onnxruntime
gives another waveform when its graph optimiser is on. The two parts of the model are therefore compared
apart: the spectrum, and then the waveform that onnxruntime makes of grt's spectrum.
"""

import os

import numpy as np
import onnx
import pytest

import grt
from support.networks import oracle

pytestmark = pytest.mark.skipif(not os.environ.get("GRT_ALL_NETWORKS"), reason="set GRT_ALL_NETWORKS=1")

HELLO_WORLD = [50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4]  # as its tokens for phonemes


@pytest.fixture(scope="module")
def kokoro():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return onnx.load(hub.hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    except OSError as error:
        pytest.skip(f"Kokoro cannot be downloaded: {error}")


def relative_error(have, want):
    assert have.shape == want.shape
    return np.linalg.norm(have - want) / np.linalg.norm(want)


def test_kokoro_matches_onnxruntime_at_any_length(kokoro):
    graph = kokoro.graph
    (transform,) = (node for node in graph.node if node.op_type == "STFT")
    spectrum = onnx.helper.make_tensor_value_info(transform.output[0], onnx.TensorProto.FLOAT, [None] * 4)
    graph.output.append(spectrum)
    whole = kokoro.SerializeToString()
    graph.output.pop()
    graph.node.remove(transform)
    graph.input.append(spectrum)
    vocoder = kokoro.SerializeToString()

    style = np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10
    with grt.Session(whole) as session:
        for length, speed in ((6, 1.0), (14, 1.0), (1, 1.0), (28, 1.3)):
            tokens = np.array([[0, *np.resize(HELLO_WORLD, length), 0]])
            feeds = {"input_ids": tokens, "style": style, "speed": np.array([speed], np.float32)}
            waveform, found = session.run(None, feeds)
            assert relative_error(found, oracle(whole, feeds)[spectrum.name]) < 1e-2
            assert (
                relative_error(waveform, oracle(vocoder, feeds | {spectrum.name: found})["waveform"]) < 1e-3
            )
