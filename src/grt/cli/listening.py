"""Opens the socket on which one of grt's servers listens."""

import socket

from grt.errors import InputError


def open_listener(host: str, port: int, scheme: str) -> tuple[socket.socket, str]:
    """Returns a listening socket and its URL, which names the port that was picked if `port` is 0."""
    from cloud_recorder.server.http_server import listen

    try:
        listener = listen(host, port)
    except (OSError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"cannot listen on {host!r}, port {port}: {cause}; change --host or --port"
        ) from None
    bound, port = listener.getsockname()[:2]
    if ":" in host:
        host = bound  # `::` becomes 0.0.0.0 on a machine without IPv6.
    return listener, f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
