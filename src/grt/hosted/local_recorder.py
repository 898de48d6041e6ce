"""Warns an owner of a recorder that the host may control.

A recorder sees the skeleton, and its signature decides what the GPU does with the weights. Nothing proves on
whose machine it runs, so the absence of a warning promises nothing.
"""

import asyncio

import aiohttp
import msgspec
from aiohttp_socks import ProxyConnectionError, ProxyError, ProxyTimeoutError

from grt.recordings.remote.connect import proxy_connector
from grt.recordings.remote.endpoint import Route
from grt_trust.attestation.appraisal import Claims
from grt_trust.boot.certificates import subject_id
from grt_trust.jobs.hosting import RecorderPolicy

STATUS_SECONDS = 3.0
MAX_STATUS_SIZE = 64 << 10

_NO_ANSWER = (aiohttp.ClientError, OSError, EOFError, ProxyError, ProxyConnectionError, ProxyTimeoutError)


class _HostStatus(msgspec.Struct):
    local_recorder: bool = False


async def host_admits_local_recorder(route: Route) -> bool:
    """Asks the host, whose word can only add a warning. Any answer but a plain yes counts as none."""
    url = route.url_of("/status")
    connector = proxy_connector(route.proxy) if route.proxy else None
    try:
        async with (
            asyncio.timeout(STATUS_SECONDS),
            aiohttp.ClientSession(connector=connector, auto_decompress=False) as http,
            http.get(url, allow_redirects=False, headers={"Accept-Encoding": "identity"}) as response,
        ):
            body = b""
            while piece := await response.content.read(MAX_STATUS_SIZE):
                if len(body := body + piece) > MAX_STATUS_SIZE:
                    return False
        return msgspec.json.decode(body, type=_HostStatus).local_recorder
    except (*_NO_ANSWER, ValueError, RecursionError):
        return False


def recorder_warnings(tee: Claims, recorders: RecorderPolicy, hidden: bool, host_admits: bool) -> list[str]:
    """Returns a warning if the host says that it records by itself, or could make itself a recorder."""
    accepted = map(subject_id, recorders.as_policy().recorders.roots)
    causes = ["the host says that it records by itself"] if host_admits else []
    if tee.development and tee.authority in accepted:
        whose = "the development authority of the host's device, whose keys are in the host's home"
        causes.append(
            f"any that you have named may be there, since you accept those of {whose}"
            if recorders.only
            else f"you accept any recorder of {whose}"
        )
    if not causes:
        return []
    sees = "it sees the hidden skeleton, and " if hidden else ""
    return [
        f"A RECORDER ON THE HOST'S OWN MACHINE HIDES NOTHING FROM THE HOST: {sees}its key could sign a "
        f"recording that outputs the weights; {', and '.join(causes)}; to prevent that, have the host give "
        "--server a recorder that runs elsewhere, and accept only that one, by `grt trust add --only` or "
        "--recorder"
    ]
