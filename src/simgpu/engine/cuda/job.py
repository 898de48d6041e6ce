"""Runs one GPU job, a shader on its buffers, for the cuda engine.

The job uploads the memory that it needs to the card's mirror, runs the main op and the epilogue there, and
marks what it wrote. `chain` uses the same jobs to build a CUDA graph.
"""

from collections.abc import Callable, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from gpuspec.address_ranges import Range, Ranges
from gpuspec.shaders import Convolution, Indexing, Instruction, MatrixProduct, Scatter, Shader, View
from simgpu.engine import JobBuffer, byte_range, describe_fallback
from simgpu.engine.cuda import views
from simgpu.engine.cuda.card import Card, card_failures, first_line, is_card_failure
from simgpu.engine.cuda.elementwise import evaluate
from simgpu.engine.cuda.indexing import set_in_place
from simgpu.engine.cuda.main_ops import run_main_op
from simgpu.engine.cuda.memory_mirror import DerivedTensor, Mirror, on_host
from simgpu.engine.cuda.products import unpack_filters
from simgpu.engine.cuda.values import CudaValue, require
from simgpu.engine.reference import bind

_REFUSALS = (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError)


class CudaJob:
    """A kernel that runs one shader on the card.

    If PyTorch refuses the shader, the numpy engine runs it or faults, and `report` is called with the reason.
    A refusal never depends on the data, so only the first run can meet one. Later errors are the card's.

    `needed` and `written` are the addresses that must be current on the card before a run, and those that it
    changes. `filters` caches the unpacked filters of a convolution or a packed product.
    """

    def __init__(
        self,
        shader: Shader,
        buffers: Sequence[JobBuffer],
        card: Card,
        mirror: Mirror,
        report: Callable[[str], object],
    ) -> None:
        self.refusal: Exception | None = None  # why PyTorch cannot run it
        self._accepted = False
        self._report = report
        self._shader = shader
        self._buffers = buffers
        self._card = card
        self._mirror = mirror
        read = [view for view in (*shader.operands, *shader.inputs) if 0 not in view.shape]
        flags = shader.operands[2:3] if isinstance(shader.main_op, Indexing) else ()
        self._targets = [view for view in (shader.output, *flags) if 0 not in view.shape]
        self._unmirrored: list[int] = []  # buffers without an address are transferred at every run
        self._copies: dict[int, Tensor] = {}
        for number in {view.buffer for view in (*read, *self._targets)}:
            data, address = buffers[number]
            if address is None:
                self._unmirrored.append(number)
            else:
                mirror.place(address, data)

        sources = Ranges(map(self._range, read))
        self.written = Ranges(map(self._range, self._targets))
        empty = 0 in shader.output.shape
        # If the output overlaps no operand or input, the result needs no temporary copy.
        self._writes_directly = not (
            empty or self._unmirrored or sources.overlaps(*self._range(shader.output))
        )
        self._sets_in_place = not (empty or self._unmirrored) and self._is_update_of_own_data()
        # A target with gaps must be uploaded too, since its whole range will count as written.
        with_gaps = [self._range(view) for view in self._targets if not views.is_dense(view)]
        self.needed = Ranges([*sources, *with_gaps])
        self.filters: DerivedTensor | None = None
        main_op = shader.main_op
        has_filters = isinstance(main_op, Convolution) or (
            isinstance(main_op, MatrixProduct) and main_op.packed
        )
        if has_filters and len(shader.operands) == 2 and not self._unmirrored:
            images, filters = shader.operands
            # The recipe leaves out what the filters do not depend on, so that all sizes share one copy.
            axis = slice(1, 2) if isinstance(main_op, Convolution) else slice(-1, None)
            packing = main_op
            if isinstance(main_op, Convolution):
                packing = replace(main_op, geometry=replace(main_op.geometry, pads_before=()))
            layout = filters.dtype, filters.shape, filters.strides
            recipe = packing, layout, images.shape[axis], shader.output.shape[axis]
            if 0 not in filters.shape:
                self.filters = mirror.derived(self._range(filters), recipe)

    @property
    def resident(self) -> bool:
        """Returns whether the job runs wholly on the card, as a graph needs. Ask only after a run."""
        return not (self.refusal or self._unmirrored)

    def __call__(self) -> None:
        with card_failures():
            if not self.refusal:
                self._try_on_card()
            if not self.refusal:
                return
            for data, address in self._buffers:
                if address is not None:
                    self._mirror.release(address, address + len(data))
        bind(self._shader, [buffer.data for buffer in self._buffers])()
        self._report(describe_fallback(self._shader, first_line(self.refusal)))

    def refresh_filters(self) -> None:
        """Unpacks the filters again if their source has changed."""
        if self.filters and not self.filters.fresh:
            self._mirror.refresh(self.filters, self._unpack_filters())

    def compute(self, use_cached_filters: bool) -> None:
        """Launches the shader's work on the card. It transfers nothing, so a graph can capture it."""
        shader = self._shader
        if self._sets_in_place and isinstance(shader.main_op, Scatter):
            data, indices, _, updates = map(self._load, shader.operands)
            bad_index: Tensor | None = set_in_place(shader.main_op.axis, data, indices, updates)
        else:
            bad_index = self._compute_output(use_cached_filters)
        if bad_index is not None:
            flag = shader.operands[2]
            views.store(flag, self._bytes(flag), self._load(flag).tensor.masked_fill(bad_index, 1))

    def _compute_output(self, use_cached_filters: bool) -> Tensor | None:
        """Writes the whole output. For an op with indices, returns whether one was clamped."""
        shader, output = self._shader, self._shader.output
        main_result = bad_index = None
        if shader.main_op:
            filters = self.filters.tensor if self.filters and use_cached_filters else None
            operands = [self._load(view) for view in shader.operands]
            main_result, bad_index = run_main_op(shader.main_op, operands, output.shape, self._card, filters)
        inputs = [self._load(views.unbroadcast(view)) for view in shader.inputs]
        out = views.as_output(output, self._bytes(output)) if self._writes_directly else None
        result = evaluate(shader.program, main_result, inputs, output.shape, self._card, out)
        require(result.dtype == output.dtype)
        if result.tensor is not out:
            views.store(
                output, self._bytes(output), result.tensor if self._writes_directly else result.tensor.clone()
            )
        return bad_index

    def _is_update_of_own_data(self) -> bool:
        """Returns whether the job only sets some elements of a tensor where it lies, as in a cache."""
        shader, output = self._shader, self._shader.output
        if not (isinstance(shader.main_op, Scatter) and shader.main_op.op == "set" and shader.operands):
            return False
        data = shader.operands[0]
        return (
            shader.program == (Instruction("head", output.dtype),)
            and (data.dtype, data.shape, data.strides) == (output.dtype, output.shape, output.strides)
            and self._range(data) == self._range(output)
            and views.loads_without_copy(output)
            and views.is_dense(output)
        )

    def _try_on_card(self) -> None:
        """Runs the job on the card, or sets `refusal` if PyTorch does not support it."""
        try:
            self._run_on_card()
        except _REFUSALS as error:
            if self._accepted or is_card_failure(error):
                raise
            self._card.wait()  # a card that has failed raises here, whatever the error's message was
            self.refusal = error.with_traceback(None)
        else:
            self._accepted = True

    def _run_on_card(self) -> None:
        require(not any(self._buffers[view.buffer].data.readonly for view in self._targets))
        try:
            for number in self._unmirrored:
                self._copies[number] = on_host(self._buffers[number].data).to(self._card.device, copy=True)
            self._mirror.upload(self.needed)
            self.refresh_filters()
            self.compute(use_cached_filters=True)
            self._mirror.mark_written(self.written)
            for view in self._targets:
                if view.buffer in self._unmirrored:
                    part = slice(*byte_range(view))
                    on_host(self._buffers[view.buffer].data)[part].copy_(self._bytes(view)[part])
        finally:
            self._copies.clear()

    def _unpack_filters(self) -> Tensor:
        shader = self._shader
        images, filters = shader.operands
        return unpack_filters(
            shader.main_op, images.shape, self._load(filters), shader.output.shape, self._card
        )

    def _range(self, view: View) -> Range:
        """Returns the addresses that a view spans, which are none if its buffer has no address."""
        address = self._buffers[view.buffer].address
        start, end = byte_range(view)
        return (0, 0) if address is None else (address + start, address + end)

    def _bytes(self, view: View) -> Tensor:
        """Returns the card's copy of the whole buffer that the view lies in."""
        if 0 in view.shape:
            return torch.empty(0, dtype=torch.uint8, device=self._card.device)
        data, address = self._buffers[view.buffer]
        if address is None:
            return self._copies[view.buffer]
        return self._mirror.on_card(address, address + len(data))

    def _load(self, view: View) -> CudaValue:
        return views.load(view, self._bytes(view))
