"""A request's choices, at a host that refuses some of them as busy. The tests order its replies."""

import asyncio
from types import SimpleNamespace

import pytest

from grt.hosted.errors import HostBusy
from grt.hosted.proxy import bodies
from grt.hosted.proxy.completions import Completer


class ScriptedCompleter(Completer):
    """The second choice is refused so many times, and only once the first has ended."""

    def __init__(self, refusals):
        self._conversations = SimpleNamespace(slots=2, context=10, words=10)
        self._tokeniser = None
        self._first_has_ended = asyncio.Event()
        self.refusals, self.answered = refusals, []

    async def _answer(self, choice, *_):
        if choice.number == 0:
            await asyncio.sleep(0)  # The second is sent meanwhile.
            self._first_has_ended.set()
        else:
            await self._first_has_ended.wait()
            if self.refusals:
                self.refusals -= 1
                raise HostBusy("this user has 1 request under way")
        self.answered.append(choice.number)


class CompleterAtABusyHost(ScriptedCompleter):
    """Every choice waits in the host's queue, and is then turned away."""

    async def _answer(self, choice, *_):
        self.refusals += 1
        await asyncio.sleep(0)
        raise HostBusy("the request has waited for 600 s")


TWO_CHOICES = bodies.parse(b'{"prompt": [1], "n": 2}', bodies.CompletionBody)


async def test_a_choice_that_the_others_crowded_out_is_sent_again_though_they_have_ended():
    await (completer := ScriptedCompleter(refusals=1)).complete(TWO_CHOICES, None)
    assert completer.answered == [0, 1]


async def test_a_choice_that_is_refused_alone_fails_the_request():
    with pytest.raises(HostBusy):
        await ScriptedCompleter(refusals=2).complete(TWO_CHOICES, None)


async def test_no_choice_queues_twice_at_a_host_that_answers_none():
    with pytest.raises(HostBusy):
        await (completer := CompleterAtABusyHost(refusals=0)).complete(TWO_CHOICES, None)
    assert completer.refusals == 2
