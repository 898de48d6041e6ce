"""Automatic differentiation that writes the gradients as ONNX operators."""
