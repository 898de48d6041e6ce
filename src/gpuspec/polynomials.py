"""Arithmetic on polynomials with integer coefficients, of which `gpuspec.sizes` builds the sizes that vary.

A polynomial is given by its *terms*: the factor of each monomial, which is a product of atoms.
"""

from collections.abc import Mapping

from gpuspec import work_limit


class Atom(bytes):
    """A variable, from `low` to `high`. Its bytes are a digest, so atoms compare and sort alike everywhere.

    Atoms with the same non-zero `pool` share one `high`, which also bounds their product.
    """

    low: int
    high: int
    pool = 0
    depth = 0  # of operations within operations
    last_cell: int  # the highest number of any cell of the size table that it depends on


Monomial = tuple[Atom, ...]  # in sorted order; () is the constant term
Terms = Mapping[Monomial, int]


def weight(terms: Terms) -> int:
    """Returns the number of factors in a polynomial, counting its coefficients."""
    return len(terms) + sum(map(len, terms))


def add(a: Terms, b: Terms) -> Terms:
    terms = dict(a)
    for monomial, factor in b.items():
        terms[monomial] = terms.get(monomial, 0) + factor
    return terms


def multiply(a: Terms, b: Terms) -> Terms:
    work_limit.spend(len(a) * len(b))
    terms: dict[Monomial, int] = {}
    for left, first in a.items():
        for right, second in b.items():
            monomial = tuple(sorted(left + right))
            terms[monomial] = terms.get(monomial, 0) + first * second
    return terms


def divide_leading_terms(dividend: Terms, divisor: Terms) -> Terms | None:
    """Returns the first term of a long division's quotient, or None if that would not be whole."""
    (monomial, factor), (lead, lead_factor) = _leading_term(dividend), _leading_term(divisor)
    rest = list(monomial)
    for atom in lead:
        if atom not in rest:
            return None
        rest.remove(atom)
    return None if factor % lead_factor else {tuple(rest): factor // lead_factor}


def _leading_term(terms: Terms) -> tuple[Monomial, int]:
    return max(terms.items(), key=lambda term: (len(term[0]), term[0][::-1]))


def least_value(monomial: Monomial, factor: int) -> int:
    """Returns a lower bound of one term."""
    low = high = factor
    pools: set[int] = set()
    for position, atom in enumerate(monomial):
        ends = atom.low, atom.high
        if atom.pool and atom not in monomial[:position]:
            if atom.pool in pools:  # The first atom of its pool has counted for all.
                ends = min(atom.low, 1), 1
            pools.add(atom.pool)
        corners = [end * bound for end in ends for bound in (low, high)]
        low, high = min(corners), max(corners)
    return low
