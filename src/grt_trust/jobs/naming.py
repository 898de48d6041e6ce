"""Defines what a data card says of the names that became its numbers, so that parties' sets can be compared.

Two sets of one shape can still disagree on what class 0, the first input or a token stands for, and training
would not show it. A card has only digests, which confirm a right guess of the names and tell nothing else.
"""

import itertools
from collections.abc import Iterable

from grt_trust.errors import Malformed
from grt_trust.jobs.documents import DocumentPart, Hex32


class Naming(DocumentPart, frozen=True):
    """Each is None if the data came with numbers in the place of those names."""

    classes: Hex32 | None = None  # their names, in the model's order
    columns: Hex32 | None = None  # those of the model's input and targets, in its order
    sorted_columns: Hex32 | None = None  # Tables may name their columns differently, but not reorder them.
    tokeniser: Hex32 | None = None


def require_same_naming(sets: Iterable[tuple[str, Naming]]) -> None:
    """Takes each set with what errors call it. Raises Malformed if two give the same number two meanings."""
    distinct = {naming: title for title, naming in sets}
    for (one, title), (other, other_title) in itertools.combinations(distinct.items(), 2):
        both = f"{title} and {other_title}"
        if one.classes and other.classes and one.classes != other.classes:
            raise Malformed(f"{both} name or order the classes differently; seal both with one --classes")
        if one.sorted_columns == other.sorted_columns and one.columns != other.columns:
            raise Malformed(f"{both} have their columns in different orders; seal both with one --features")
        if one.tokeniser and other.tokeniser and one.tokeniser != other.tokeniser:
            raise Malformed(f"{both} have different tokenisers; seal the data again, for this model")
