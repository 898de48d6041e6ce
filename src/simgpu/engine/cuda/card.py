"""The device. All that differs between a CUDA card and PyTorch's CPU is in `CudaCard`."""

import gc
import os
import warnings
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simgpu.engine import Kernel, Unavailable

_WAY_OUT = "use the cpu engine, or set GRT_CUDA_DEVICE=cpu to try the cuda engine's code without a card"


class Card:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._constants: dict[tuple[object, ...], Tensor] = {}

    def constant(self, array: NDArray[Any]) -> Tensor:
        """It is uploaded only once, since a graph cannot."""
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = torch.from_numpy(np.array(array)).to(self.device)
        return self._constants[key]

    def run_and_capture(self, run: Kernel) -> Kernel:
        """The result repeats what `run` does on the device, to the very same memory."""
        run()
        return run

    def wait(self) -> None:
        """Until the device is idle."""

    def free(self) -> None:
        self._constants.clear()


class CudaCard(Card):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._stream = torch.cuda.Stream(device)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def run_and_capture(self, run: Kernel) -> Kernel:
        """The libraries set themselves up for each thread and stream, which they cannot do in a capture."""
        self.wait()
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            run()
            self.wait()
            try:
                return self._capture(run)
            except RuntimeError as error:
                warnings.warn(f"a chain runs slowly, without a CUDA graph: {error}", stacklevel=1)
                return run

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def free(self) -> None:
        super().free()
        self.wait()
        torch.cuda.empty_cache()

    def _capture(self, run: Kernel) -> Kernel:
        # Graphs run in turn and leave nothing in their pool, so they share one, which ends with the last.
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        graph.capture_begin(other.pool() if other else None, capture_error_mode="thread_local")
        collecting = gc.isenabled()
        gc.disable()  # destroying an old graph would spoil the capture
        try:
            run()
        finally:
            if collecting:
                gc.enable()
            graph.capture_end()
        self._graphs.add(graph)
        replay: Kernel = graph.replay
        return replay


def find_card() -> Card:
    name = os.environ.get("GRT_CUDA_DEVICE", "").strip().lower() or "cuda"
    if name == "cpu":
        return Card(torch.device("cpu"))
    number = "0" if name == "cuda" else name.removeprefix("cuda:")
    if number == name or not (number.isascii() and number.isdigit()):
        raise Unavailable(f"GRT_CUDA_DEVICE={name!r} is no device; write it like cuda:0 or cpu, or unset it")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        cause = "finds no CUDA card" if torch.version.cuda else "was built without CUDA"
        raise Unavailable(f"the cuda engine cannot start: PyTorch {cause}; {_WAY_OUT}")
    if int(number) >= count:
        raise Unavailable(f"there is no card {name}; set GRT_CUDA_DEVICE to one up to cuda:{count - 1}")
    try:
        return CudaCard(torch.device("cuda", int(number)))
    except RuntimeError as error:
        raise Unavailable(f"the card cannot be used ({str(error).splitlines()[0]}); {_WAY_OUT}") from None
