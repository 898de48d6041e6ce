"""Supports the operators of onnxruntime's own that its quantiser and its optimisers write into a model.

The host rewrites each as operators that the GPU has, so the recorder and the skeleton know nothing of them.
"""
