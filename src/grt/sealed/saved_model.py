"""Works out, from a trained model or an adapter as its receiver saved it, the hash that the TEE signed.

The TEE knows no ONNX. It hashes the trained weights and then the template, which is the model without them.
"""

import hashlib
import json
import math
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from grt.errors import InputError
from grt.files import read_file
from grt.training.parameters import filled
from grt.training.peft_adapter import CONFIG_FILE, WEIGHTS_FILE, PeftAdapter, load_tensors
from grt_trust.jobs import documents
from grt_trust.os.text import decode_text

_MAX_FILE_SIZE = 2 << 30  # protobuf's limit


def model_hash(model: onnx.ModelProto, weight_count: int) -> str:
    """Returns the hash of a model with so many trained weights. Raises ValueError if it has no such ones."""
    template, digest = onnx.ModelProto(), hashlib.sha256()
    template.CopyFrom(model)
    for tensor in template.graph.initializer:
        if weight_count <= 0:
            break
        if len(weights := tensor.raw_data) != 4 * math.prod(tensor.dims):
            raise ValueError("its weights do not fit their shapes")
        digest.update(weights)
        weight_count -= len(weights) // 4
        tensor.ClearField("raw_data")
    if weight_count:
        raise ValueError("it has another number of weights")
    digest.update(template.SerializeToString())
    return digest.hexdigest()


def load_model(path: Path) -> onnx.ModelProto:
    """Reads an ONNX file, and no external data. Raises ValueError if it is not one."""
    try:
        return onnx.ModelProto.FromString(read_file(path, _MAX_FILE_SIZE, "trained model"))
    except DecodeError:
        raise ValueError("it is not an ONNX model") from None


def load_adapter(folder: Path, template: bytes) -> onnx.ModelProto:
    """Returns the trained model that gives exactly the folder's two files. Raises ValueError if none does."""
    tensors = load_tensors(read_file(folder / WEIGHTS_FILE, _MAX_FILE_SIZE, "adapter"))
    config = json.loads(decode_text(read_file(folder / CONFIG_FILE, documents.MAX_SIZE, "adapter")))
    slots = filled(template, np.empty(0, np.float32)).graph.initializer
    shapes = {name: tensor.shape for name, tensor in tensors.items() if tensor.dtype == np.float32}
    if len(shapes) != len(tensors) or shapes != {slot.name: tuple(slot.dims) for slot in slots}:
        raise ValueError("it has other tensors")
    model = filled(template, np.concatenate([tensors[slot.name].ravel() for slot in slots]))
    try:
        expected = PeftAdapter(model).config()
    except InputError:
        raise ValueError("the receipt's template is no adapter's") from None
    if config != expected:
        raise ValueError(f"its {CONFIG_FILE} differs")
    return model
