"""The host's settings, which `grt host` takes from a TOML file, the environment and its flags."""

from typing import Annotated

import msgspec

from cloud_recorder.server.settings_reader import DAY, Address, Port, SettingsReader, between, text


class HostSettings(msgspec.Struct, frozen=True):
    """Everything that an operator can set. Each field's annotation holds its range and its help text."""

    host: Address = "127.0.0.1"
    port: Port = 8471
    server: Annotated[
        str, text("an address", "The recorder's address. Without it, one starts on loopback")
    ] = ""
    proxy: Annotated[
        str, text("an address", "An HTTP proxy on the way to the recorder, if not $GRT_PROXY")
    ] = ""
    engine: Annotated[str, text("a name", "What computes for the GPU: cpu (default), numpy or cuda")] = ""
    queue: Annotated[int, between(0, 10_000, "Most requests that may wait for the GPU")] = 256
    queue_seconds: Annotated[float, between(0.1, DAY, "Longest wait for the GPU")] = 600
    per_user: Annotated[int, between(1, 10_000, "Most requests of one user, running or waiting")] = 64
    connections: Annotated[int, between(1, 10_000, "Most connections of admitted users")] = 256
    per_user_connections: Annotated[int, between(1, 10_000, "Most connections of one user")] = 16
    handshakes: Annotated[
        int, between(1, 10_000, "Most connections not admitted yet, or already dismissed; the oldest is cut")
    ] = 256
    handshake_seconds: Annotated[float, between(0.1, DAY, "Time to connect and be admitted")] = 60
    handshakes_per_second: Annotated[float, between(0.1, 10_000, "Most new connections in a second")] = 20
    idle_seconds: Annotated[float, between(3, DAY, "Longest that a party may be silent, or not read")] = 60
    round_kib: Annotated[
        int,
        between(
            32, 16 << 10, "Most of one connection's data that the TEE takes between two turns of the GPU"
        ),
    ] = 256
    backlog_mib: Annotated[
        int, between(1, 1 << 20, "Most data that waits for slow readers; the furthest behind is cut")
    ] = 256
    tee_seconds: Annotated[float, between(1, DAY, "Longest silence from the TEE, before it is replaced")] = (
        900
    )
    drain_seconds: Annotated[float, between(0, DAY, "How long requests may go on after SIGTERM")] = 60


READER = SettingsReader(HostSettings, "host")
