"""A dry run: one run of the GPU stack on zeros, since the recorder never sees the weights or the inputs.

The rewritten driver's register accesses go through the driver shim to the device's GPU. The shim's
transcript of them becomes the body of the recording. `cloud_recorder.worker.runner` makes one dry run in
each runner process.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from cloud_recorder.drivers import Stack
from cloud_recorder.worker.request import CompiledRequest
from drivershim.item_stream import BatchTransport, ReportLog
from drivershim.prediction_history import History
from drivershim.shim import DriverShim
from drivershim.symbols.bridge import Bridge
from drivershim.trapped_memory import TRAP_OP
from gpustack.kernel.machine import Handler, MiniKernel
from gpustack.program import Place, PlacedTensor, Region
from gpustack.runtime import Runtime
from grt_trust.os import process_limits
from replayer.recording import STATUS_SIZE, RecordingBody, TableBinding, TensorBinding


class InjectedMisprediction(NamedTuple):
    """A request to make one prediction wrong on purpose: the first one at or after `submission`."""

    submission: int
    announce: Callable[[int], None]  # is called with the position of the wrong prediction


class DryRun:
    """One run of the stack. It takes the device's earlier answers from `log`, and then uses `transport`.

    A `careful` run sends each prediction before the driver acts on it. If the driver then crashes, the device
    can say whether a wrong prediction caused it.
    """

    def __init__(
        self,
        compiled: CompiledRequest,
        stack: Stack,
        transport: BatchTransport,
        log: ReportLog,
        on_progress: Callable[[], None],
        careful: bool = False,
    ) -> None:
        hello = compiled.hello
        self._driver = stack.drivers[hello.request.driver]
        owner = self._driver.history_owner(compiled.sku.name)
        prior = None if hello.request.cold else stack.priors.get(owner)
        self.history = History(owner, hello.request.history, prior)
        mirror_size = process_limits.fitting_mapping_size(
            process_limits.fitting_file_size(hello.memory_size), shared=True
        )
        self.shim = DriverShim(
            compiled.mode,
            transport,
            log,
            self.history,
            hello.memory_base,
            mirror_size,
            careful=careful,
            timed=hello.request.timed,
        )
        self.kernel_log: list[str] = []  # may rest on a wrong prediction until `run` is over
        self._compiled = compiled
        self._stack = stack
        self._on_progress = on_progress

    def run(self, injection: InjectedMisprediction | None = None) -> RecordingBody:
        """Returns the recording. It neither returns nor raises until every prediction is confirmed."""
        shim = self.shim
        extensions: dict[int, Handler] = {**Bridge(self._driver.sites, shim.tunnel).extensions}
        extensions[TRAP_OP] = shim.memory.trapped
        tree = self._driver.device_trees[self._compiled.sku.name]
        with (
            MiniKernel(
                Path(self._driver.library), tree, shim, shim.memory, self.kernel_log.append, extensions
            ) as kernel,
            closing(shim.memory.backing) as backing,
        ):
            backing.trap_accesses_of(kernel.library)
            runtime = Runtime(kernel, shim.memory, self._compiled.program, self._compiled.hello.request.chain)
            try:
                recording = self._record(runtime, injection)
            except Exception:
                shim.tunnel.finish()  # a wrong prediction may be the cause
                raise
            shim.tunnel.finish()
            return recording

    def explain_lack_of_memory(self, needed: int) -> str:
        """Says what is too small: the device's memory, our copy of it, or the driver's address space."""
        on_device = self._compiled.hello.memory_size
        mib = math.ceil(needed / (1 << 20))
        reason = f"the model needs {mib} MiB of secure memory"
        if needed > on_device:
            return (
                f"{reason}, and this device has {on_device >> 20}; use a smaller model, a smaller context "
                "or fewer --conversations, or if the machine can hold all that a run touches, "
                f"set GRT_SECURE_MEMORY={mib}MiB"
            )
        if needed <= self.shim.memory.size:
            driver = self._compiled.hello.request.driver
            return f"{reason}, which is more than the driver {driver} can map; choose another --driver"
        if process_limits.fitting_file_size(needed) < needed:
            limit = process_limits.file_size_limit()
        else:
            limit = process_limits.address_space_limit()
        return f"{reason}, and the recorder cannot mirror that much under {limit}; raise the recorder's limit"

    def _record(self, runtime: Runtime, injection: InjectedMisprediction | None) -> RecordingBody:
        compiled = self._compiled
        program = compiled.program
        tunnel = self.shim.tunnel

        def bind(tensors: Sequence[PlacedTensor]) -> tuple[TensorBinding, ...]:
            return tuple(
                TensorBinding(runtime.address(tensor.place), tensor.dtype, tensor.shape) for tensor in tensors
            )

        runtime.set_up()
        weights = bind(program.weights)
        inputs = bind(program.inputs)
        outputs = bind(program.outputs)
        status = Place(Region.STATUS, 0, STATUS_SIZE)
        status_address = runtime.address(status) if program.region_sizes[Region.STATUS] else None
        table = program.size_table and TableBinding(
            runtime.address(program.size_table.place), program.size_table.layout
        )
        for binding in (*weights, *inputs):  # where a real run would load them
            self.shim.memory.zero(binding.address, binding.size)
        runtime.pack_weights(self._on_progress)
        tunnel.end_segment("set-up", jobs=1 + len(program.setup_jobs))

        for index, submission in enumerate(runtime.submissions):
            if injection and index == injection.submission:
                tunnel.corrupt_next_prediction = injection.announce
            runtime.submit(index)
            tunnel.end_segment(submission.label, submission.jobs)
            self._on_progress()
        runtime.tear_down()
        tunnel.end_segment("teardown", jobs=0)

        setup, *layers, teardown = self.shim.transcript.segments()
        return RecordingBody(
            device=compiled.device,
            sku=compiled.sku.name,
            driver=compiled.hello.request.driver,
            stack_measurement=self._stack.measurement,
            skeleton_hash=compiled.skeleton_hash,
            memory_needed=self.shim.memory.high_water,
            input_spec=compiled.input_spec,
            weights=weights,
            inputs=inputs,
            outputs=outputs,
            status_address=status_address,
            setup=setup,
            layers=tuple(layers),
            teardown=teardown,
            entries=runtime.entries,
            size_table=table,
            settled=compiled.hello.settles,
        )
