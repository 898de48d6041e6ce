"""What the compiler concludes from sizes that it assumes to be equal."""

import contextlib
import itertools
import random

import pytest

from gpuspec.size_formulas import Evaluator
from gpuspec.sizes import MAX_MAGNITUDE, Cell, SizeVaries, bounds, minimum, size_in
from gpustack.compiler.assumptions import ALWAYS, Assumptions, SizesUnified, equal
from support.random_formulas import random_cells, random_formulas, random_values
from support.random_shaders import ROUNDS, SEED


def assume_equal(assumptions, a, b):
    with assumptions.lowering(1, ALWAYS), contextlib.suppress(SizesUnified):
        return equal(assumptions.simplify(a), assumptions.simplify(b))
    return True


def test_simplifying_changes_no_value_where_the_assumptions_hold():
    changed = 0
    for number in range(300 * ROUNDS):
        rng = random.Random(f"{SEED}#{number}")
        cells = random_cells(rng)
        values, assumptions, defined = random_values(rng, cells), Assumptions(), []
        evaluate = Evaluator(values)
        for size, plain in random_formulas(rng, cells, 12):
            if max(map(abs, bounds(size))) >= MAX_MAGNITUDE:
                break
            with contextlib.suppress(ZeroDivisionError):
                plain(values)
                defined.append(size)
        with contextlib.suppress(SizeVaries):
            for _ in range(3):
                a, b = rng.sample(defined, 2)
                assert assume_equal(assumptions, a, b + evaluate(a) - evaluate(b))
                simplified = list(map(assumptions.simplify, defined))
                assert list(map(evaluate, simplified)) == list(map(evaluate, defined))
                changed += simplified != defined
        assert all(
            evaluate(check.low) <= evaluate(check.value) <= evaluate(check.high)
            for check in assumptions.checks
        )
    assert changed > 300


@pytest.mark.parametrize("high", range(8, 16))
def test_equalities_may_form_a_circle(high):
    """Which of two operations replaces the other depends on their digests, and so on `high`."""
    a, b, c = (size_in(Cell(number, 0, high)) for number in (6, 7, 8))
    assumptions = Assumptions()
    assume_equal(assumptions, minimum(a, c), minimum(b, c))
    assume_equal(assumptions, a, b)
    assert assumptions.simplify(minimum(a, c)) == assumptions.simplify(minimum(b, c))


def test_an_endless_chain_of_equalities_is_refused():
    cells, assumptions = [size_in(Cell(number, 0, 9)) for number in range(1000, 5, -1)], Assumptions()
    for later, earlier in itertools.pairwise(cells):
        assume_equal(assumptions, later, earlier)
    with pytest.raises(SizeVaries, match="limit"):
        assumptions.simplify(cells[0])
