"""Both halves of the tunnel in one process, with the GPU's traffic in view."""

from collections import deque
from contextlib import closing
from functools import cache
from typing import NamedTuple

from cloud_recorder.drivers import link, load_stack
from cloud_recorder.worker.dry_run import DryRun, InjectedMisprediction
from cloud_recorder.worker.request import compile_request
from drivershim.item_stream import ReportLog
from drivershim.prediction_history import History
from drivershim.rewriter import rewrite
from drivershim.shim import DriverShim
from drivershim.symbols.bridge import Bridge
from drivershim.trapped_memory import TRAP_OP
from gpushim import messages
from gpushim.messages import PROTOCOL_VERSION, Hello, Report, Request
from gpushim.modes import MODES
from gpushim.shim import GpuShim
from gpuspec.skus import DEFAULT_SKU, SKUS
from gpustack.kernel.machine import MiniKernel
from gpustack.toolchain import preprocess
from grt.model import Model
from simgpu.gpu import SimulatedGpu

stack = cache(load_stack)


class TracedGpu(SimulatedGpu):
    def __init__(self, sku=DEFAULT_SKU, seed=0, timing="steady"):
        super().__init__(SKUS[sku], seed=seed, timing=timing)
        self.trace = []

    def read(self, register):
        self.trace.append(("read", register, value := super().read(register)))
        return value

    def write(self, register, value):
        self.trace.append(("write", register, value))
        super().write(register, value)


class _Restart(BaseException):
    """Stands for the worker killing its runner."""


class Loopback:
    """A `BatchTransport` whose far end is a `GpuShim`. Messages are really encoded."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.shim = GpuShim(gpu, gpu.sku)
        self.sent = []
        self._log = ReportLog()
        self._replies = deque()

    def send(self, batch):
        self.sent.append(batch)
        for reply in self.shim.execute(messages.decode_from_cloud(messages.encode(batch))):
            reply = messages.decode_from_device(messages.encode(reply))
            self._log.add(reply)
            if isinstance(reply, Report) and reply.mispredicted:
                raise _Restart
            self._replies.append(reply)

    def receive(self):
        return self._replies.popleft()

    def until_done(self, run):
        """Calls `run` with the log so far, again after each misprediction."""
        while True:
            log = self._log
            write_backs = {position: list(pages) for position, pages in log.write_backs.items()}
            try:
                return run(ReportLog(log.epoch, log.position, dict(log.slots), write_backs))
            except _Restart:
                self._replies.clear()


class Outcome(NamedTuple):
    result: object
    history: bytes
    wire: Loopback

    @property
    def stats(self):
        return self.wire.shim.stats


def skeleton_of(model):
    return Model.load(model).split().skeleton


def hello_for(gpu, request):
    return Hello(PROTOCOL_VERSION, gpu.sku.name, gpu.memory.base, gpu.memory.size, request)


def record(
    skeleton,
    mode,
    *,
    gpu=None,
    history=b"",
    chain=1,
    mispredict_at=(),
    driver="mali",
    kernel_source=None,
    prior=None,
):
    """Dry-runs the real stack. `mispredict_at` lists the submissions at which a prediction is made wrong."""
    wire = Loopback(gpu or TracedGpu())
    the_stack = stack(kernel_source) if kernel_source else stack()
    if prior:
        the_stack = the_stack._replace(
            priors={the_stack.drivers[driver].history_owner(wire.gpu.sku.name): prior}
        )
    hello = hello_for(wire.gpu, Request(skeleton, mode, chain, driver, history))
    compiled = compile_request("a-device", hello, drivers=the_stack.drivers)
    pending = deque(mispredict_at)

    def run(log):
        dry_run = DryRun(compiled, the_stack, wire, log, on_progress=lambda: None)
        injection = InjectedMisprediction(pending[0], lambda _: pending.popleft()) if pending else None
        return Outcome(dry_run.run(injection), dry_run.history.dump(), wire)

    return wire.until_done(run)


class Snippet:
    """C code, rewritten, whose functions run over the tunnel."""

    def __init__(self, folder, source):
        path = folder / "snippet.c"
        path.write_text(source)
        self._rewritten = rewrite({path.name: preprocess(path)})
        self._library = link(self._rewritten)

    def run(self, function, mode, *, gpu=None, history=b""):
        """The result is the function's, the recorded actions, and the kernel's log."""
        wire = Loopback(gpu or TracedGpu())

        def run(log):
            known, lines = History("snippet", history), []
            shim = DriverShim(MODES[mode], wire, log, known, wire.gpu.memory.base, wire.gpu.memory.size)
            extensions = Bridge(self._rewritten.sites, shim.tunnel).extensions | {
                TRAP_OP: shim.memory.trapped
            }
            with (
                MiniKernel(self._library, {}, shim, shim.memory, lines.append, extensions) as kernel,
                closing(shim.memory.backing) as backing,
            ):
                backing.trap_accesses_of(kernel.library)
                value = kernel.call(function)
                shim.tunnel.end_segment(function, 0)
                shim.tunnel.finish()
            return Outcome((value, shim.transcript.segments()[0].actions, lines), known.dump(), wire)

        return wire.until_done(run)
