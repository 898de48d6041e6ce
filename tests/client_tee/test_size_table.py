"""The TEE with a hostile size table in a recording, and with a host that lies about shapes."""

import hashlib
import random
from collections import Counter
from functools import cache

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from client_tee.platforms.simulated import SimulatedPlatform
from client_tee.protocol import commands
from client_tee.protocol.commands import Done, Failure, Get, IoMap, Put, Ran, Run, SetShapes
from client_tee.service import TeeService
from gpuspec.size_table import MAX_CELLS, NO_LIMIT
from gpuspec.skus import DEFAULT_SKU
from grt_trust.attestation.authority import provision
from grt_trust.boot.measurement import measure
from grt_trust.identity import DeviceIdentity, RecorderIdentity
from grt_trust.signed_file import sign
from replayer.actions import WriteMemory
from replayer.recording import STATUS_SIZE
from replayer.verify import RECORDING
from simgpu.memory import NORMAL_BASE
from support.hostile import altered
from support.loopback import TracedGpu, record
from support.networks import oracle
from support.random_shaders import ROUNDS, SEED
from support.ranged_model import ranged_feeds, ranged_model, ranged_split

PLAIN = IoMap([0], [0, 1], [])


@cache
def recorded():
    return record(ranged_split().skeleton, "md", chain=0).result


class Bench:
    """A TEE in this process. Its accesses to memory must each lie inside one binding, or be a layer's."""

    def __init__(self, folder):
        provision(folder, DEFAULT_SKU)
        device, self._signer = DeviceIdentity.load(folder), RecorderIdentity.load(folder).signer
        self.honest = replace(recorded(), device=device.id, stack_measurement=measure("recorder").measurement)
        self.window, self.strays, self._places = memoryview(bytearray(4096)), [], []
        gpu = TracedGpu()
        self.tee = TeeService(SimulatedPlatform(device, gpu), self.window)
        view = gpu.memory.view

        def watched(address, size):
            inside = any(start <= address <= address + size <= start + room for start, room in self._places)
            if self._places and not inside:
                self.strays.append((address, size))
            return view(address, size)

        gpu.memory.bus_view = view  # The GPU's own accesses are not watched.
        gpu.memory.view = watched

    def open(self, body, kind=RECORDING):
        self._places = []
        return self.tee.answer(commands.Open(sign(kind, msgspec.msgpack.encode(body), self._signer)))

    def load(self, body, io_map=PLAIN):
        """Returns the answer to the last step that was tried."""
        if isinstance(answer := self.open(body), Failure):
            return answer
        weights = b"".join(weight.tobytes() for weight in ranged_split().weights())
        self.window[: len(weights)] = weights
        self.tee.answer(commands.Load(hashlib.sha256(ranged_split().skeleton).hexdigest()))
        self.tee.answer(Put("weights", 0, len(weights)))
        answer = self.tee.answer(commands.SetUp([io_map]))
        bindings = (*body.inputs, *body.outputs, body.size_table)
        self._places = [(body.status_address, STATUS_SIZE), *((it.address, it.size) for it in bindings)]
        actions = (action for segment in body.layers for action in segment.actions)
        self._places += [(it.address, len(it.data)) for it in actions if isinstance(it, WriteMemory)]
        return answer

    def run(self, x, **fields):
        self.window[: x.nbytes] = x.tobytes()
        return self.tee.answer(Run(0, x.nbytes, shapes=[x.shape], **fields))


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("home"))


def with_layout(body, **fields):
    return replace(
        body, size_table=replace(body.size_table, layout=replace(body.size_table.layout, **fields))
    )


def test_an_honest_host_gets_the_answers(bench):
    assert bench.load(bench.honest) == Done()
    for feeds in ranged_feeds():
        want = oracle(ranged_model(), feeds)
        assert bench.run(feeds["x"]).shapes == [want["y"].shape, want["found"].shape]
        np.testing.assert_allclose(
            np.frombuffer(bench.window, "f4", want["y"].size), want["y"].ravel(), 0, 1e-5
        )
    assert not bench.strays


@pytest.mark.parametrize(
    "fields",
    [
        *({"cells": count} for count in (-1, 0, 7, MAX_CELLS + 1)),
        *({"input_ranges": (ends, (3, 9))} for ends in ((-1, 3), (3, 1), (1, NO_LIMIT + 1))),
        {"input_ranges": ((1, 3),)},
        *(
            {"inputs": shapes}
            for shapes in ((), ((-6, -7, 4),) * 2, ((-4, -7, 4),), ((-6, -8, 4),), ((1,) * 13,))
        ),
        {"inputs": ((3, 9, 5),)},
        {"inputs": ((1 << 40,),)},
        *({"outputs": shapes} for shapes in ((), ((-1,), (1,)), ((-MAX_CELLS,), (1,)), ((1 << 20,), (1,)))),
    ],
    ids=str,
)
def test_a_layout_that_does_not_fit_is_refused(bench, fields):
    assert "size table does not fit" in bench.open(with_layout(bench.honest, **fields)).cause.reason


