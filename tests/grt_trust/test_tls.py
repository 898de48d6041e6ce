import os
import ssl
from datetime import datetime

import pytest

from grt.home.folder import Home
from grt.home.policy_editor import revoke
from grt_trust import tls
from grt_trust.attestation.policy import load_policy
from grt_trust.boot.certificates import Credential, Role, subject_id
from grt_trust.boot.dice import BootMode
from grt_trust.errors import ChannelBroken, Refused
from grt_trust.identity import DeviceIdentity, RecorderIdentity
from grt_trust.os.framing import MAX_FRAME
from grt_trust.tls import Channel, Endpoint
from support.parties import booted, fused, trust

UNTRUSTED_RECORDER = "the recorder is not trusted by this device: "
UNTRUSTED_DEVICE = "the recorder does not trust this device: "


def converse(client, server):
    """Carry bytes until both are silent. Each side's result is its messages, or its failure."""
    results = {client: [], server: []}
    for _ in range(3):
        for source, sink in ((client, server), (server, client)):
            try:
                results[sink] += sink.feed(source.drain())
            except (Refused, ChannelBroken) as error:
                results[sink] = error
    return results[client], results[server]


def assert_both_refuse(client, server, words, advice=("grt trust export", "grt trust add")):
    client.send(b"private")
    for result in converse(client, server):
        assert isinstance(result, Refused), result
        assert str(result).startswith(words)
        assert all(command in str(result) for command in advice)
    assert not server.established


def posing(home, credential, *, server):
    return Endpoint(credential, load_policy(home), server=server).channel()


def bare_channel(home, context):
    return Channel(context, load_policy(home), server=False)


def bare_client(home):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(home / "root.pem")
    context.set_alpn_protocols([tls.PROTOCOL])
    return context


@pytest.fixture
def pair(home):
    client, server = DeviceIdentity.load(home).channel(), RecorderIdentity.load(home).channel()
    assert converse(client, server) == ([], [])
    assert client.established and server.established
    return client, server


def test_the_first_message_leaves_with_the_handshakes_last_flight(home):
    client, server = DeviceIdentity.load(home).channel(), RecorderIdentity.load(home).channel()
    client.send(b"a private marker")
    hello = client.drain()
    assert server.feed(hello) == []
    assert client.feed(server.drain()) == []
    finished = client.drain()
    assert server.feed(finished) == [b"a private marker"]
    assert b"marker" not in hello + finished
    assert server.drain() == b"", "a session ticket was sent"
    assert server.peer.id == DeviceIdentity.load(home).id


def test_messages_of_any_size_arrive_whole_and_in_order(pair):
    client, server = pair
    messages = [b"", os.urandom(3 << 20), *(b"%d" % number for number in range(20_000))]
    for message in messages:
        client.send(message)
        server.send(message)
    assert converse(client, server) == (messages, messages)


def test_ciphertext_may_arrive_a_byte_at_a_time(home):
    client, server = DeviceIdentity.load(home).channel(), RecorderIdentity.load(home).channel()
    client.send(b"up")
    server.send(b"down")
    received = []
    for source, sink in [(client, server), (server, client)] * 2:
        for byte in source.drain():
            received += sink.feed(bytes([byte]))
    assert received == [b"up", b"down"]


def test_enrolment_takes_trust_in_both_directions_and_no_restart(home, new_home):
    guest, recorder = new_home(), RecorderIdentity.load(home)
    assert_both_refuse(DeviceIdentity.load(guest).channel(), recorder.channel(), UNTRUSTED_RECORDER)
    trust(guest, home)
    assert_both_refuse(DeviceIdentity.load(guest).channel(), recorder.channel(), UNTRUSTED_DEVICE)
    trust(home, guest)
    client, server = DeviceIdentity.load(guest).channel(), recorder.channel()
    client.send(b"hello")
    assert converse(client, server) == ([], [b"hello"])
    assert server.peer.id == DeviceIdentity.load(guest).id


