"""A device among bad links, proxies, busy recorders and a failing GPU."""

import asyncio
import base64
import contextlib
import datetime
import ipaddress
import os
import signal
import ssl
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import grt
from client_tee.commands import BusAccess, BusValue
from gpuspec.registers import Reg
from grt.device import Device
from grt.errors import Transient
from grt.home import Home
from grt.recording import RecordOptions
from grt.remote import relay, retries
from grt.remote.link import PRESETS
from support import commands
from support.networks import assert_same_outputs, oracle, small_network
from support.service import Phone, Wire, recorder, tiny, until

FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with recorder(
        commands.Device(tmp_path_factory.mktemp("faults")), workers=1, queue=1, queue_seconds=0.5
    ) as it:
        yield it


@pytest.fixture(autouse=True)
def home(running, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(running.device.home))
    return Home(running.device.home)


def record(url, **options):
    def blocking():
        with Device(Home.locate(), url, **options) as device:
            return device.record(tiny(), RecordOptions()).report

    return asyncio.to_thread(blocking)


def test_a_busy_recorder_is_waited_for_but_not_for_ever(running, monkeypatch):
    async def wait_behind(phone):
        async with phone.call(running.url) as holder:
            await holder.hear()
            monkeypatch.setenv("GRT_RETRY_SECONDS", "0")
            with pytest.raises(grt.LinkError, match=r"busy: no worker .* try again in \d+ s"):
                await record(running.url)
            monkeypatch.delenv("GRT_RETRY_SECONDS")
            turned_away = running.count("busy")
            waiting = asyncio.create_task(record(running.url))
            await until(lambda: running.count("busy") > turned_away)
        since = time.monotonic()
        assert (await waiting)["attempts"] == 2 and time.monotonic() - since > 0.9

    asyncio.run(wait_behind(Phone(running.device, "holder")))


@pytest.mark.parametrize(
    ("failures", "succeeds"),  # each with the seconds that it takes, and those that it asks for
    [
        ([(0, 30), (0, 30), (1, 0)], True),
        ([(0, 30)] * 4, False),
        ([(30, 0), (30, 0)], True),
        ([(30, 0), (30, 0), (30, 0)], False),
    ],
)
def test_a_busy_recorder_and_a_bad_link_each_get_their_own_patience(monkeypatch, failures, succeeds):
    spent, script = [1.0], iter(failures)
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: sum(spent), sleep=spent.append))

    def attempt():
        for seconds, asked in script:
            spent.append(seconds)
            raise Transient("no", asked)

    with contextlib.nullcontext() if succeeds else pytest.raises(grt.LinkError, match="attempts"):
        assert retries.persist(attempt) == (None, len(failures) + 1)
    assert all(pause > asked for pause, (_, asked) in zip(spent[2::2], failures, strict=False))


@pytest.mark.parametrize("stalls", [False, True])
def test_a_cut_or_stalled_link_is_tried_again_a_few_times(running, monkeypatch, stalls):
    monkeypatch.setattr(relay, "SILENCE_SECONDS", 2.5 if stalls else 30)

    async def through_a_bad_wire():
        async with Wire(running.port).open() as wire:
            wire.budgets, wire.stalls = iter([4000] if stalls else [1000, 4000]), stalls
            assert (await record(wire.url))["attempts"] == (2 if stalls else 3)
            wire.budgets = iter([4000] * 5)
            monkeypatch.setenv("GRT_RETRY_SECONDS", "0" if stalls else "120")
            with pytest.raises(grt.LinkError, match="fallen silent" if stalls else r"was lost.*\(5 attempts"):
                await record(wire.url)

    asyncio.run(through_a_bad_wire())


