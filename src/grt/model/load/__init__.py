"""Reads an ONNX file into plain Python objects, without copying its weights."""
