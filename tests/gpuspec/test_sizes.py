"""Formulas of sizes against plain integers. For a long run, set GRT_TEST_ROUNDS and GRT_TEST_SEED."""

import contextlib
import operator
import os
import random
import subprocess
import sys

import msgspec
import pytest

from gpuspec import sizes
from gpuspec.size_formulas import Evaluator, Formulas, Operate, ReadCell, Sum, put_back, take_out
from gpuspec.sizes import Cell, SizeVaries, bounds, maximum, minimum, size_in
from support.hostile import altered
from support.paths import ROOT
from support.random_formulas import random_cells, random_formulas, random_values
from support.random_shaders import ROUNDS, SEED

HUGE = (1, 2, 3, -1, 16, 1 << 31, 1 << 62, (1 << 63) - 1, -(1 << 62))


def generators(count):
    return (random.Random(f"{SEED}#{number}") for number in range(count * ROUNDS))


def small_cell(number):
    return Cell(number, 0, 2)


def test_formulas_give_what_plain_integers_give_and_lie_within_their_bounds():
    compared = 0
    for rng in generators(300):
        cells = random_cells(rng)
        formulas = random_formulas(rng, cells, 12)
        for values in (random_values(rng, cells) for _ in range(6)):
            evaluate = Evaluator(values)
            for size, plain in formulas:
                low, high = bounds(size)
                assert low <= evaluate(size) <= high
                if max(-low, high) >= sizes.MAX_MAGNITUDE:
                    break
                with contextlib.suppress(ZeroDivisionError):
                    assert evaluate(size) == plain(values)
                    compared += 1
    assert compared > 20_000


def test_bounds_hold_where_values_are_clamped():
    for rng in generators(200):
        cells = random_cells(rng)
        formulas = random_formulas(rng, cells, 12, HUGE)
        for values in (random_values(rng, cells) for _ in range(4)):
            for size, _ in formulas:
                assert sizes.lower(size) <= Evaluator(values)(size) <= sizes.upper(size)


def test_a_comparison_that_answers_is_right():
    answered = refused = 0
    for rng in generators(150):
        cells = random_cells(rng)
        formulas = [size for size, _ in random_formulas(rng, cells, 10)]
        evaluators = [Evaluator(random_values(rng, cells)) for _ in range(6)]
        for _ in range(20):
            a, b = rng.choice(formulas), rng.choice((*formulas, 0, 1, 5))
            compare = rng.choice((operator.lt, operator.le, operator.gt, operator.ge))
            try:
                answer = compare(a, b)
            except SizeVaries:
                refused += 1
                continue
            answered += 1
            assert all(compare(evaluate(a), evaluate(b)) == answer for evaluate in evaluators)
    assert min(answered, refused) > 500


def test_equal_sizes_are_one_formula():
    n, m = size_in(Cell(6, 0, 100)), size_in(Cell(7, 1, 8))
    assert (n + 1) * m - m == n * m
    assert n * m * 12 // (m * 3) == 4 * n
    assert n // 2 // 3 == n // 6
    assert (2 * n + 2) // 4 == (n + 1) // 2
    assert minimum(n, m) == minimum(m, n)
    assert (maximum(n, 0), minimum(m, 8), 4 * n % 2) == (n, m, 0)
    assert bounds(n - minimum(n, 5)) == (0, 95)
    assert bounds(n % 7) == (0, 6)


@pytest.mark.parametrize("use", [range, float, int, lambda n: n / 2, lambda n: n * 0.5, lambda n: [0][n]])
def test_whatever_needs_a_number_is_refused(use):
    with pytest.raises(SizeVaries):
        use(size_in(Cell(6, 0, 100)))


def stored(rng):
    """Returns some cells, a holder of random sizes, and its bytes."""
    cells = random_cells(rng)
    holder = tuple((size, 7) for size, _ in random_formulas(rng, cells, 12))
    return {cell.number: cell for cell in cells}, holder, msgspec.msgpack.encode(take_out(holder))


def restored(data, cell):
    return put_back(*msgspec.msgpack.decode(data, type=tuple[tuple[tuple[int, int], ...], Formulas]), cell)


