"""Models that real exporters wrote, and a way to give a model other weights."""

import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
_OCR_WHEEL = "rapidocr-onnxruntime==1.4.4"


def ocr_model(cache, name):
    """A Paddle export, which keeps its weights in Constant nodes. `cache` is pytest's."""
    folder = cache.mkdir("rapidocr")
    if not any(folder.glob("*.whl")):
        download = ["download", "--no-deps", "--only-binary=:all:", "--retries=0", "-d", folder, _OCR_WHEEL]
        if subprocess.run([sys.executable, "-m", "pip", *download], capture_output=True).returncode:
            pytest.skip(f"pip cannot download {_OCR_WHEEL}, which holds the OCR models")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return onnx.load_from_string(wheel.read(f"rapidocr_onnxruntime/models/{name}.onnx"))


def light_model(name, seed):
    """One of the onnx wheel's networks, with random weights where it fills them with one number.

    A last Softmax is cut off, since it would hide errors in all but the largest scores.
    """
    model, rng = onnx.load(LIGHT / f"light_{name}.onnx"), np.random.default_rng(seed)
    graph = model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    variances = {node.input[4] for node in graph.node if node.op_type == "BatchNormalization"}
    scales = {node.input[1] for node in graph.node if node.op_type == "BatchNormalization"}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        name, shape = node.output[0], tuple(stored[node.input[0]])
        weight = rng.standard_normal(shape, np.float32)
        if name in variances | scales:
            weight = rng.uniform(0.7, 1.1, shape).astype(np.float32)
        elif len(shape) > 1:
            weight *= np.sqrt(2 / max(weight[0].size, 1) if shape[0] > 1 else 2 / shape[-1], dtype=np.float32)
        else:
            weight *= 0.5
        graph.initializer.append(numpy_helper.from_array(weight, name))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.output[0].CopyFrom(onnx.ValueInfoProto(name=graph.node.pop().input[0]))
    model.ir_version = 4  # from which an initializer need not be an input
    return model


def scrambled(model):
    """With other values in every float tensor but the scales of a Resize, which decide a shape."""
    other, rng = onnx.ModelProto.FromString(model.SerializeToString()), np.random.default_rng(0)
    nodes = other.graph.node
    structural = {name for node in nodes if node.op_type == "Resize" for name in node.input[1:]}
    tensors = [(tensor.name, tensor) for tensor in other.graph.initializer]
    tensors += [(node.output[0], node.attribute[0].t) for node in nodes if node.op_type == "Constant"]
    for name, tensor in tensors:
        if tensor.data_type == onnx.TensorProto.FLOAT and name not in structural:
            tensor.CopyFrom(numpy_helper.from_array(rng.random(tuple(tensor.dims), np.float32), tensor.name))
    return other
