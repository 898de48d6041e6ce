"""Zeroing a recording's inputs and outputs between requests."""

from types import SimpleNamespace

from client_tee.tensor_memory import InputsAndOutputs
from replayer.recording import TensorBinding


def test_each_place_is_zeroed_once_and_only_caches_are_sparse():
    keys, values, tokens, result = (TensorBinding(start, "int8", (64,)) for start in (0, 64, 128, 256))
    recording = SimpleNamespace(inputs=[tokens, keys, values], outputs=[keys, values, result, keys, values])
    calls = []
    memory = SimpleNamespace(zero=lambda address, size, sparse=False: calls.append((address, size, sparse)))
    InputsAndOutputs(recording, memory).zero()
    assert sorted(calls) == [(0, 128, True), (128, 64, False), (256, 64, False)]
