import asyncio
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grt.errors import InputError
from grt.recordings.remote.link import MAX_BITS_PER_SECOND, MAX_RTT, MIN_BITS_PER_SECOND, Link
from grt.recordings.remote.link_emulator import LinkDirection

seeded = settings(derandomize=True, deadline=None, database=None)


class VirtualClock:
    def __init__(self):
        self.time = 0.0

    def now(self):
        return self.time

    async def sleep_until(self, deadline):
        self.time = max(self.time, deadline)


async def arrivals(link, sent, handling=0.0):
    """Returns when each (time, size) of `sent` arrives at a receiver that spends `handling` on each."""
    clock, times = VirtualClock(), []

    async def deliver(_):
        times.append(clock.time)
        clock.time += handling

    direction = LinkDirection(link, deliver, clock)
    for clock.time, size in sent:
        direction.put(bytes(size))
    direction.close()
    clock.time = 0.0
    await direction.run()
    return times


@pytest.mark.parametrize(
    "text", ["wifi", " Wi-Fi", "20ms,80mbps", "80 Mbit/s, 20 ms", "0.02s,.08Gbps", "20000us,80000kb/s"]
)
def test_spellings_of_one_link(text):
    link = Link.parse(text)
    assert (link.rtt, link.bits_per_second) == pytest.approx((0.020, 80e6))


def test_the_cellular_link():
    assert Link.parse("cellular") == Link(0.050, 40e6)


@seeded
@given(st.integers(0, 10_000), st.integers(1, 1_000_000))
def test_any_link_within_bounds_parses(milliseconds, megabits):
    link = Link.parse(f"{milliseconds}ms,{megabits}mbps")
    assert (link.rtt, link.bits_per_second) == pytest.approx((milliseconds / 1000, megabits * 1e6))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "cannot understand") for text in ("", "5g", "20ms", "20,80", "20ms,30ms", "20ms,80mbps,x")),
        *((f"{delay},80mbps", "cannot understand") for delay in ("-1ms", "nanms", "infs", "9" * 400 + "s")),
        ("20ms,80MB/s", "count bytes"),
        ("11s,80mbps", "round trip"),
        ("20ms,0mbps", "cannot carry"),
        ("20ms,1001gbps", "cannot carry"),
    ],
)
def test_nonsense_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        Link.parse(text)


@seeded
@given(st.text() | st.from_regex(r"[-0-9.e]{1,6} ?[mu]?s,\s?[-0-9.e]{1,6}[kmg]?bps", fullmatch=True))
def test_any_text_is_a_sound_link_or_a_one_line_refusal(text):
    try:
        link = Link.parse(text)
    except InputError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert 0 <= link.rtt <= MAX_RTT
        assert MIN_BITS_PER_SECOND <= link.bits_per_second <= MAX_BITS_PER_SECOND


async def test_messages_queue_for_the_wire_but_travel_together():
    sent = [(0, 1000), (0, 2000), (0, 0)]
    assert await arrivals(Link(10, 8000), sent) == pytest.approx([6, 8, 8])


async def test_an_idle_wire_saves_up_no_bandwidth():
    assert await arrivals(Link(10, 8000), [(0, 1000), (100, 1000)]) == pytest.approx([6, 106])


async def test_a_slow_receiver_adds_no_delay_to_later_messages():
    assert await arrivals(Link(10, 8000), [(0, 1000)] * 3, handling=0.5) == pytest.approx([6, 7, 8])


@pytest.mark.parametrize("rtt", [0.001, 0.012])
async def test_a_real_round_trip_is_never_short(rtt):
    times = []

    async def echo(data):
        back.put(data)

    async def again(data):
        times.append(time.monotonic())
        if len(times) <= 10:
            there.put(data)
        else:
            there.close()
            back.close()

    there, back = LinkDirection(Link(rtt, 8e6), echo), LinkDirection(Link(rtt, 8e6), again)
    await again(bytes(1000))
    await asyncio.gather(there.run(), back.run())
    assert len(times) == 11
    assert times[-1] - times[0] >= 10 * (rtt + 0.002)


async def test_closing_delivers_what_is_in_flight_in_order():
    received = []

    async def deliver(data):
        received.append(data)

    direction = LinkDirection(Link(0.002, 1e9), deliver)
    sent = [b"", *(b"%d" % number for number in range(1000))]
    for data in sent:
        direction.put(data)
    direction.close()
    with pytest.raises(RuntimeError, match="closed"):
        direction.put(b"late")
    await direction.run()
    assert received == sent
