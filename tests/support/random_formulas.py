"""Seeded random formulas of sizes, each with its meaning in plain integers."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from gpuspec import sizes
from gpuspec.size_table import FIRST_SIZE
from gpuspec.sizes import Cell, size_in

POOL_HIGH = 12

# For each operation: how many operands it has, and what it does on sizes and on plain integers.
_OPERATIONS = (
    (2, operator.add, operator.add),
    (2, operator.sub, operator.sub),
    (2, operator.mul, operator.mul),
    (2, lambda a, b: sizes.apply_operation("//", (a, b)), operator.floordiv),
    (2, lambda a, b: a % b if b else a, operator.mod),
    (2, sizes.minimum, min),
    (2, sizes.maximum, max),
    (1, abs, abs),
    (1, operator.neg, operator.neg),
    (3, sizes.if_positive, lambda condition, then, otherwise: then if condition > 0 else otherwise),
)


class Formula(NamedTuple):
    size: int
    plain: Callable  # from the cells' values; raises ZeroDivisionError where the size is not defined


def random_cells(rng):
    """The last two share a pool."""
    lows = rng.choices((0, 0, 1, 1, 3, -4), k=3)
    cells = [Cell(FIRST_SIZE + n, low, low + rng.choice((1, 3, 9, 500))) for n, low in enumerate(lows)]
    return cells + [Cell(FIRST_SIZE + n, rng.randint(0, 2), POOL_HIGH, pool=1) for n in (3, 4)]


def random_values(rng, cells):
    while True:
        values = {
            cell.number: rng.choice((cell.low, cell.high, cell.low + 1, rng.randint(cell.low, cell.high)))
            for cell in cells
        }
        if math.prod(max(values[cell.number], 1) for cell in cells if cell.pool) <= POOL_HIGH:
            return values


def random_formulas(rng, cells, count, numbers=(0, 1, 2, 2, 3, 4, 6, 7, 16, -1, -2, -3)):
    """Later ones are made of earlier ones, so that terms cancel. Those that grow too long are left out."""
    made = [Formula(size_in(cell), operator.itemgetter(cell.number)) for cell in cells]

    def operand():
        if rng.random() < 0.3:
            number = rng.choice(numbers)
            return Formula(number, lambda _: number)
        return rng.choice(made[-4:] if rng.random() < 0.5 else made)

    def applied(function, operands):
        return lambda values: function(*(each.plain(values) for each in operands))

    for _ in range(count):
        arity, on_sizes, on_integers = rng.choice(_OPERATIONS)
        operands = [operand() for _ in range(arity)]
        try:
            size = on_sizes(*(each.size for each in operands))
        except sizes.SizeVaries:
            continue
        made.append(Formula(size, applied(on_integers, operands)))
    return made
