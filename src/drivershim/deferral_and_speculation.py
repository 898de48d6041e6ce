"""Defers a driver's register accesses and predicts their results, to save round trips to the device.

This is sections 4.1 to 4.3 of "Safe and Practical GPU Computation in TrustZone", called the paper here.
Accesses are queued, and a read yields a symbol: the *slot* in which the device will keep the value. A
*commit* sends the queue. When the driver *forces* a value, because it cannot go on without it, the recording
mode says whether to predict the value or to wait for it.

A prediction goes into the stream as a *guard*, ahead of all that depends on it. The device stops at a guard
that is wrong, which takes the place of the paper's taint tracking.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from drivershim.item_stream import ItemStream
from drivershim.memory_sync import SharedMemory
from drivershim.prediction_history import History, Situation
from drivershim.register_port import AccessSite
from drivershim.transcript import Transcript, slots_named, substitute
from drivershim.unrepeatable import UnrepeatableValues
from gpushim.messages import ProtocolError
from gpushim.modes import RecordingMode
from replayer.actions import Delay, Expect, Poll, Read, WaitForInterrupt, Write
from replayer.expressions import Expr, Op, Slot, evaluate, slots_in
from replayer.interpreter import Interpreter
from replayer.recording import MAX_TEXT

INTERRUPT_ORIGIN = "kernel:wait_for_interrupt"
FINAL_ORIGIN = "kernel:exit"

_READ, _WRITE, _POLL, _PREDICATE, _INTERRUPT, _OUTCOME = range(6)  # the kinds of event in the history


class _Question(NamedTuple):
    """A value that the driver needs, and the situation under which the history looks it up."""

    expr: Slot | Op
    situation: Situation
    reported: int | None  # None until the device has reported it


class Tunnel:
    """The `RegisterPort` that carries a rewritten driver's accesses to the device, and transcribes them."""

    def __init__(
        self,
        mode: RecordingMode,
        stream: ItemStream,
        history: History,
        transcript: Transcript,
        memory: SharedMemory,
        unrepeatable: UnrepeatableValues,
    ) -> None:
        # Set this to inject a misprediction. It is called with the wrong guard's position in the stream.
        self.corrupt_next_prediction: Callable[[int], None] | None = None
        self._mode = mode
        self._stream = stream
        self._history = history
        self._transcript = transcript
        self._memory = memory
        self._unrepeatable = unrepeatable
        self._numbers = itertools.count()
        # Reads in loops that the recorder runs get negative slots, so that all modes number the others alike.
        self._scratch_numbers = itertools.count(-1, -1)
        self._loop_slots: set[int] = set()
        self._slots_of_next_loop: set[int] = set()
        self._recorder_loop_results: dict[int, int] = {}  # by slot, which the device does not have
        # The reads whose values the history has not learnt yet: by slot, the read's index among its events.
        self._unlearnt: dict[int, int] = {}
        # `mds`, the paper's mode, predicts every read of a commit, whether or not the driver needs its value.
        self._queued_reads: dict[int, None] = {}
        # Every value found so far, by report or by prediction. Unlike `Transcript.expected`, it also has the
        # conditions tested on loops' results, and reads that the driver never acted on, which may differ on
        # replay.
        self._found: dict[Expr, int] = {}

    def read(self, site: AccessSite, register: int) -> Slot:
        number = next(self._numbers)
        self._unlearnt[number] = self._history.add_event(_READ, site.number, register)
        if self._mode.speculates and not self._mode.runs_ahead:
            self._queued_reads[number] = None
        action = Read(register, number)
        self._unrepeatable.note_read(site, action)
        self._transcript.add(action, _origin(site))
        self._queue(site, action)
        return Slot(number)

    def write(self, site: AccessSite, register: int, value: Expr) -> None:
        self._memory.sync()  # any write may be the one that makes the GPU look at memory
        self._history.add_event(_WRITE, site.number, register)
        value = substitute(value, self._transcript.expected)
        self._unrepeatable.note_write(register, value)
        self._transcript.add(Write(register, value), _origin(site))
        self._queue(site, Write(register, substitute(value, self._recorder_loop_results)))

    def new_loop_slot(self) -> Slot:
        number = next(self._numbers)
        self._loop_slots.add(number)
        self._slots_of_next_loop.add(number)
        return Slot(number)

    def poll(self, site: AccessSite, loop: Poll) -> None:
        self._history.add_event(_POLL, site.number)
        self._unrepeatable.note_poll(site, loop)
        self._transcript.add(loop, _origin(site))
        primed = set(slots_named([loop])) - self._slots_of_next_loop
        self._slots_of_next_loop = set()
        # A read *primes* a loop if it comes before the loop, and the loop uses its value, as the first one
        # does in `s = readl(r); while (s & BUSY) s = readl(r);`. It is as unpredictable as the number of
        # iterations, so it is not predicted with the commit's other reads.
        for number in primed:
            self._queued_reads.pop(number, None)
        if self._mode.speculates:
            self._stream.add(loop)
        else:
            self._poll_from_the_recorder(_origin(site), loop, primed)

    def force(self, site: AccessSite, value: Expr) -> int:
        self._unrepeatable.require_repeatable(site, value)
        return self._force(_origin(site), site.number, value)

    def barrier(self, site: AccessSite) -> None:
        if self._stream.uncommitted:
            self._settle(_origin(site), [])

    def delay(self, microseconds: int) -> None:
        self._transcript.add(Delay(microseconds))
        self._stream.add(Delay(microseconds))

    def wait_for_interrupt(self, timeout_us: int) -> int:
        """Returns the mask of the interrupt lines that rose, or 0 on a timeout."""
        number = next(self._numbers)
        self._unlearnt[number] = self._history.add_event(_INTERRUPT)
        action = WaitForInterrupt(timeout_us, number)
        self._transcript.add(action)
        self._stream.add(action)
        if not self._mode.runs_ahead:
            self._memory.wait_for_write_backs(INTERRUPT_ORIGIN)
            self._stream.commit_and_wait(INTERRUPT_ORIGIN)
        return self._force(INTERRUPT_ORIGIN, 0, Slot(number))

    def end_segment(self, label: str, jobs: int) -> None:
        """Ends the recording's current segment, after adding the memory writes that belong to it."""
        self._memory.sync()
        self._transcript.end_segment(label, jobs)

    def finish(self) -> None:
        """Returns once the device has confirmed every prediction."""
        self._stream.commit_and_wait(FINAL_ORIGIN)

    def _queue(self, site: AccessSite, action: Read | Write) -> None:
        self._stream.add(action)
        if not self._mode.defers:
            self._settle(_origin(site), [])

    def _force(self, origin: str, site_number: int, value: Expr) -> int:
        """Returns the expression's value, and makes the recording demand the same on every replay."""
        expected = self._transcript.expected
        value = substitute(value, expected)
        if isinstance(value, int):
            return value
        numbers = dict.fromkeys(slots_in(value))
        reads = [number for number in numbers if number not in self._loop_slots]
        questions = self._questions_about(reads)
        # A loop's number of iterations differs from run to run, so only the condition that the driver
        # tests on its results, the predicate, is predicted and recorded.
        is_new_predicate = len(reads) < len(numbers) and value not in self._found
        if is_new_predicate:
            situation = self._history.situation(self._history.add_event(_PREDICATE, site_number))
            questions.append(_Question(value, situation, self._reported_value(value)))
        if any(question.reported is None for question in questions):
            self._settle(origin, questions)
        else:
            self._learn(questions, [question.reported for question in questions])

        for number in reads:
            expected[number] = self._found[Slot(number)]
        result = evaluate(value, expected) if len(reads) == len(numbers) else self._found[value]
        if is_new_predicate:
            self._transcript.add(Expect(value, result), origin)
        self._history.add_event(_OUTCOME, site_number, result)
        return result

    def _questions_about(self, reads: Iterable[int]) -> list[_Question]:
        """Returns a question for each of these reads that has had none yet."""
        known = self._stream.log.slots
        return [
            _Question(Slot(number), self._history.situation(self._unlearnt.pop(number)), known.get(number))
            for number in reads
            if number in self._unlearnt
        ]

    def _settle(self, origin: str, questions: list[_Question]) -> None:
        """Commits, and answers the questions: by prediction if all can be predicted, else by waiting."""
        if self._queued_reads:
            questions = questions + self._questions_about(self._queued_reads)
            self._queued_reads.clear()
        answers = self._predict(questions)
        if answers is None:
            self._stream.commit_and_wait(origin)
            answers = [self._reported_value(question.expr) for question in questions]
        else:
            self._stream.commit(origin)
        self._learn(questions, answers)

    def _predict(self, questions: Sequence[_Question]) -> list[int | None] | None:
        """Returns the answers, and adds a guard for each guess. Returns None if any cannot be predicted."""
        confidence = self._mode.confidence
        if confidence is None:
            return None
        answers = [
            self._history.predict(question.situation, confidence)
            if question.reported is None
            else question.reported
            for question in questions
        ]
        if None in answers:
            return None
        for index, question in enumerate(questions):
            if question.reported is None:
                guess = _require_reported(answers[index])
                if self.corrupt_next_prediction:
                    self.corrupt_next_prediction(self._stream.position)
                    self.corrupt_next_prediction = None
                    guess ^= 1
                    answers[index] = guess
                self._stream.guard(Expect(question.expr, guess))
        return answers

    def _learn(self, questions: Sequence[_Question], answers: Sequence[int | None]) -> None:
        # Learning from a prediction is safe: a wrong one ends this run, and its history with it.
        for question, answer in zip(questions, answers, strict=True):
            value = _require_reported(answer)
            self._found[question.expr] = value
            self._history.learn(question.situation, value)

    def _reported_value(self, expr: Expr) -> int | None:
        """Returns the expression's value, or None if the device has not reported all of its slots."""
        try:
            return evaluate(expr, self._stream.log.slots)
        except KeyError:
            return None

    def _poll_from_the_recorder(self, origin: str, loop: Poll, primed: set[int]) -> None:
        """Runs a polling loop here, for modes that do not offload it. Each of its reads is a round trip."""
        known = self._stream.log.slots
        if not primed <= known.keys():
            self._stream.commit_and_wait(origin)
        interpreter = Interpreter(_BlockingBus(self._stream, self._scratch_numbers, origin))
        interpreter.slots.update((number, _require_reported(known.get(number))) for number in primed)
        interpreter.run(loop)
        known.update(interpreter.slots)
        self._recorder_loop_results.update(interpreter.slots)


class _BlockingBus:
    """The registers as a polling loop in the recorder sees them. Such a loop only reads and delays."""

    def __init__(self, stream: ItemStream, numbers: Iterator[int], origin: str) -> None:
        self._stream = stream
        self._numbers = numbers
        self._origin = origin

    def read(self, register: int) -> int:
        number = next(self._numbers)
        self._stream.add(Read(register, number))
        self._stream.commit_and_wait(self._origin)
        return _require_reported(self._stream.log.slots.get(number))

    def delay(self, microseconds: int) -> None:
        self._stream.add(Delay(microseconds))

    def write(self, register: int, value: int) -> None:
        raise TypeError("a polling loop cannot write")

    def wait_for_interrupt(self, timeout_us: int) -> int:
        raise TypeError("a polling loop cannot sleep on an interrupt")


def _require_reported(value: int | None) -> int:
    if value is None:
        raise ProtocolError("a report that lacks a value which was read")
    return value


@cache
def _origin(site: AccessSite) -> str:
    """Returns "file:function" in printable ASCII, as recordings and statistics name a place in the driver."""
    return f"{site.file}:{site.function}".encode("unicode_escape").decode()[-MAX_TEXT:]
