"""Lets a lowering state what it needs of sizes that vary, and collects that as checks for the GPU to make.

A lowering calls `at_most`, `equal` or `same_shape` where it would compare fixed sizes. The answer is False
only if the sizes can never be so. If that depends on the run, the answer is True and a check is added, so
no job runs on sizes for which it was not compiled.

Two sizes that are assumed equal become one formula in all later nodes. That keeps a reshape a view, and lets
jobs fuse, when a model computes one size in two ways.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from gpuspec import sizes
from gpuspec.polynomials import Atom
from gpuspec.shaders import Shape, SizeCheck
from gpuspec.size_table import NO_LIMIT
from gpuspec.sizes import Derived, SizeVaries, VaryingSize

ALWAYS = 0  # in place of a branch's cell, for what is in no branch

_MAX_NESTING = sizes.MAX_DEPTH + 30  # of operations and replacements, which `simplify` follows by recursion


class SizesUnified(Exception):
    """Two sizes have just become one formula, so the node must be lowered again from its inputs."""


class Assumptions:
    """The checks of one model so far, and what follows from them.

    A *branch* is named by a cell that is 1 if it is taken. What is assumed in a branch holds only there.
    """

    def __init__(self) -> None:
        self.checks: list[SizeCheck] = []
        self.outer_branch: dict[int, int] = {}  # for each cell that a job writes, the branch of that job
        self.branch = ALWAYS
        self._number = 0
        self._checked: set[tuple[int, int, int, int]] = set()
        self._replacements: dict[int, dict[Atom, int]] = {}  # by branch
        self._simplified: dict[int, int] = {}
        self._simplifying: set[Atom] = set()

    @contextmanager
    def lowering(self, number: int, branch: int) -> Iterator[None]:
        """Collects the assumptions of the node with this number. If it is refused, they are withdrawn."""
        if branch != self.branch:
            self._simplified.clear()
        self.branch, self._number = branch, number
        count = len(self.checks)
        replacements = dict(self._replacements.get(branch, {}))
        token = _current.set(self)
        try:
            yield
        except BaseException:
            self._checked -= {(branch, check.value, check.low, check.high) for check in self.checks[count:]}
            del self.checks[count:]
            self._replacements[branch] = replacements
            self._simplified.clear()
            raise
        finally:
            _current.reset(token)

    def branches(self, innermost: int) -> list[int]:
        """Returns a branch and those around it, from the inside out. The last is `ALWAYS`."""
        chain = [innermost]
        while chain[-1] != ALWAYS:
            chain.append(self.outer_branch[chain[-1]])
        return chain

    def check(self, value: int, low: int, high: int) -> bool:
        """Adds a check, unless the current branch has the same one. Returns whether it is new."""
        if any((branch, value, low, high) in self._checked for branch in self.branches(self.branch)):
            return False
        self._checked.add((self.branch, value, low, high))
        self.checks.append(SizeCheck(self._number, value, low, high, self.branch))
        return True

    def simplify(self, size: int) -> int:
        """Returns a size's formula with the equalities that hold in the current branch applied."""
        if not isinstance(size, VaryingSize):
            return size
        if size not in self._simplified:
            total = 0
            for monomial, product in size.terms.items():
                for atom in monomial:
                    product *= self._simplify_atom(atom)
                total += product
            self._simplified[size] = total
        return self._simplified[size]

    def unify(self, a: int, b: int) -> None:
        """Makes one formula of two equal sizes, if the equation can be solved for an atom."""
        difference = self.simplify(a) - self.simplify(b)
        terms = sizes.terms_of(difference)
        # The latest and most complex atom goes, so that formulas become simpler.
        for atom in sorted(sizes.atoms_of(difference), key=lambda atom: (-atom.last_cell, -atom.depth, atom)):
            factor = terms.get((atom,), 0)
            rest = difference - factor * sizes.size_in(atom)
            if factor and all(other % factor == 0 for other in terms.values()) and not _mentions(rest, atom):
                self._replacements.setdefault(self.branch, {})[atom] = -rest // factor
                self._simplified.clear()
                raise SizesUnified

    def _simplify_atom(self, atom: Atom) -> int:
        # Equalities can form a circle: min(a, c) becomes min(b, c), and then b becomes a.
        if atom in self._simplifying:
            return sizes.size_in(atom)
        if len(self._simplifying) > _MAX_NESTING:
            raise SizeVaries(f"a size is defined through over {_MAX_NESTING} others, which is the limit")
        self._simplifying.add(atom)
        try:
            return self._rewrite_atom(atom)
        finally:
            self._simplifying.remove(atom)

    def _rewrite_atom(self, atom: Atom) -> int:
        for branch in self.branches(self.branch):
            if atom in self._replacements.get(branch, ()):
                return self.simplify(self._replacements[branch][atom])
        if not isinstance(atom, Derived):
            taken = atom.last_cell in self.branches(self.branch)
            return 1 if taken else sizes.size_in(atom)
        operands = tuple(map(self.simplify, atom.operands))
        if operands == atom.operands:
            return sizes.size_in(atom)
        return self.simplify(sizes.apply_operation(atom.operation, operands))


_current: ContextVar[Assumptions] = ContextVar("assumptions")
current = _current.get  # Returns the assumptions of the model whose node is being lowered.


def collecting() -> bool:
    return current(None) is not None


def _mentions(size: int, atom: Atom) -> bool:
    pending = set(sizes.atoms_of(size))
    seen = set(pending)
    while pending and atom not in seen:
        if isinstance(inner := pending.pop(), Derived):
            found = {each for operand in inner.operands for each in sizes.atoms_of(operand)} - seen
            pending |= found
            seen |= found
    return atom in seen


def at_most(value: int, limit: int) -> bool:
    """Assumes that `value` is at most `limit`. Returns False if it never is."""
    least, most = sizes.bounds(value - limit)
    if least <= 0 < most:
        if sizes.varies(value):
            current().check(value, -NO_LIMIT, limit)
        else:
            current().check(limit, value, NO_LIMIT)
    return least <= 0


def equal(a: int, b: int) -> bool:
    """Assumes that two sizes are equal. Returns False if they never are."""
    if a == b:
        return True
    least, most = sizes.bounds(a - b)
    if not least <= 0 <= most:
        return False
    if not sizes.varies(a):
        a, b = b, a
    if current().check(a, b, b):
        current().unify(a, b)
    return True


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """Assumes that two shapes are equal. Returns False if they never are."""
    return len(a) == len(b) and all(map(equal, a, b))


def filled_unless_empty(size: int, needed_by: int) -> bool:
    """Assumes that `size` is at least 1 unless `needed_by` is 0. Returns False if that never holds."""
    return at_most(sizes.minimum(needed_by, 1), size)


def not_negative(shape: Shape) -> bool:
    return all(at_most(0, size) for size in shape)


def require_fixed(what: str, *given: int) -> None:
    """Refuses the node if one of these sizes varies. `what` names them in the error."""
    if sizes.varies(*given):
        raise SizeVaries(f"{what} must be the same in every run")


def is_multiple(size: int, factor: int) -> bool:
    """Assumes that `size` is a multiple of `factor`. Returns False if it never is."""
    return equal(size // factor * factor, size)
