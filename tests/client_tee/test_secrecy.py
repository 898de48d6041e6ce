"""What leaves the TEE for a real recorder, which runs in a thread here so that its side can be watched."""

import asyncio
import logging
import threading
from types import SimpleNamespace

import aiohttp
import numpy as np
import pytest
from onnx import helper

import grt
from client_tee.protocol.commands import BusAccess, BusValue
from cloud_recorder.server.daemon import running
from cloud_recorder.server.http_server import listen
from cloud_recorder.server.settings import RecorderSettings
from cloud_recorder.server.tls_socket import TlsSocket
from gpushim import messages
from gpushim.modes import MODES
from grt.home.folder import Home
from grt.model import Model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt_trust.attestation.policy import load_policy
from grt_trust.os.compression import inflate
from grt_trust.os.framing import frame
from grt_trust.signed_file import open_signed
from grt_trust.tls import Channel
from replayer.verify import RECORDING
from simgpu.memory import BASE
from support.commands import wait_until
from support.networks import graph_model

WEIGHT, INPUT, NAME = b"a secret weight!", b"a private input!", "a_telling_name"
PINNED = b"told"
SIZE = 8 << 20


def filled(marker, count):
    return np.frombuffer(marker * count, np.float32)


def marked(count):
    """A model whose weights, input and output are all markers, and its input."""
    x = filled(INPUT, count)
    node = helper.make_node("Concat", ["x", NAME], ["y"], axis=0)
    return Model.load(graph_model([node], {"x": x}, weights={NAME: filled(WEIGHT, count)})).split(), x


@pytest.fixture
def cloud(tmp_path, monkeypatch, caplog):
    """`relayed` is the ciphertext in both directions, and `decrypted` has each message from the device."""
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("GRT_RETRY_SECONDS", "0")
    home = Home(tmp_path / "home")
    home.ensure()
    seen = SimpleNamespace(home=home, relayed=bytearray(), decrypted=[], link_lasts=None)
    feed, drain, receive = Channel.feed, Channel.drain, TlsSocket.receive

    def watched_feed(channel, ciphertext):
        seen.relayed += ciphertext
        seen.decrypted += (received := feed(channel, ciphertext))
        return received

    def watched_drain(channel):
        seen.relayed += (ciphertext := drain(channel))
        return ciphertext

    async def fragile_receive(line, *timeout):
        if seen.link_lasts and len(seen.decrypted) >= seen.link_lasts:
            raise ConnectionResetError
        return await receive(line, *timeout)

    monkeypatch.setattr(Channel, "feed", watched_feed)
    monkeypatch.setattr(Channel, "drain", watched_drain)
    monkeypatch.setattr(TlsSocket, "receive", fragile_receive)
    done = threading.Event()

    async def serve(listener):
        async with running(home.folder, listener, RecorderSettings()):
            await asyncio.to_thread(done.wait)

    with listen("127.0.0.1", 0) as listener:
        seen.url = f"ws://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=asyncio.run, args=[serve(listener)])
        thread.start()
        try:
            wait_until(lambda: "started" in caplog.text)
            yield seen
        finally:
            done.set()
            thread.join()


def logged(caplog):
    return caplog.text + repr([getattr(record, "fields", None) for record in caplog.records])


def expanded(decrypted):
    """With every layer of compression undone."""
    parts = []
    for data in decrypted:
        parts.append(messages.encode(message := messages.decode_from_device(data), compress=False))
        if isinstance(message, messages.WriteBack) and not message.pages.raw:
            parts.append(inflate(message.pages.data, messages.SYNC_CHUNK))
    return b"".join(parts)


def body_of(recording, home):
    return open_signed(RECORDING, recording.data, load_policy(home.folder)).body


