"""One run of the GPU stack on zeros, with the shim beneath it and the device's GPU beneath that."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from cloud_recorder.drivers import Stack
from cloud_recorder.worker.request import CompiledRequest
from drivershim.item_stream import Log, Wire
from drivershim.prediction_history import History
from drivershim.shim import DriverShim
from drivershim.symbols.bridge import Bridge
from drivershim.trapped_memory import TRAP_OP
from gpustack.driver.sources import device_tree
from gpustack.kernel.machine import Handler, MiniKernel
from gpustack.program import Place, PlacedTensor, Region
from gpustack.runtime import Runtime
from grt_trust.os import process_limits
from replayer.recording import STATUS_SIZE, RecordingBody, TensorBinding


class InjectedMisprediction(NamedTuple):
    """The first prediction from this submission on is made wrong on purpose."""

    submission: int
    announce: Callable[[int], None]  # with the position of the wrong guard


class DryRun:
    def __init__(
        self,
        order: CompiledRequest,
        stack: Stack,
        wire: Wire,
        log: Log,
        on_progress: Callable[[], None],
        careful: bool = False,
    ) -> None:
        hello = order.hello
        self._driver = stack.drivers[hello.request.driver]
        self.history = History(f"{self._driver.version}/{order.sku.name}", hello.request.history)
        self.shim = DriverShim(
            order.mode,
            wire,
            log,
            self.history,
            hello.memory_base,
            process_limits.fitting_mapping_size(
                process_limits.fitting_file_size(hello.memory_size), shared=True
            ),
            careful=careful,
            timed=hello.request.timed,
        )
        self.kernel_log: list[str] = []  # may rest on a wrong prediction until `run` is over
        self._order = order
        self._stack = stack
        self._on_progress = on_progress

    def run(self, spoiler: InjectedMisprediction | None = None) -> RecordingBody:
        """Neither returns nor raises until the device has confirmed every prediction."""
        shim = self.shim
        extensions: dict[int, Handler] = {**Bridge(self._driver.sites, shim.tunnel).extensions}
        extensions[TRAP_OP] = shim.memory.trapped
        tree = device_tree(self._order.sku)
        with (
            MiniKernel(
                Path(self._driver.library), tree, shim, shim.memory, self.kernel_log.append, extensions
            ) as kernel,
            closing(shim.memory.backing) as backing,
        ):
            backing.trap_accesses_of(kernel.library)
            runtime = Runtime(kernel, shim.memory, self._order.program, self._order.hello.request.chain)
            try:
                recording = self._record(runtime, spoiler)
            except Exception:
                shim.tunnel.finish()  # a wrong prediction may be to blame
                raise
            shim.tunnel.finish()
            return recording

    def explain_lack_of_memory(self, needed: int) -> str:
        """Says whose memory is too small: the device's, or our copy of it, which `ulimit` may shrink."""
        on_device, mib = self._order.hello.memory_size, -(-needed >> 20)
        reason = f"the model needs {mib} MiB of secure memory"
        if needed > on_device or self.shim.memory.size == on_device:
            return f"{reason}, and this device has {on_device >> 20}; set GRT_SECURE_MEMORY={mib}MiB"
        if process_limits.fitting_file_size(needed) < needed:
            limit = process_limits.file_size_limit()
        else:
            limit = process_limits.address_space_limit()
        return f"{reason}, and the recorder cannot mirror that much under {limit}; raise the recorder's limit"

    def _record(self, runtime: Runtime, spoiler: InjectedMisprediction | None) -> RecordingBody:
        order, tunnel, program = self._order, self.shim.tunnel, self._order.program

        def bind(tensors: Sequence[PlacedTensor]) -> tuple[TensorBinding, ...]:
            return tuple(
                TensorBinding(runtime.address(each.place), each.dtype, each.shape) for each in tensors
            )

        runtime.set_up()
        weights, inputs, outputs = bind(program.weights), bind(program.inputs), bind(program.outputs)
        status = Place(Region.STATUS, 0, STATUS_SIZE)
        status_address = runtime.address(status) if program.region_sizes[Region.STATUS] else None
        for binding in (*weights, *inputs):  # where a real run would load them
            self.shim.memory.zero(binding.address, binding.size)
        runtime.pack_weights(self._on_progress)
        tunnel.end_segment("set-up", jobs=1 + len(program.setup_jobs))

        for index, submission in enumerate(runtime.submissions):
            if spoiler and index == spoiler.submission:
                tunnel.corrupt_next_prediction = spoiler.announce
            runtime.submit(index)
            tunnel.end_segment(submission.label, submission.jobs)
            self._on_progress()
        runtime.tear_down()
        tunnel.end_segment("teardown", jobs=0)

        setup, *layers, teardown = self.shim.transcript.segments()
        return RecordingBody(
            device=order.device,
            sku=order.sku.name,
            driver=order.hello.request.driver,
            stack_measurement=self._stack.measurement,
            skeleton_hash=order.skeleton_hash,
            memory_needed=self.shim.memory.high_water,
            input_spec=order.input_spec,
            weights=weights,
            inputs=inputs,
            outputs=outputs,
            status_address=status_address,
            setup=setup,
            layers=tuple(layers),
            teardown=teardown,
            entries=runtime.entries,
        )
