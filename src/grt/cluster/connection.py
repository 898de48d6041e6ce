"""Connects to a Dask scheduler, or starts one on loopback with simulated devices for its workers."""

import contextlib
import logging
import os
import re
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from multiprocessing import resource_tracker
from typing import Any

from grt import engine_build
from grt.errors import InputError, LinkError
from grt.home.folder import Home
from grt_trust.attestation import authority
from grt_trust.attestation.endorsement_files import installed_endorsement
from grt_trust.attestation.roots import is_development, own_root

MAX_LOCAL_DEVICES = 64

_CONNECT_SECONDS = 10
# With no dashboard, nothing needs pages, or the probes that would keep taking the cores from the TEEs.
_LOCAL_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "60s",
}


def require_dask() -> None:
    if not find_spec("distributed"):
        raise InputError("several devices need Dask, which grt's extra `cluster` installs")


@contextlib.contextmanager
def connected(address: str, home: Home) -> Iterator[Any]:
    """Yields a Dask client of the scheduler at `address`, or of a new one if that is local:N."""
    require_dask()
    import dask
    from distributed import Client

    with contextlib.ExitStack() as stack:
        # A batch of sealed examples is an argument of its task, unless every worker has the files.
        stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}))
        scheduler = address.strip()
        if scheduler.lower().partition(":")[0] == "local":
            scheduler = stack.enter_context(_local_cluster(local_homes(home, _count_in(scheduler))))
        try:
            client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
        except FileNotFoundError:
            raise InputError(
                "a file that Dask's TLS settings name is missing; give their full paths"
            ) from None
        except OSError:
            raise LinkError(
                f"no Dask scheduler answers at {address}; check the address, and Dask's TLS settings"
            ) from None
        except (ValueError, TypeError, RuntimeError) as error:
            cause = str(error).partition("\n")[0][:200].rstrip(".")
            raise InputError(
                f"Dask cannot use the address {address[:200]!a} ({cause}); give one like tcp://HOST:8786, "
                "tls://HOST:8786 with Dask's TLS settings, or local:2"
            ) from None
        with client:
            yield client


def local_homes(home: Home, count: int) -> list[Home]:
    """Returns `home`, and the homes inside it of the other simulated devices, which are made on first use."""
    sku = home.sku
    others = [Home(home.folder / "devices" / str(number)) for number in range(2, count + 1)]
    if not others:
        return [home]
    with home.reporting():
        if not is_development(root := own_root(home.folder)):
            raise InputError(
                "local:N makes devices of its own, which only a development authority certifies unasked; "
                "give each device a home with `grt init`, start a Dask worker in each, and name the scheduler"
            )
        authority.load_authority(home.folder)
        measurements = authority.installed_measurements(engine_build.measurements())
        authority.endorse_what_is_missing(home.folder, measurements)
        for other in others:
            other.ensure(sku, maker=home.folder)
            if not all(installed_endorsement(other.folder, each, root) for each in measurements):  # upgraded
                for measurement, endorsement in authority.endorsements(home.folder).items():
                    authority.store_endorsement(other.folder, measurement, endorsement, root)
    return [home, *others]


def _count_in(address: str) -> int:
    match = re.fullmatch(r"local: *([0-9]{1,9})", address, re.IGNORECASE)
    if not match or not 1 <= int(match[1]) <= MAX_LOCAL_DEVICES:
        raise InputError(f"give local:N with from 1 to {MAX_LOCAL_DEVICES} devices, not {address[:60]!a}")
    return int(match[1])


@contextlib.contextmanager
def _local_cluster(homes: list[Home]) -> Iterator[Any]:
    import dask

    with dask.config.set(_LOCAL_SETTINGS), ThreadPoolExecutor(1) as starter:
        starting = starter.submit(_start, homes)
        try:
            yield starting.result()
        finally:  # An interrupt waits for the start, since Dask cannot close half a cluster.
            starting.result().close()


def _start(homes: list[Home]) -> Any:
    from distributed import Nanny, Scheduler, Security, SpecCluster

    # A terminal's Ctrl-C reaches the workers too. They inherit this thread's mask, and are closed in order.
    resource_tracker.ensure_running()  # If this were left to their start, it would undo the mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    # Whoever reaches a scheduler can run code on its workers, and that includes this machine's other users.
    security = Security.temporary()
    listening = {"host": "127.0.0.1", "protocol": "tls://", "security": security}
    listening |= {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    threads = os.environ.get("GRT_THREADS") or str(max(1, engine_build.threads() // len(homes)))
    options = {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL, "config": _LOCAL_SETTINGS}
    workers = {
        number: {
            "cls": Nanny,
            "options": {"env": {"GRT_HOME": str(home.folder), "GRT_THREADS": threads}} | options | listening,
        }
        for number, home in enumerate(homes)
    }
    scheduler = {"cls": Scheduler, "options": {"port": 0} | listening}
    cluster = SpecCluster(workers, scheduler, security=security, silence_logs=logging.CRITICAL)
    cluster.wait_for_workers(len(homes))
    return cluster
