"""Lets a `Session` stand in for `onnxruntime.InferenceSession`. It imports onnxruntime only on demand."""
