"""Reads an ONNX model from a file, bytes or a `ModelProto`. This is the first step of any use of a model.

The result, an `OnnxGraph`, still has the model's open shapes, functions, branches and loops, which
`grt.model.flatten` resolves. Whatever is not a readable model raises InputError.
"""

import os
import stat
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import onnx
from google.protobuf.message import DecodeError

from gpustack.skeleton import OPSETS, SkeletonError
from grt.errors import InputError
from grt.model.load import protobuf_scan
from grt.model.load.functions import Functions
from grt.model.load.io import ValueInfo, read_value_info, text
from grt.model.load.nodes import Body, NodeReader, read_opsets
from grt.recordings.model_source import GGUF_MAGIC, SEALED_WEIGHTS_MAGIC, has_sealed_weights
from grt.tensors.arrays import Array


@runtime_checkable
class LazyModel(Protocol):
    """A model of any size, whose weights are read one at a time, when they are needed."""

    @property
    def proto(self) -> onnx.ModelProto:
        """The model, without the data of the initializers that `readers` has."""

    @property
    def readers(self) -> Mapping[str, Callable[[], Array]]:
        """Each returns an initializer's values, little-endian and in C order."""


ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto

MAX_FILE_SIZE = 2 << 30  # protobuf's own limit

# The first bytes of files that are often given by mistake, and what to tell the user.
_OTHER_FILES = {
    b"GRT-REC\n": "a recording; use `grt replay FILE --model MODEL`, or Session(MODEL, recording=FILE)",
    SEALED_WEIGHTS_MAGIC: "a file of sealed weights; give its path, and not its bytes",
    GGUF_MAGIC: "a language model in GGUF; give it to `grt generate`, `grt seal model` or `grt zoo`",
    b"PK\x03\x04": "a zip file, such as an .npz or a PyTorch checkpoint; export the model as ONNX",
    b"\x93NUMPY": "an array; check the order of the files",
}


class Metadata(NamedTuple):
    """A model's description of itself, under onnxruntime's field names. It never leaves the device."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class OnnxGraph(NamedTuple):
    """A model as it was read, before its input shapes are fixed."""

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    body: Body
    functions: Functions
    reader: NodeReader
    obstacles: list[str]  # a message for each input or output whose type is not supported
    metadata: Metadata
    # What protobuf parsed. The graph may have been taken out of the model, and the weights out of the graph.
    model_proto: onnx.ModelProto
    graph_proto: onnx.GraphProto

    def opset(self) -> int:
        """Returns the model's ONNX opset, or the newest if it has none, as when it only calls functions."""
        return self.reader.opset if "" in self.reader.opsets else OPSETS[-1]


_Initializers = Iterable[tuple[onnx.TensorProto, memoryview | None]]


def read_graph(source: ModelSource | LazyModel) -> OnnxGraph:
    """Reads a model. It checks the structure, but not yet whether the operators are supported."""
    if isinstance(source, onnx.ModelProto):
        return _convert("the model", source, source.graph, (), None)
    if isinstance(source, LazyModel):
        graph = read_graph(source.proto)
        stored = graph.body.constants
        stored |= {name: stored[name]._replace(read=read) for name, read in source.readers.items()}
        return graph
    if isinstance(source, bytes):
        return _parse("the model", source, None)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    refuse_sealed_weights(source)
    title = repr(os.fspath(source))
    return _parse(title, _read_file(title, Path(source)), Path(source).absolute())


def refuse_sealed_weights(source: ModelSource, purpose: str = "anything else") -> None:
    """Refuses a file of sealed weights where the host needs the plain ones."""
    if has_sealed_weights(source):
        raise InputError(
            f"{os.fspath(source)!r} has sealed weights, which only the TEE can open, so it can only be "
            f"recorded and run; give the ONNX model for {purpose}"
        )


def _read_file(title: str, path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise InputError(f"{title} is {kind}; give the path of an .onnx file")
        if status.st_size > MAX_FILE_SIZE:
            raise InputError(f"{title} is over ONNX's limit of 2 GiB; save its weights as external data")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the model {title}: {error.strerror}") from None
    except ValueError:
        raise InputError(f"{title} is not a valid path") from None


def _parse(title: str, data: bytes, path: Path | None) -> OnnxGraph:
    """Parses a serialized model. `title` names it in errors, and `path` is its file, if it has one."""
    if not data:
        raise InputError(f"{title} is empty; export or download it again")
    for magic, kind in _OTHER_FILES.items():
        if data.startswith(magic):
            raise InputError(f"{title} is not an ONNX model, but {kind}")
    try:
        scanned = protobuf_scan.scan_model(memoryview(data))
        model = onnx.ModelProto.FromString(scanned.model)
        graph = onnx.GraphProto.FromString(scanned.graph)
        initializers = [(onnx.TensorProto.FromString(header), raw) for header, raw in scanned.initializers]
    except DecodeError:
        raise InputError(
            f"{title} is not an ONNX model, or is damaged; export or download it again"
        ) from None
    return _convert(title, model, graph, initializers, path)


def _convert(
    title: str, model: onnx.ModelProto, graph: onnx.GraphProto, initializers: _Initializers, path: Path | None
) -> OnnxGraph:
    """Builds the `OnnxGraph`. `initializers` are those that the scan took out of `graph`."""
    if not graph.output or not model.opset_import:
        problem = "imports no opset" if graph.output else "has no outputs"
        raise InputError(f"{title} is not a complete ONNX model: it {problem}")
    reader = NodeReader(read_opsets(model.opset_import), path)
    try:
        body = reader.graph(graph, initializers)
        functions = Functions(model.functions, reader)
    except SkeletonError as error:
        raise InputError(f"cannot use {title}: {error}") from None
    inputs = tuple(info for info in map(read_value_info, graph.input) if info.name not in body.constants)
    outputs = tuple(map(read_value_info, graph.output))
    obstacles = [_unsupported_type("input", info) for info in inputs if not info.supported]
    obstacles += [
        _unsupported_type("output", info)
        for info in outputs
        if not info.supported and info.dtype != "undefined"
    ]
    return OnnxGraph(
        inputs, outputs, body, functions, reader, obstacles, _metadata(model, graph), model, graph
    )


def _metadata(model: onnx.ModelProto, graph: onnx.GraphProto) -> Metadata:
    return Metadata(
        text(model.producer_name),
        text(graph.name),
        text(model.domain),
        text(model.doc_string),
        text(graph.doc_string),
        model.model_version,
        {text(entry.key): text(entry.value) for entry in model.metadata_props},
    )


def _unsupported_type(role: str, info: ValueInfo) -> str:
    return (
        f"{role} {info.name!r} is of type {info.dtype}, which is not supported; "
        "export the model with plain tensors of float16, bfloat16, float32, float64, integers or bool"
    )
