"""Defines `Generator`, which runs a language model's two stages in a TEE, on tokens in the clear."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

from gpuspec.shaders import ITEM_SIZES, Shape
from grt.inference.progress import SILENT, ProgressListener
from grt.model import Model
from grt.sealed.plaintext import stages_of
from grt.sealed.prompts import records_for
from grt.sealed.sampling import Sampling
from grt.tee.client import Tee, io_map
from grt.tensors.arrays import Array

_CACHES = ("key.", "value.")  # No token reads a place in these that its own request has not written.


class Generator:
    """A model from `grt_models.language`. Have a TEE open a recording of its `split`, and then `load` it."""

    def __init__(self, model: Model) -> None:
        self._stages = stages_of(model, {})
        self.split = model.split(entries=[stage.results for stage in self._stages])
        self._shapes = {info.name: cast(Shape, info.shape) for info in self.split.inputs}
        self.context = self._shapes["key.0"][1]
        self.kernel_seconds = 0.0  # that the GPU has computed for so far
        self.ending = ""  # why the last answer ended: "stop", "length" or "context"

    def load(self, tee: Tee, progress: ProgressListener = SILENT) -> None:
        """Streams the weights into the TEE."""
        self._tee = tee
        io_maps = [
            io_map(self.split, stage.inputs, [*stage.outputs, *filter(None, [stage.until])], stage.state)
            for stage in self._stages
        ]
        tee.load(self.split, io_maps, progress.loaded)

    def warm_up(self) -> None:
        """Runs each stage twice, after which the GPU has decoded its jobs and touched its memory."""
        for _ in range(2):
            list(self.generate([0], 1))

    def reset(self) -> None:
        """Forgets the last request."""
        offset = 0
        for info in self.split.inputs:
            if info.name not in self._stages[0].inputs:
                size = math.prod(self._shapes[info.name]) * ITEM_SIZES[info.dtype]
                if not info.name.startswith(_CACHES):
                    self._tee.zero_state(offset, size)
                offset += size

    def generate(
        self, prompt: Sequence[int], max_new_tokens: int, sampling: Sampling | None = None
    ) -> Iterator[int]:
        """Yields the answer's tokens, with any end token. `ending` is set before the last is yielded."""
        prefill, decode = self._stages
        records = records_for(self._shapes, prompt, max_new_tokens, sampling)
        self.reset()
        self.ending = ""
        for record in records:
            self._run(0, [record[name] for name in prefill.inputs])
        while not self.ending:
            outputs = self._run(1, [])
            self.ending = ("", *decode.endings)[outputs["ending"][0]]
            yield int(outputs["token"][0])

    def _run(self, stage: int, inputs: Sequence[Array]) -> dict[str, Array]:
        outputs = self._tee.run(inputs, entry=stage)
        self.kernel_seconds += self._tee.kernel_seconds
        return outputs