def test_nothing_is_sent_to_an_untrusted_recorder(home, new_home):
    client, server = DeviceIdentity.load(new_home()).channel(), RecorderIdentity.load(home).channel()
    client.send(bytes(1000))
    server.feed(client.drain())
    with pytest.raises(Refused):
        client.feed(server.drain())
    assert 0 < len(client.drain()) < 40


@pytest.mark.parametrize("role", [Role.RECORDER_TLS, Role.DEVICE_TLS])
def test_a_device_cannot_certify_itself_a_recorder(home, role):
    server = posing(home, booted(home, "device").leaf(role), server=True)
    assert_both_refuse(DeviceIdentity.load(home).channel(), server, UNTRUSTED_RECORDER)


def test_a_recorders_keys_serve_one_role_each(home):
    tls, signer = map(booted(home, "recorder").leaf, (Role.RECORDER_TLS, Role.RECORDER_SIGNING))
    assert converse(DeviceIdentity.load(home).channel(), posing(home, tls, server=True)) == ([], [])
    assert_both_refuse(
        DeviceIdentity.load(home).channel(), posing(home, signer, server=True), UNTRUSTED_RECORDER
    )
    for key in (tls, signer, booted(home, "recorder").leaf(Role.DEVICE_TLS)):
        assert_both_refuse(
            posing(home, key, server=False), RecorderIdentity.load(home).channel(), UNTRUSTED_DEVICE
        )


def test_a_chain_is_of_no_use_without_its_key(home, new_home):
    own, other = (booted(folder, "device").leaf(Role.DEVICE_TLS) for folder in (home, new_home()))
    assert converse(posing(home, own, server=False), RecorderIdentity.load(home).channel()) == ([], [])
    with pytest.raises(ssl.SSLError, match="KEY_VALUES_MISMATCH"):
        posing(home, Credential(other.key, own.chain), server=False)
    grafted = Credential(other.key, (other.certificate, *own.chain[1:]))
    assert_both_refuse(
        posing(home, grafted, server=False), RecorderIdentity.load(home).channel(), UNTRUSTED_DEVICE
    )


@pytest.mark.parametrize("years", [(2001, 2002), (9001, 9002)])
def test_a_certificate_out_of_its_dates_is_refused(home, authority, redate, years):
    leaf = booted(home, "device").leaf(Role.DEVICE_TLS)
    stale = redate(fused(home, "device"), authority, *(datetime(year, 1, 1) for year in years))
    client = posing(home, Credential(leaf.key, (*leaf.chain[:-1], stale.certificate)), server=False)
    advice = ["grt init --request"] if years[0] < 9000 else []  # TLS has no alert for "not valid yet".
    assert_both_refuse(client, RecorderIdentity.load(home).channel(), UNTRUSTED_DEVICE, advice)


def test_a_device_that_the_policy_refuses_can_send_nothing_but_receives_the_reason(home):
    client, server = (
        DeviceIdentity.load(home, mode=BootMode.DEBUG).channel(),
        RecorderIdentity.load(home).channel(),
    )
    client.send(b"hello")
    _, refusal = converse(client, server)
    assert str(refusal).startswith(UNTRUSTED_DEVICE + "it booted in debug mode")
    assert not server.established
    server.send_last(b"debug")
    assert client.feed(server.drain()) == [b"debug"]


def test_nothing_is_sent_to_a_recorder_that_the_policy_refuses(home):
    client, server = (
        DeviceIdentity.load(home).channel(),
        RecorderIdentity.load(home, mode=BootMode.DEBUG).channel(),
    )
    client.send(b"private")
    refusal, received = converse(client, server)
    assert str(refusal).startswith(UNTRUSTED_RECORDER + "it booted in debug mode")
    assert received == []


