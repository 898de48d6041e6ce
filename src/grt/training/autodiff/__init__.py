"""Differentiates a flattened model, and writes its gradients as more ONNX operators in the same graph.

A training step is therefore recorded and replayed like any other model. Start at `backward`, which applies
the rules in the modules that it lists, and the forms in `training_forms`. They are written with `Symbol`.
"""
