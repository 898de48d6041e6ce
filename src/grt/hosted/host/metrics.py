"""The Prometheus metrics that the host shows at `/metrics`. No label names a user or a model."""

from collections.abc import Sequence
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Enum, Gauge, ProcessCollector

from client_tee.protocol.commands import Phase

HostPhase = Literal[Phase, "starting"]  # While it is "starting", the host has no TEE.
# The ways in which a connection can end, in the metrics and in the log.
Outcome = Literal[
    "closed", "busy", "refused", "dismissed", "not_admitted", "silent", "slow", "tee_lost", "shutdown"
]


class HostMetrics:
    """One host's counters and gauges, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.tee_pid = 0
        ProcessCollector(registry=registry)
        ProcessCollector("grt_host_tee", lambda: self.tee_pid, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"grt_host_{name}", text, registry=registry)

        def counter(name: str, text: str, outcomes: Sequence[str] = ()) -> Counter:
            made = Counter(f"grt_host_{name}", text, ["outcome"] if outcomes else [], registry=registry)
            for outcome in outcomes:
                made.labels(outcome)
            return made

        self.phase = Enum(
            "grt_host_phase", "The model's phase", states=get_args(HostPhase), registry=registry
        )
        self.requests = counter("requests", "Requests that the GPU has started")
        self.running = gauge("requests_running", "Requests that the GPU works on")
        self.queued = gauge("requests_queued", "Requests that wait for the GPU")
        self.kernel_seconds = counter("kernel_seconds", "Time that the GPU's kernels have run")
        self.connections = counter("connections", "Connections, by how they ended", get_args(Outcome))
        self.admitted = gauge("connections_admitted", "Open connections of users and of the owner")
        self.handshakes = gauge("handshakes", "Open connections that are not admitted yet, or are dismissed")
        self.received_bytes = counter("received_bytes", "Ciphertext for the TEE")
        self.sent_bytes = counter("sent_bytes", "Ciphertext from the TEE")
        self.backlog_bytes = gauge("backlog_bytes", "Ciphertext that waits for its readers")
        self.loads = counter("loads", "Loads of the model, by how they ended", ("loaded", "failed"))
        self.tees_lost = counter("tees_lost", "TEEs that died, hung or had a GPU fault")
