import random

from gpuspec.address_ranges import Ranges


def test_ranges_are_sets_of_numbers():
    chance, ranges, numbers = random.Random(0), Ranges(), set()
    for _ in range(2000):
        start, end = sorted(chance.choices(range(30), k=2))
        inside = numbers & set(range(start, end))
        assert {n for each in ranges.within(start, end) for n in range(*each)} == inside
        assert ranges.overlaps(start, end) == bool(inside)
        adding = chance.random() < 0.5
        (ranges.add if adding else ranges.remove)(start, end)
        (numbers.update if adding else numbers.difference_update)(range(start, end))
        assert len(ranges) == sum(n - 1 not in numbers for n in numbers)