@pytest.fixture
def outer_tls(tmp_path):
    """A gateway's context, and the file that makes a client trust it."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=gateway")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    certificate = builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
    (file := tmp_path / "gateway.pem").write_bytes(
        certificate + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    return context, str(file)


class Proxy(Wire):
    async def forward(self, near_in, near_out):
        self.request = await near_in.readuntil(b"\r\n\r\n")
        if base64.b64encode(b"me:p@ss") not in self.request:
            status = 401 if b"Proxy-Authorization" in self.request else 407  # as tinyproxy does
            near_out.write(b"HTTP/1.1 %d Who are you\r\n\r\n" % status)
            return near_out.close()
        near_out.write(b"HTTP/1.1 200 Connected\r\n\r\n")
        return await super().forward(near_in, near_out)


def test_wss_and_a_proxy_alone_and_together(running, outer_tls, monkeypatch):
    async def every_way():
        async with Wire(running.port).open(ssl=outer_tls[0]) as gateway, Proxy(running.port).open() as proxy:
            secure, login = f"wss://127.0.0.1:{gateway.port}", f"http://me:p%40ss@127.0.0.1:{proxy.port}"
            with pytest.raises(grt.LinkError, match=r"self.signed.*SSL_CERT_FILE"):
                await record(secure)
            for user in ("", "me:wrong@"):
                with pytest.raises(grt.LinkError, match="wants a valid password") as refused:
                    await record(running.url, proxy=f"http://{user}127.0.0.1:{proxy.port}")
                assert "wrong" not in str(refused.value)
            monkeypatch.setenv("SSL_CERT_FILE", outer_tls[1])
            await record(running.url)
            reports = [await record(secure), await record(running.url, proxy=login)]
            assert proxy.request.startswith(b"CONNECT 127.0.0.1:%d " % running.port)
            proxy.target = gateway.port
            monkeypatch.setenv("GRT_PROXY", login)
            return [*reports, await record(secure)]

    assert [report["blocking_round_trips"] for report in asyncio.run(every_way())] == [6, 6, 7]


def test_a_useless_proxy_setting_is_named(home):
    for server, proxy, cause in (
        (None, "host:1", "--server"),
        ("ws://host", "socks5://host", "like http://"),
    ):
        with pytest.raises(grt.InputError, match=cause):
            Device(home, server, proxy=proxy)


def is_unlocked(tee):
    return tee.invoke(BusAccess("read register", Reg.GPU_ID), BusValue).value == 0x60A00002


@pytest.mark.parametrize(("kind", "cause"), [("fault", "bus"), ("hang", "timed out")])
def test_a_failing_gpu_ends_a_recording_unsigned_and_unlocked(running, home, monkeypatch, kind, cause):
    monkeypatch.setenv("GRT_GPU_FAULT", f"{kind}:2")
    signed = running.count("signed")
    with Device(home, running.url) as device:
        with pytest.raises(grt.GpuError, match=f"(?i){cause}"):
            device.record(tiny(), RecordOptions())
        assert is_unlocked(device.tee) and running.count("signed") == signed
        assert device.record(tiny(), RecordOptions()).report["attempts"] == 1


@pytest.fixture
def recording(running):
    return grt.record(small_network(0), server=running.url, chain=0)


@pytest.mark.parametrize("kind", ["fault", "hang"])
def test_a_session_outlives_a_failing_gpu(recording, monkeypatch, kind):
    monkeypatch.setenv("GRT_GPU_FAULT", f"{kind}:4")  # the set-up has two chains
    with grt.Session(small_network(0), recording=recording) as session:
        (first,) = session.run(None, FEEDS)
        with pytest.raises(grt.GpuError, match="replay stopped in layer 0"):
            session.run(None, FEEDS)
        assert is_unlocked(session._device.tee)
        np.testing.assert_array_equal(session.run(None, FEEDS)[0], first)


def test_a_session_recovers_on_the_call_after_its_tee_is_killed(recording):
    with grt.Session(small_network(0), recording=recording) as session:
        for _ in range(2):
            os.kill(session._device.tee.pid, signal.SIGKILL)
            assert_same_outputs({"y": session.run(None, FEEDS)[0]}, oracle(small_network(0), FEEDS))


def test_a_tee_killed_while_recording_is_an_error_and_frees_its_worker(running, home):
    async def kill_midway(device):
        slow = asyncio.create_task(
            asyncio.to_thread(device.record, tiny(), RecordOptions("m", PRESETS["wifi"]))
        )
        await until(running.busy_workers)
        os.kill(device.tee.pid, signal.SIGKILL)
        with pytest.raises(grt.GpuError, match="signal 9"):
            await slow
        await until(lambda: not running.busy_workers())

    with Device(home, running.url) as device:
        asyncio.run(kill_midway(device))


def test_a_full_disk_gets_no_half_file(running, device):
    mount = "mount -t tmpfs -o size=4k tmpfs full"
    (device.folder / "full").mkdir()
    apart = ("unshare", "--map-root-user", "--mount", "sh", "-c")
    with contextlib.suppress(FileNotFoundError):
        if not subprocess.run([*apart, mount], cwd=device.folder, capture_output=True).returncode:
            script = f'{mount}; "$@"; echo $?; ls -A full'
            words = (*commands.GRT, "record", "zoo:mnist", "-o", "full/r.grt", "--server", running.url)
            done = subprocess.run(
                [*apart, script, "sh", *words], cwd=device.folder, capture_output=True, text=True
            )
            assert done.stdout == "2\n" and "space" in done.stderr and "Traceback" not in done.stderr
            return
    pytest.skip("a small file system cannot be mounted here")
