"""Finds and drives the PyTorch device that the cuda engine runs on, and classifies that device's errors.

The device, called the card, is normally a CUDA GPU. It can also be PyTorch's CPU device, for tests on a
machine without one. All that differs between the two is in `CudaCard`.
"""

import contextlib
import gc
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simgpu.engine import EngineFailure, EngineUnavailable, Kernel

_ADVICE = "use the cpu engine, or set GRT_CUDA_DEVICE=cpu to try the cuda engine's code without a card"

# PyTorch has no types for the errors of cuBLAS, cuDNN and its allocator for the host.
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC(ATION)?_FAILED")
_LIBRARY_ERROR = re.compile(r"CUDA (\w+ )?error|CU[A-Z]+_STATUS_|cuDNN|unable to find an engine")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_NO_MEMORY.search(str(error)))


def is_card_failure(error: Exception) -> bool:
    """Returns whether the card has failed, as opposed to PyTorch refusing an operation's types or shapes."""
    reported = isinstance(error, torch.AcceleratorError) or bool(_LIBRARY_ERROR.search(str(error)))
    return reported or is_out_of_memory(error)


def first_line(error: Exception) -> str:
    """Returns the first line of the error's message, or the name of its class if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def card_failures() -> Iterator[None]:
    """Turns PyTorch's errors into `EngineFailure`.

    Use it around work that PyTorch has no reason to refuse, so that any error is the card's.
    """
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise EngineFailure(
                "the cuda engine ran out of memory; end other programs that use the card, "
                "use smaller inputs, or use the cpu engine"
            ) from error
        raise EngineFailure(
            f"the CUDA card failed ({first_line(error)}); check the card and its driver, and then "
            "run the command again or open a new session, or use the cpu engine"
        ) from error


class Card:
    """A PyTorch device that has no graphs and runs synchronously, as the CPU does."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._constants: dict[tuple[object, ...], Tensor] = {}

    def constant(self, array: NDArray[Any]) -> Tensor:
        """Returns the array on the device. It is uploaded once and kept, since a graph cannot upload."""
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = torch.from_numpy(np.array(array)).to(self.device)
        return self._constants[key]

    def run_and_capture(self, run: Kernel) -> Kernel:
        """Calls `run`, and returns a kernel that repeats its work on the device, on the same memory."""
        run()
        return run

    def wait(self) -> None:
        """Blocks until the device is idle."""

    def free(self) -> None:
        """Releases the constants, and any graphs, that are kept on the device."""
        self._constants.clear()


class CudaCard(Card):
    """An NVIDIA card, on which work is captured as CUDA graphs."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._stream = torch.cuda.Stream(device)
        # Destroying a graph frees the cuBLAS workspace of its stream, which the stream's other graphs still
        # use (pytorch#193402). Streams come from a pool of 32, so one for each graph would not prevent that.
        # Instead every graph, even one whose capture failed, lives until `free` ends them all.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._first_captured: torch.cuda.CUDAGraph | None = None

    def run_and_capture(self, run: Kernel) -> Kernel:
        """Calls `run`, and then captures it as a graph. If the capture fails, it warns and returns `run`.

        The first call lets cuBLAS and cuDNN set themselves up for this thread and stream, which they cannot
        do in a capture.
        """
        self.wait()
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            run()
            self.wait()
            try:
                return self._capture(run)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                self.wait()  # this raises if the card has failed, and not if only the capture did
                warnings.warn(f"a chain runs slowly, without a CUDA graph: {error}", stacklevel=1)
                return run

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def free(self) -> None:
        super().free()
        self.wait()
        self._graphs.clear()
        self._first_captured = None
        torch.cuda.empty_cache()

    def _capture(self, run: Kernel) -> Kernel:
        # Graphs run one at a time and leave nothing in their memory pool, so they can share one.
        # It is freed with the last of them.
        graph = torch.cuda.CUDAGraph()
        earlier = self._first_captured
        self._graphs.append(graph)
        graph.capture_begin(earlier.pool() if earlier else None, capture_error_mode="thread_local")
        collecting = gc.isenabled()
        gc.disable()  # destroying an old graph would invalidate the capture
        try:
            run()
        finally:
            if collecting:
                gc.enable()
            graph.capture_end()
        self._first_captured = earlier or graph
        replay: Kernel = graph.replay
        return replay


def find_card() -> Card:
    """Returns the device that $GRT_CUDA_DEVICE names, by default card 0, or raises `EngineUnavailable`."""
    name = os.environ.get("GRT_CUDA_DEVICE", "").strip().lower() or "cuda"
    if name == "cpu":
        return Card(torch.device("cpu"))
    number = "0" if name == "cuda" else name.removeprefix("cuda:")
    if number == name or not (number.isascii() and number.isdigit()):
        raise EngineUnavailable(f"GRT_CUDA_DEVICE must be cpu, cuda or a card such as cuda:0, not {name!r}")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        cause = "finds no CUDA card" if torch.version.cuda else "was built without CUDA"
        raise EngineUnavailable(f"the cuda engine cannot start: PyTorch {cause}; {_ADVICE}")
    if int(number) >= count:
        raise EngineUnavailable(
            f"there is no card {name}; set GRT_CUDA_DEVICE to a card from cuda:0 to cuda:{count - 1}"
        )
    try:
        return CudaCard(torch.device("cuda", int(number)))
    except RuntimeError as error:
        raise EngineUnavailable(f"the card cannot be used ({first_line(error)}); {_ADVICE}") from None
