"""The recorder's settings, which `grt serve` takes from a TOML file, the environment and its flags."""

from typing import Annotated

import msgspec
from msgspec import Meta

from cloud_recorder.driver_table import describe_kernel_source
from cloud_recorder.server.settings_reader import DAY, Address, Paths, Port, SettingsReader, between, paths

MAX_GPU_MEMORY_MIB = 1 << 20

_FOLDER = Meta(pattern=r"\A[^\0]*\Z", title="a folder's path", description=describe_kernel_source())


class RecorderSettings(msgspec.Struct, frozen=True):
    """Everything that an operator can set. Each field's annotation holds its range and its help text."""

    host: Address = "127.0.0.1"
    port: Port = 8470
    workers: Annotated[int, between(1, 1024, "Most recordings that run at once")] = 16
    warm_workers: Annotated[int, between(0, 1024, "Workers to keep ready")] = 2
    queue: Annotated[int, between(0, 10_000, "Most devices that may wait for a worker")] = 64
    queue_seconds: Annotated[float, between(0.1, 600, "Longest wait for a worker")] = 30
    per_device: Annotated[int, between(1, 10_000, "Most recordings of one device, running or waiting")] = 8
    per_device_minute: Annotated[int, between(1, 10**6, "Most recordings of one device in a minute")] = 600
    handshakes: Annotated[
        int,
        between(1, 10_000, "Most connections with no request yet, or already answered; the oldest is cut"),
    ] = 256
    handshake_seconds: Annotated[float, between(0.1, DAY, "Time to connect and send a whole request")] = 60
    idle_seconds: Annotated[float, between(3, DAY, "Longest silence from a device")] = 60
    worker_seconds: Annotated[float, between(2, DAY, "Longest silence from a worker")] = 60
    recording_seconds: Annotated[float, between(0.1, DAY, "Time limit of one recording")] = 3600
    cpu_seconds: Annotated[int, between(1, DAY, "CPU time limit of one recording")] = 1800
    memory_mib: Annotated[int, between(64, 1 << 20, "Memory for each of a recording's two processes")] = 6144
    message_kib: Annotated[int, between(1, 64 << 10, "Largest message from a device")] = 16 << 10
    skeleton_kib: Annotated[int, between(1, 8 << 10, "Largest skeleton of a model")] = 8 << 10
    nodes: Annotated[int, between(1, 50_000, "Most nodes in a skeleton")] = 50_000
    gpu_memory_mib: Annotated[
        int, between(1, MAX_GPU_MEMORY_MIB, "Most GPU memory for a model's tensors")
    ] = 64 << 10
    drain_seconds: Annotated[float, between(0, DAY, "How long recordings may go on after SIGTERM")] = 60
    kernel_source: Annotated[str, _FOLDER] = ""
    driver_plugin: Annotated[Paths, paths("Folders with a driver.toml, whose drivers are offered too")] = ()
    history: Annotated[Paths, paths("Files from `grt history export`, which speed up first recordings")] = ()


READER = SettingsReader(RecorderSettings, "serve")