def test_a_table_in_a_bad_place_is_refused(bench):
    honest = bench.honest
    for address, cause in (
        (honest.inputs[0].address, "overlaps"),
        (honest.outputs[1].address + 8, "overlaps"),
        (honest.status_address - 8, "overlaps"),
        (honest.size_table.address + 4, "aligned"),
        (NORMAL_BASE, "outside secure memory"),
        (-8, "outside secure memory"),
    ):
        refusal = bench.open(replace(honest, size_table=replace(honest.size_table, address=address))).cause
        assert refusal.blame == "trust" and cause in refusal.reason


def test_version_1_has_no_table(bench):
    assert "version 1" in bench.open(bench.honest, RECORDING._replace(version=1)).cause.reason


@pytest.mark.parametrize(
    "shapes",
    [
        [(0, 3, 4)],
        [(4, 3, 4)],
        [(1, 3, 5)],
        [(-1, -3, 4)],
        [(1, 3)],
        [(1, 3, 4, 1)],
        [(1 << 63, 3, 4)],
        [],
        [()] * 2,
    ],
    ids=str,
)
def test_a_bad_shape_is_refused_and_the_model_stays(bench, shapes):
    bench.load(bench.honest)
    assert "has not been given" in bench.tee.answer(Run(0, 0)).cause.reason
    for command in (SetShapes("inputs", shapes), Run(0, 0, shapes=shapes)):
        assert bench.tee.answer(command).cause.blame == "input"
    assert isinstance(bench.run(np.ones((1, 3, 4), "f4")), Ran)


def test_any_seed_will_do(bench):
    bench.load(bench.honest)
    assert isinstance(bench.run(np.ones((1, 3, 4), "f4"), seed=((1 << 64) - 1, NO_LIMIT)), Ran)
    assert isinstance(bench.run(np.ones((1, 3, 4), "f4")), Ran)


def test_a_negative_index_does_not_borrow_the_room_of_an_output(bench):
    wide = with_layout(bench.honest, input_ranges=((1, 99), (3, 9)))
    assert np.prod(wide.inputs[0].shape) < 4 * 9 * 4 <= np.prod(wide.outputs[-1].shape)
    bench.load(wide, IoMap([-1], [0], []))
    assert isinstance(bench.tee.answer(SetShapes("inputs", [(4, 9, 4)])), Failure)


def test_two_outputs_cannot_become_one_input(bench):
    """Only the shape of the second would be checked against the room of the input."""
    outputs = (
        replace(bench.honest.outputs[0], shape=(1,)),
        replace(bench.honest.outputs[1], dtype="float32"),
    )
    body = with_layout(replace(bench.honest, outputs=outputs), outputs=((1,), (-6, -7, 4)))
    for target in (0, -1):
        assert "the same input" in bench.load(body, IoMap([], [], [(0, 0), (1, target)])).cause.reason


def random_command(rng):
    def number(usual):
        return rng.choice((0, 1, -1, 48, 432, 433, 4097, 1 << 63)) if rng.random() < 0.1 else usual

    shape = (number(rng.randint(1, 3)), number(rng.randint(3, 9)), number(4))
    part, extent = rng.choice(("inputs", "state")), (number(0), number(rng.choice((0, 48, 432))))
    return rng.choice(
        (
            SetShapes(part, [shape], number(0)),
            Put(part, *extent, number(0)),
            Get(*extent, rng.choice(("outputs", "state"))),
            Run(*extent, rng.choice((None, None, (0, number(1)))), number(0), rng.choice((None, [shape]))),
            Run(0, 0, shapes=[shape]),
        )
    )


def test_a_hostile_host_with_a_hostile_table_stays_inside_the_bindings(bench):
    answers, table = Counter(), msgspec.msgpack.encode(bench.honest.size_table)
    for number in range(60 * ROUNDS):
        rng = random.Random(f"{SEED}#{number}")
        try:
            hostile = msgspec.msgpack.decode(
                altered(table, rng, number % 3), type=type(bench.honest.size_table)
            )
        except msgspec.ValidationError:
            continue
        io_map = rng.choice((PLAIN, PLAIN, IoMap([], [1], [(0, 0)]), IoMap([0, -1], [-1, 0, 0], [(0, -1)])))
        answer = bench.load(replace(bench.honest, size_table=hostile), io_map)
        if answer == Done():  # Most other commands make sense only after a run.
            answers[type(answer := bench.tee.answer(Run(0, 0, shapes=[(3, 9, 4)])))] += 1
        for _ in range(20):
            if isinstance(answer, Failure) and answer.cause.blame != "input":
                break
            answers[type(answer := bench.tee.answer(random_command(rng)))] += 1
        assert not bench.strays, number
    assert min(answers[kind] for kind in (Ran, Done, Failure)) > 10