def test_no_session_is_resumed(home):
    device, recorder = DeviceIdentity.load(home), RecorderIdentity.load(home)
    first = device.channel()
    assert converse(first, recorder.channel()) == ([], [])
    assert not first._tls.session.has_ticket


def test_a_policy_with_no_roots_admits_nobody(home, authority):
    recorder, device = RecorderIdentity.load(home), DeviceIdentity.load(home)
    revoke(Home(home), subject_id(authority.certificate))
    assert_both_refuse(device.channel(), recorder.channel(), UNTRUSTED_DEVICE)


def test_a_client_with_no_certificate_is_refused(home):
    client = bare_channel(home, bare_client(home))
    assert_both_refuse(
        client, RecorderIdentity.load(home).channel(), UNTRUSTED_DEVICE + "it showed no certificate"
    )


def test_tls_1_2_is_not_spoken(home):
    context = bare_client(home)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    results = converse(bare_channel(home, context), RecorderIdentity.load(home).channel())
    assert all(isinstance(result, ChannelBroken) and "protocol" in str(result) for result in results)


def test_another_version_of_the_protocol_is_not_spoken(home, monkeypatch):
    server = RecorderIdentity.load(home).channel()
    monkeypatch.setattr(tls, "PROTOCOL", "grt/2")
    for result in converse(DeviceIdentity.load(home).channel(), server):
        assert isinstance(result, ChannelBroken) and "same release" in str(result)


@pytest.mark.parametrize("party", [DeviceIdentity, RecorderIdentity])
def test_garbage_breaks_the_channel(home, party):
    with pytest.raises(ChannelBroken):
        party.load(home).channel().feed(b"HTTP/1.1 400 Bad Request\r\n\r\n")


def test_a_recorded_handshake_cannot_be_played_again(home):
    recorder = RecorderIdentity.load(home)
    client, server = DeviceIdentity.load(home).channel(), recorder.channel()
    server.feed(hello := client.drain())
    client.feed(server.drain())
    server.feed(finished := client.drain())
    assert server.established
    with pytest.raises(ChannelBroken):
        recorder.channel().feed(hello + finished)


@pytest.mark.parametrize("fault", ["altered", "repeated", "dropped", "reflected", "of another stream"])
def test_a_record_out_of_place_breaks_the_channel_for_good(home, pair, fault):
    client, server = pair

    def record(sender, message):
        sender.send(message)
        return sender.drain()

    def second_of_another_stream():
        other = DeviceIdentity.load(home).channel()
        converse(other, RecorderIdentity.load(home).channel())
        record(other, b"1")
        return record(other, b"2")

    first, second, third = (record(client, message) for message in (b"1", b"2", b"3"))
    assert server.feed(first) == [b"1"]
    wrong = {
        "altered": lambda: second[:-1] + bytes([second[-1] ^ 1]),
        "repeated": lambda: first,
        "dropped": lambda: third,
        "reflected": lambda: record(server, b"2"),
        "of another stream": second_of_another_stream,
    }[fault]()
    for attempt in (lambda: server.feed(wrong), lambda: server.feed(second), lambda: server.send(b"")):
        with pytest.raises(ChannelBroken):
            attempt()
    with pytest.raises(ChannelBroken):
        client.feed(server.drain())


def test_a_message_above_the_limit_is_not_sent(pair):
    with pytest.raises(ChannelBroken, match="above the limit"):
        pair[0].send(bytes(MAX_FRAME + 1))


def test_a_message_above_the_limit_is_not_received(home):
    client, server = DeviceIdentity.load(home).channel(), RecorderIdentity.load(home).channel(limit=100)
    client.send(bytes(100))
    assert converse(client, server) == ([], [bytes(100)])
    client.send(bytes(101))
    with pytest.raises(ChannelBroken, match="above the limit"):
        server.feed(client.drain())


def test_an_unauthenticated_peer_has_no_id(home):
    with pytest.raises(RuntimeError, match="established"):
        _ = RecorderIdentity.load(home).channel().peer
