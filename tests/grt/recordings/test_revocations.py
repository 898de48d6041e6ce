"""Signed lists of revocations on their way from real recorders to real TEEs."""

import asyncio
import errno
import threading

import aiohttp
import msgspec
import pytest
from aiohttp import test_utils, web
from hypothesis import given, settings
from hypothesis import strategies as st

from client_tee.protocol import commands
from cloud_recorder.server.handing_on import HEADER, MAX_AUTHORITIES, Subscription, request_headers
from gpushim.messages import Failed, Finished
from grt.errors import TrustError
from grt.home.folder import Home
from grt.home.policy_editor import revoke
from grt.home.revocation_lists import MAX_LISTS_IN_A_MINUTE, ListReceiver
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.recordings.remote.connect import dial
from grt.recordings.remote.endpoint import Route
from grt.recordings.remote.link import Link
from grt.tee.attestation_report import make_report
from grt_trust.attestation.revocations import MAX_IDS, MAX_MEASUREMENTS
from support.authorities import Authority, install, recorder_id, require
from support.parties import trust
from support.service import Phone, recorder, tiny

COLD = RecordOptions(cold=True)


@pytest.fixture(scope="module")
def maker(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("maker"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("stranger"))


@pytest.fixture(scope="module")
def cloud(maker, stranger, tmp_path_factory):
    machine = maker.machine(tmp_path_factory.mktemp("cloud"), recorder=True)
    trust(machine.home, stranger.home)
    with recorder(machine) as running:
        yield running


@pytest.fixture
def phone(maker, tmp_path):
    return maker.machine(tmp_path / "phone")


def provider_of(machine, url):
    return RecordingProvider(Home(machine.home), url)


def test_a_stale_device_records_only_once_the_recorder_has_a_fresh_list(maker, cloud, phone):
    require(phone, "recorders", "max_revocation_age_days = 7")
    with provider_of(phone, cloud.url) as provider:
        install(phone, install(cloud.device, maker.sign(days_old=8)))
        with pytest.raises(TrustError, match="at most 7 days' age, and list"):
            provider.record(tiny(), COLD)
        fresh = install(cloud.device, maker.sign(days_old=6))
        assert provider.record(tiny(), COLD).report["attempts"] == 1
    assert maker.list_in(phone) == fresh


@pytest.mark.slow
def test_the_longest_list_costs_its_bytes_once_and_no_round_trip(maker, cloud, phone):
    require(phone, "recorders", "max_revocation_age_days = 7")
    code = tuple(f"{number:064x}" for number in range(MAX_MEASUREMENTS))
    size = len(install(cloud.device, maker.sign(code=code, others=MAX_IDS)).canonical())
    options = RecordOptions(cold=True, link=Link(0.001, 20e6))
    with provider_of(phone, cloud.url) as provider:
        behind, current = (provider.record(tiny(), options).report for _ in range(2))
    assert behind["blocking_round_trips"] == current["blocking_round_trips"]
    assert behind["bytes_received"] - current["bytes_received"] == pytest.approx(size, abs=2000)
    assert behind["seconds"] > 8 * size / 20e6
    install(cloud.device, maker.sign())


@pytest.mark.slow
def test_a_device_learns_of_a_revoked_recorder_from_another(maker, cloud, phone, tmp_path):
    rogue = maker.machine(tmp_path / "rogue", recorder=True)
    with rogue.serving() as (url, _), provider_of(phone, url) as running:
        kept = running.record(tiny(), COLD).data
        listed = install(cloud.device, maker.sign(recorder_id(rogue)))
        running.tee.open(kept)
        with provider_of(phone, cloud.url) as other:
            honest = other.record(tiny(), COLD).data
        revoked = f"{recorder_id(rogue)} is revoked by list {listed.number}"
        with pytest.raises(TrustError, match=revoked):
            running.tee.open(kept)
        with pytest.raises(TrustError, match=revoked):
            running.record(tiny(), COLD)
        running.tee.open(honest)


@pytest.mark.slow
def test_a_list_binds_only_its_own_authoritys_subjects(maker, stranger, cloud, phone):
    trust(phone.home, stranger.home)
    foreign = install(cloud.device, stranger.sign(recorder_id(cloud.device), Home(phone.home).device))
    with provider_of(phone, cloud.url) as provider:
        recording = provider.record(tiny(), COLD).data
        assert stranger.list_in(phone) == foreign
        install(phone, maker.sign(recorder_id(cloud.device)))
        with pytest.raises(TrustError, match="is revoked by list"):
            provider.tee.open(recording)


def test_a_tee_checks_lists_itself_never_goes_back_and_keeps_its_policys_digest(
    maker, stranger, cloud, phone
):
    home, signer = Home(phone.home), recorder_id(cloud.device)
    with provider_of(phone, cloud.url) as provider:
        tee, recording = provider.tee, provider.record(tiny(), COLD).data
        before = make_report(home, tee, "00" * 16)["policy"]
        older, revoking = maker.sign(), maker.sign(signer)
        forged = msgspec.structs.replace(older, ids=(signer,))
        useless = [forged.canonical(), stranger.sign(signer).canonical(), b"\xff"]
        tee.invoke(commands.TakeRevocations(useless), commands.Done)
        tee.open(recording)
        tee.invoke(commands.TakeRevocations([revoking.canonical(), older.canonical()]), commands.Done)
        with pytest.raises(TrustError, match=f"revoked by list {revoking.number}"):
            tee.open(recording)
        assert make_report(home, tee, "00" * 16)["policy"] == before


@pytest.mark.slow
def test_a_home_that_cannot_store_a_list_applies_it_all_the_same(maker, cloud, phone, monkeypatch):
    def read_only(_folder):
        raise OSError(errno.EROFS, "Read-only file system")  # Permissions would not stop root.

    require(phone, "recorders", "max_revocation_age_days = 7")
    install(cloud.device, maker.sign())
    with provider_of(phone, cloud.url) as provider:
        monkeypatch.setattr("grt_trust.identity_store.locked", read_only)
        assert provider.record(tiny(), COLD).data and not maker.list_in(phone)


async def test_useless_lists_change_nothing_and_stop_no_recording(maker, stranger, cloud, phone):
    signer = recorder_id(cloud.device)
    older, held = maker.sign(signer), install(phone, maker.sign())
    forged = msgspec.structs.replace(held, number=held.number + 1, ids=(signer,))
    texts = [each.canonical().decode() for each in (older, forged, stranger.sign(signer))]

    async def carry(source, sink):
        async for message in source:
            await sink.send_bytes(message.data)

    async def gateway(request):
        await (near := web.WebSocketResponse(timeout=0.01)).prepare(request)
        for text in [*texts, "", "[" * 100_000, " " * (3 << 19), *["{}"] * 1000]:
            await near.send_str(text)
        async with aiohttp.ClientSession() as http:
            far = await http.ws_connect(cloud.url)
            await asyncio.gather(carry(near, far), carry(far, near), return_exceptions=True)
        return near

    async with test_utils.RawTestServer(gateway) as server:
        with provider_of(phone, f"ws://127.0.0.1:{server.port}") as provider:
            assert (await asyncio.to_thread(provider.record, tiny(), COLD)).report["attempts"] == 1
    assert maker.list_in(phone) == held and len(list((phone.home / "hardware/revocations").iterdir())) == 1


def test_only_so_many_lists_of_a_connection_are_examined(maker, phone):
    lists = ListReceiver(Home(phone.home))
    for _ in range(MAX_LISTS_IN_A_MINUTE - 1):
        lists.take(b"{}")
    last, beyond = maker.sign(), maker.sign()
    lists.take(last.canonical())
    lists.take(beyond.canonical())
    assert maker.list_in(phone) == last


async def test_a_recorder_sends_only_what_was_asked_for_and_is_newer(maker, cloud):
    listed = install(cloud.device, maker.sign())

    async def texts_for(held):
        async with dial(Route(cloud.url, None, threading.Event()), held) as websocket:
            await websocket.ping()
            texts = []
            while (message := await websocket.receive()).type is aiohttp.WSMsgType.TEXT:
                texts.append(message.data.encode())
            return texts

    assert await texts_for({maker.id: listed.number - 1}) == [listed.canonical()]
    for held in ({}, {maker.id: listed.number}, {"0" * 40: 0}):  # A device of release 0.1 sends no header.
        assert await texts_for(held) == []


def test_a_request_does_not_name_an_authority_whose_key_is_in_the_home(maker, stranger, phone, tmp_path):
    own = Authority(tmp_path)
    assert request_headers(ListReceiver(Home(own.home)).held()) == {}
    trust(own.home, stranger.home)
    assert ListReceiver(Home(own.home)).held() == {stranger.id: 0}
    number = install(phone, maker.sign()).number
    assert request_headers(ListReceiver(Home(phone.home)).held()) == {HEADER: f"{maker.id}={number}"}
    many = request_headers({f"{each:040x}": 2**53 - 1 for each in range(200)})[HEADER]
    assert len(many) < 4000 and many.count("=") == MAX_AUTHORITIES


@settings(max_examples=50, derandomize=True, deadline=None)
@given(junk=st.text("=0a٣ -\n", max_size=60))
def test_an_unreadable_entry_of_the_header_spoils_no_other(maker, stranger, junk):
    listed = maker.sign()
    subscription = Subscription({HEADER: f"{junk}, {maker.id}=0,{stranger.id}=x{junk}"})
    assert subscription.due([listed, stranger.sign()]) == [listed.canonical()]
    assert subscription.due([listed]) == []


@pytest.mark.parametrize("by_list", [True, pytest.param(False, marks=pytest.mark.slow)])
async def test_a_recorder_does_not_sign_for_a_device_that_was_revoked_meanwhile(maker, cloud, by_list):
    lost, honest = (Phone(maker, f"{name}-{by_list}") for name in "ab")
    async with lost.call(cloud.url) as losing, honest.call(cloud.url) as going_on:
        await losing.next_message()
        if by_list:
            install(cloud.device, maker.sign(lost.identity.id))
        else:
            revoke(Home(cloud.device.home), lost.identity.id)
        refusal, finished = await asyncio.gather(losing.finish(), going_on.finish())
    assert isinstance(finished, Finished) and isinstance(refusal, Failed) and refusal.blame == "trust"
    assert f"no longer trusts this device: its id {lost.identity.id} is revoked" in refusal.reason
