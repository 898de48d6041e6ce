"""Whom a home trusts."""

from dataclasses import dataclass
from pathlib import Path

from trust.roots import Roots, load_roots


@dataclass(frozen=True)
class Policy:
    roots: Roots


def load_policy(folder: Path) -> Policy:
    return Policy(load_roots(folder))
