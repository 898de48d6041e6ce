"""The host's arithmetic on single items, against the numpy engine's."""

import math
import random
from collections import Counter

import numpy as np

from gpuspec.size_formulas import Evaluator
from gpuspec.sizes import Cell, size_in
from grt.model.flatten.items import Interval, Ratio, compute, is_fixed, limits
from simgpu.engine.reference.elementwise import OPERATIONS
from support.random_shaders import ROUNDS, SEED

INTEGERS, FLOATS = ("int64", "int64", "int32", "uint8"), ("float32", "float32", "float16", "float64")
COMPARISONS = ("equal", "less", "less_equal")
BINARY = ("add", "sub", "mul", "mul", "div", "div", "min", "max", "mod", "fmod", *COMPARISONS)
UNARY = ("neg", "abs", "floor", "ceil", "round", "sqrt", "exp")


def random_step(rng, known):
    """Returns an operation, its arguments as (item, value) pairs, and the type of its result."""
    first = rng.choice(known[-2:] if rng.random() < 0.7 else known)
    dtype = first[1].dtype.name

    def like(dtype):
        numbers = (
            (0.5, 0.7, 0.1, 1.1, 3, 10, -2, 0) if dtype in FLOATS else (0, 1, 2, 3, 7, -3, (1 << 62) + 1)
        )
        constant = np.array(rng.choice(numbers)).astype(dtype)
        others = [each for each in known if each[1].dtype == dtype]
        return rng.choice(others) if others and rng.random() < 0.4 else (constant.item(), constant)

    if rng.random() < 0.3:
        return "cast", [first], rng.choice((*INTEGERS, *FLOATS, "bool"))
    if dtype == "bool":
        op, other = rng.choice(("and", "or", "xor", "not", "where")), rng.choice(INTEGERS + FLOATS)
        if op == "where":
            return op, [first, like(other), like(other)], other
        return op, [first] if op == "not" else [first, like(dtype)], dtype
    if rng.random() < 0.3:
        return rng.choice(UNARY if dtype in FLOATS else UNARY[:2]), [first], dtype
    op = rng.choice(BINARY)
    return op, rng.sample([first, like(dtype)], 2), "bool" if op in COMPARISONS else dtype


def test_formulas_are_exact_and_intervals_contain_the_value():
    kinds = Counter()
    for number in range(1500 * ROUNDS):
        rng = random.Random(f"{SEED}#{number}")
        low, high = rng.choice((0, 1, -5)), rng.choice((1, 10, 30, 1000))
        n, data = (rng.choice((low, high, rng.randint(low, high))) for _ in range(2))
        evaluate = Evaluator({6: n})
        known = [(Interval(low, high), np.array(data)), (size_in(Cell(6, low, high)), np.array(n))]
        rng.shuffle(known)
        for _ in range(8):
            op, arguments, dtype = random_step(rng, known)
            given, values = zip(*arguments, strict=True)
            with np.errstate(all="ignore"):
                value = np.asarray(OPERATIONS[op](*values)).astype(dtype)
                unlimited = (
                    OPERATIONS[op](*(each.astype("f8") for each in values)) if dtype in INTEGERS else 0
                )
            item = compute(op, list(given), [each.dtype.name for each in values], dtype)
            overflows = dtype in INTEGERS and not np.iinfo(dtype).min < unlimited < np.iinfo(dtype).max
            wraps = dtype == "uint8" and values[0].dtype.kind != "f"
            if (overflows and not wraps) or math.isnan(value) or (op == "div" and not values[1]):
                continue
            story = number, op, arguments, dtype, item, value
            if isinstance(item, Interval):
                assert limits(item)[0] <= value.item() <= limits(item)[1], story
            elif isinstance(item, Ratio):
                assert np.array(evaluate(item.numerator) / item.denominator, dtype) == value, story
            else:
                assert evaluate(item) == value.item(), story
            kinds["fixed" if is_fixed(item) else type(item)] += 1
            known.append((item, value))
    assert len(kinds) == 4 and min(kinds.values()) > 200


def test_limits_are_rounded_as_the_values_are():
    """In single precision, 10 * 0.7 is 7, though 0.7 is stored as a little less."""
    scaled = compute("mul", [Interval(0, 10), float(np.float32(0.7))], ["float32"] * 2, "float32")
    assert limits(compute("floor", [scaled], ["float32"], "float32")) == (0, 7)