def test_formulas_survive_storage_with_or_without_their_ranges():
    for rng in generators(100):
        cells, holder, data = stored(rng)
        again = restored(data, cells.__getitem__)
        assert again == holder and msgspec.msgpack.encode(take_out(again)) == data
        values = random_values(rng, cells.values())
        for (size, _), (unranged, _) in zip(holder, restored(data, Cell), strict=True):
            assert Evaluator(values)(unranged) == Evaluator(values)(size)


def test_the_stored_bytes_do_not_depend_on_the_process():
    script = """if True:
        import random, sys, msgspec
        from gpuspec.size_formulas import take_out
        from support.random_formulas import random_cells, random_formulas
        rng = random.Random(0)
        for _ in range(50):
            holder = tuple(size for size, _ in random_formulas(rng, random_cells(rng), 12))
            sys.stdout.buffer.write(msgspec.msgpack.encode(take_out(holder)))
    """
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=ROOT / "tests", env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second and len(first) > 5000


def test_altered_formulas_are_refused_or_can_be_evaluated():
    accepted = 0
    for rng in generators(300):
        cells, _, data = stored(rng)
        try:
            holder = restored(altered(data, rng, rng.randint(1, 3)), cells.__getitem__)
        except ValueError:
            continue
        accepted += 1
        evaluate = Evaluator(random_values(rng, cells.values()))
        assert all(sizes.lower(size) <= evaluate(size) <= sizes.upper(size) for size, _ in holder)
    assert 10 * ROUNDS < accepted < 250 * ROUNDS


def nested(levels):
    """Each level uses the one below three times, so a walk that forgets where it has been never ends."""
    steps = [ReadCell(6), Sum(((1, (0,)),))]
    for _ in range(levels):
        below = len(steps) - 1
        steps += [Operate("if", (below, below, below)), Sum(((1, (below + 1,)), (-1, (0,)), (1, ())))]
    return steps


def widest_sum(first_cell=0):
    return Sum(tuple((1, (first_cell + n,) * sizes.MAX_DEGREE) for n in range(sizes.MAX_TERMS)))


MANY_CELLS = [ReadCell(6 + n) for n in range(sizes.MAX_TERMS)]


@pytest.mark.parametrize(
    ("steps", "places", "cause"),
    [
        ([Sum(((1, (0,)),))], {}, "not defined"),
        ([ReadCell(6), Operate("min", (0, 0))], {}, "not defined"),
        ([ReadCell(6)], {0: 0}, "not defined"),
        ([Sum(()), Operate("if", (0, 0))], {}, "wrong number of operands"),
        ([ReadCell(6), Sum(((1, (0,)), (2, (0,))))], {}, "repeats a term"),
        ([Sum(())], {1: 0}, "no place"),
        (nested(sizes.MAX_DEPTH + 1), {}, "levels"),
        ([*MANY_CELLS, widest_sum(), *[Operate("max", (256, 256))] * 19_000], {}, "too complicated"),
    ],
    ids=["itself", "no sum", "a cell", "operands", "repeated", "no place", "deep", "wide"],
)
def test_hostile_formulas_are_refused(steps, places, cause):
    with pytest.raises(ValueError, match=cause):
        put_back((0,), Formulas(tuple(steps), places), small_cell)


@pytest.mark.parametrize("cell", [Cell, small_cell])
def test_the_deepest_formula_can_be_used(cell):
    steps = nested(sizes.MAX_DEPTH)
    (size,) = put_back((0,), Formulas(tuple(steps), {0: len(steps) - 1}), cell)
    assert sizes.lower(size) <= Evaluator({6: 1})(size) == 1 <= sizes.upper(size)
    assert put_back(*take_out((size,)), cell) == (size,)


def test_a_formula_too_long_to_refine_still_has_bounds():
    first, second = (sum(size_in(small_cell(start + n)) for n in range(200)) for start in (6, 300))
    assert repr(first - minimum(second, 5)) == "-5..400"


def test_numbers_cannot_grow_without_limit():
    size = size_in(small_cell(6))
    with pytest.raises(SizeVaries, match="too large"):
        for _ in range(100):
            size *= 1 << 62
