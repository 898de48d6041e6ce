"""The Prometheus metrics that the recorder shows at `/metrics`. No label names a device or a model."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

# The ways in which a request can end, in the metrics and in the log.
OUTCOMES = (
    *("signed", "busy", "untrusted", "bad_request", "gpu_fault"),
    *("link_lost", "timed_out", "worker_lost", "bug"),
)

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_BYTES = tuple(mib << 20 for mib in (16, 32, 64, 128, 256, 1024, 4096))


class RecorderMetrics:
    """One server's counters, gauges and histograms, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"grt_{name}", text, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"grt_{name}", text, buckets=buckets, registry=registry)

        self.recordings = Counter(
            "grt_recordings", "Requests, by how they ended", ["outcome"], registry=registry
        )
        for outcome in OUTCOMES:
            self.recordings.labels(outcome)
        self.running = gauge("recordings_running", "Recordings that have a worker")
        self.queued = gauge("recordings_queued", "Recordings that wait for a worker")
        self.handshakes = gauge(
            "handshakes", "Open connections that have sent no request yet, or have already been answered"
        )
        self.seconds = histogram("recording_seconds", "Time from connecting to the signature", _SECONDS)
        self.queue_seconds = histogram("queue_seconds", "Time spent waiting for a worker", _SECONDS)
        self.cpu_seconds = histogram(
            "worker_cpu_seconds", "CPU time that a worker and its runners spent on one request", _SECONDS
        )
        self.memory = histogram(
            "worker_peak_memory_bytes",
            "Peak memory of the worker that served a request, or of its largest runner",
            _BYTES,
        )
