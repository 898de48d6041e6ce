"""Differentiates a flattened model, and writes its gradients as more ONNX operators in the same graph.

A training step is therefore recorded and replayed like any other model. Start at `backward`, which applies
the rules in `gradients`, `convolution_gradients` and `batch_norm`. They are written with `symbols.Symbol`.
"""