def test_no_mode_lets_a_weight_an_input_or_a_name_out(cloud, capfd, caplog):
    (large, x), (small, _) = marked(50_000), marked(3)
    with RecordingProvider(cloud.home, cloud.url) as provider:
        recordings = [provider.record(large.skeleton, RecordOptions())]
        for mode in MODES:
            provider.tee.open(recordings[0].data)
            provider.tee.load(large)
            assert provider.tee.run([x])["y"].tobytes() == INPUT * 50_000 + WEIGHT * 50_000
            recordings.append(provider.record(small.skeleton, RecordOptions(mode)))
    assert recordings[1].report["mode"] == "naive"
    decoded = map(messages.decode_from_device, cloud.decrypted)
    assert any(isinstance(each, messages.WriteBack) and each.pages.raw for each in decoded)
    assert "signed" in logged(caplog)
    places = {
        "the link": cloud.relayed,
        "the recorder": expanded(cloud.decrypted),
        "the logs": "".join((logged(caplog), *capfd.readouterr())).encode(),
        "the recordings": b"".join(body_of(each, cloud.home) for each in recordings),
    }
    for place, data in places.items():
        assert not [marker for marker in (WEIGHT, INPUT, NAME.encode()) if marker in data], place


def test_a_pinned_value_reaches_the_recorder_but_not_the_link(cloud):
    feeds = {"x": np.zeros(4, np.float32), "limit": np.frombuffer(PINNED, np.float32).reshape(())}
    model = graph_model([helper.make_node("Min", ["x", "limit"], ["y"])], feeds)
    with RecordingProvider(cloud.home, cloud.url) as provider:
        split = Model.load(model).split({}, {}, {"limit": feeds["limit"]})
        recording = provider.record(split.skeleton, RecordOptions())
    assert PINNED in expanded(cloud.decrypted) and PINNED in body_of(recording, cloud.home)
    assert PINNED not in cloud.relayed


def test_a_lost_link_yields_nothing_signed_and_harms_no_later_recording(cloud, caplog, monkeypatch):
    monkeypatch.setenv("GRT_RETRY_SECONDS", "1")
    split, x = marked(3)
    with RecordingProvider(cloud.home, cloud.url) as provider:
        cloud.link_lasts = 100
        with pytest.raises(grt.LinkError, match="was lost"):
            provider.record(split.skeleton, RecordOptions("naive"))
        assert "link_lost" in logged(caplog) and "signed" not in logged(caplog)
        cloud.link_lasts = None
        provider.tee.open(provider.record(split.skeleton, RecordOptions("naive")).data)
        provider.tee.load(split)
        assert provider.tee.run([x])["y"].tobytes() == INPUT * 3 + WEIGHT * 3
    assert "signed" in logged(caplog)


def test_a_lost_link_leaves_the_gpu_scrubbed_and_unlocked(cloud, monkeypatch):
    monkeypatch.setenv("GRT_RETRY_SECONDS", "1")
    cloud.link_lasts = 100
    with RecordingProvider(cloud.home, cloud.url) as provider:
        with pytest.raises(grt.LinkError, match="was lost"):
            provider.record(marked(3)[0].skeleton, RecordOptions("naive"))
        provider.tee.invoke(BusAccess("read memory", BASE, SIZE), BusValue)
        assert provider.tee.window[:SIZE] == bytes(SIZE)


async def test_a_request_outside_tls_is_ignored(cloud):
    split, _ = marked(3)
    request = messages.Request(split.skeleton, "pipelined")
    hello = messages.encode(messages.Hello(messages.PROTOCOL_VERSION, "g71-mp8", BASE, SIZE, request))
    async with aiohttp.ClientSession() as http, http.ws_connect(cloud.url) as socket:
        await socket.send_bytes(frame(hello))
        answer = b"".join([message.data async for message in socket])
    assert len(answer) <= 7, "at most a TLS alert"
    assert not cloud.decrypted
    with RecordingProvider(cloud.home, cloud.url) as provider:
        await asyncio.to_thread(provider.record, split.skeleton, RecordOptions())
    assert cloud.decrypted
