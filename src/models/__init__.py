"""The benchmark networks, as ONNX."""
