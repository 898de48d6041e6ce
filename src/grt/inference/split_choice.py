"""Decides for which shapes, ranges and bounds a model is recorded, when no recording is named.

The first shapes get a recording of their own, which is the fastest kind. Once shapes vary, the model is
recorded for ranges, and again only if a shape or a size that depends on data outgrows them.
"""

import contextlib
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Set
from typing import NamedTuple, cast

from gpuspec.shaders import Shape
from gpuspec.sizes import lower, upper
from gpustack.skeleton import MODEST_MEMORY, limiting_memory
from grt.errors import BoundExceeded, InputError
from grt.inference.shape_history import MARGINS, ShapeHistory
from grt.model import Split, SplittableModel
from grt.model.flatten.bounds import EVERY_BOUND, check_bounds
from grt.model.inputs import explain_misfit, unmatched_pins
from grt.model.load.input_shapes import Dims, Shapes, checked_size, with_dims
from grt.recordings.cache import RecordingCache
from grt.tensors.arrays import Array

_SPLITS_KEPT = 32
_SHAPES_REMEMBERED = 4096

_ShapesKey = tuple[tuple[str, Shape], ...]


class SplitRequest(NamedTuple):
    """What a user has fixed for every run of a model."""

    pins: Mapping[str, Array]
    shapes: Shapes
    dims: Dims
    bounds: Mapping[str, int]


class Candidate(NamedTuple):
    split: Split
    may_record: bool  # If not, it serves only if its recording is cached.
    is_last: bool = False


class _RaisedBound(NamedTuple):
    needed: int  # by the run that outgrew the bound
    planned: int  # for new splits, with room to spare


class SplitChooser:
    """Proposes splits for the shapes of a run, and learns from the shapes and the bounds that runs need."""

    def __init__(
        self, model: SplittableModel, request: SplitRequest, state_inputs: Set[str], cache: RecordingCache
    ) -> None:
        check_bounds(request.bounds)
        self._model = model
        self._request = request
        self._state_inputs = state_inputs
        self._cache = cache
        self._history = ShapeHistory(model.inputs)
        self._visited: set[_ShapesKey] = set()
        self._exact_only: set[_ShapesKey] = set()  # shapes that a range covers, but cannot run
        self._failed_ranges: set[Hashable] = set()  # those that could not be split or recorded
        self._raised: dict[str, _RaisedBound] = {}
        self._link_has_failed = False
        self._weight_bytes = 0  # of the last split
        self._ranged: list[Split] = []  # those that have been loaded or prepared, the latest first
        self._exact: dict[_ShapesKey, Split] = {}

    @property
    def _bounds(self) -> Mapping[str, int]:
        """The bounds of a new split, which leave room to spare where a run has outgrown one."""
        return {**self._request.bounds, **{name: bound.planned for name, bound in self._raised.items()}}

    def serves(self, split: Split, shapes: Mapping[str, Shape]) -> bool:
        """Returns whether a split of this model is right for a run with these shapes."""
        if explain_misfit(split.inputs, shapes) or (self._raised and not self._has_room(split)):
            return False
        if (self._request.shapes or self._request.dims) and not self._is_requested(shapes):
            return False
        return not (self._exact_only and _key(shapes) in self._exact_only and split.has_ranges)

    def supersedes(self, split: Split, other: Split) -> bool:
        """Returns whether a split serves the least and the greatest shapes that another one does."""
        return all(
            self.serves(split, {info.name: tuple(map(end, cast(Shape, info.shape))) for info in other.inputs})
            for end in (lower, upper)
        )

    def note(self, shapes: Mapping[str, Shape]) -> None:
        """Adds the shapes of a run that is about to start to the history."""
        key = _key(shapes)
        if key not in self._visited:
            if len(self._visited) == _SHAPES_REMEMBERED:
                self._visited.clear()
            self._visited.add(key)
            self._history.add(shapes)

    def keep(self, split: Split) -> None:
        """Remembers a split whose recording exists, if it can serve more than one set of shapes."""
        if split.has_ranges and split not in self._ranged:
            self._ranged = [split, *self._ranged][:_SPLITS_KEPT]

    def note_link_failure(self) -> None:
        """From now on, shapes that have a recording of their own do not wait for one of ranges."""
        self._link_has_failed = True

    def candidates(
        self, shapes: Mapping[str, Shape], is_online: Callable[[], bool], loaded: Container[bytes]
    ) -> Iterator[Candidate]:
        """Yields splits for these shapes, the best first. The last is the one that the request asks for.

        The caller asks for another only if it could not load the one before. `loaded` has the skeletons that
        TEEs hold.
        """
        key = _key(shapes)
        for split in self._ranged:
            if self.serves(split, shapes):
                yield Candidate(split, may_record=True)
        asked = self.requested_split(shapes)
        if asked.has_ranges and (misfit := explain_misfit(asked.inputs, shapes)):
            raise InputError(f"{misfit}; give wider ranges")
        # If shapes come back after their TEE has gone, a range is better than loading the weights each time.
        would_reload = key in self._visited and self._history.varies and asked.skeleton not in loaded
        if not (would_reload and is_online()) or self._link_has_failed:
            yield Candidate(asked, may_record=False)
        if key not in self._exact_only:
            yield from (Candidate(split, False) for split in self._cached_ranges(shapes))
            self.note(shapes)
            if is_online() and self._history.varies:
                yield from self._new_ranges(shapes, asked, is_online)
        yield Candidate(asked, may_record=True, is_last=True)

    @contextlib.contextmanager
    def raising_bound(self, exceeded: BoundExceeded, shapes: Mapping[str, Shape]) -> Iterator[None]:
        """Raises a bound, with as much room to spare as the model can take. An error undoes that."""
        before, needed = self._raised, exceeded.needed
        try:
            for planned in (1 << (2 * needed - 1).bit_length(), needed * 3 // 2, needed * 9 // 8, needed):
                self._set_raised({**before, exceeded.name: _RaisedBound(needed, planned)})
                with contextlib.suppress(InputError), limiting_memory(self._limit_with_spare_room):
                    self.requested_split(shapes)
                    break
            yield
        except BaseException:
            self._set_raised(before)
            raise

    def avoid_ranges(self, split: Split, shapes: Mapping[str, Shape]) -> bool:
        """Gives shapes that a split has refused a recording of their own. Returns whether that could help."""
        if not split.has_ranges or _key(shapes) in self._exact_only:
            return False
        if self.requested_split(shapes).has_ranges:
            return False
        self._exact_only.add(_key(shapes))
        return True

    def split(self, shapes: Shapes, dims: Dims) -> Split:
        """Splits the model with the request's pins, and with the bounds that are needed so far."""
        split = self._model.split(shapes, dims, self._request.pins, bounds=self._bounds)
        return self._cache.prefer_recorded(self._model, split)

    def requested_split(self, shapes: Mapping[str, Shape]) -> Split:
        """Returns the split for exactly these shapes, but with the request's ranges, if it has any."""
        key = _key(shapes)
        if key not in self._exact:
            if len(self._exact) == _SPLITS_KEPT:
                del self._exact[next(iter(self._exact))]
            self._exact[key] = self._split_for(dict(key))
        return self._exact[key]

    def _set_raised(self, raised: dict[str, _RaisedBound]) -> None:
        self._raised = raised
        self._exact.clear()
        self._failed_ranges.clear()

    def _is_requested(self, shapes: Mapping[str, Shape]) -> bool:
        """Returns whether shapes keep to the request's, which a wider recording does not ensure."""
        request = self._request
        for info in self._model.inputs:
            shape = shapes.get(info.name, ())
            wanted = request.shapes.get(info.name, with_dims(info, shape, request.dims))
            for size, allowed in zip(shape, wanted, strict=False):
                if not (size in allowed if isinstance(allowed, range) else size == allowed):
                    return False
        return True

    def _split_for(self, shapes: Shapes) -> Split:
        request = self._request._replace(bounds=self._bounds)
        split = split_for_inputs(self._model, shapes, request, self._state_inputs)
        self._weight_bytes = split.weight_bytes
        return self._cache.prefer_recorded(self._model, split)

    def _limit_with_spare_room(self) -> int:
        """Returns the memory that a split may need if it has more room than any run has asked for."""
        return MODEST_MEMORY + self._weight_bytes

    def _new_ranges(
        self, shapes: Mapping[str, Shape], asked: Split, is_online: Callable[[], bool]
    ) -> Iterator[Candidate]:
        tried = {asked.skeleton}
        for margin in MARGINS:
            ranges = self._history.ranges(margin)
            if (key := tuple(ranges.items())) in self._failed_ranges:
                continue
            try:
                with limiting_memory(self._limit_with_spare_room):
                    split = self._split_for(ranges)
            except InputError:  # The ranges need too much memory, or an operator cannot follow them.
                split = asked
            if split.skeleton not in tried and self.serves(split, shapes):
                tried.add(split.skeleton)
                yield Candidate(split, may_record=True)
                if not is_online():  # The ranges are not to blame.
                    return
            self._failed_ranges.add(key)
        # No range covers all the shapes so far, but one may cover those that follow.
        self._history = ShapeHistory(self._model.inputs)
        self._visited.clear()
        self.note(shapes)

    def _cached_ranges(self, shapes: Mapping[str, Shape]) -> Iterator[Split]:
        pins = self._request.pins
        for label in self._cache.labels_with_size_table(self._model):
            try:
                if set(label.pins) != pins.keys() or explain_misfit(label.described_inputs(), shapes):
                    continue
                split = self._model.split_as(label.input_spec)
            except InputError:  # It is another model's.
                continue
            if not unmatched_pins(split, pins) and self._has_room(split):
                yield split

    def _has_room(self, split: Split) -> bool:
        needed = {**self._request.bounds, **{name: bound.needed for name, bound in self._raised.items()}}
        return all(
            bound >= needed.get(name, needed.get(EVERY_BOUND, 0)) for name, bound in split.bounds.items()
        )


def split_for_inputs(
    model: SplittableModel, shapes: Shapes, request: SplitRequest, state_inputs: Set[str] = frozenset()
) -> Split:
    """Splits a model for the shapes of the inputs at hand, which the request's shapes and ranges override.

    An input that is missing is refused, unless it is pinned or state.
    """
    model.require_inputs(shapes.keys() | request.pins.keys() | state_inputs)
    ranges = {
        name: checked_size(f"dimension {name!r}", size, name)
        for name, size in request.dims.items()
        if isinstance(size, range)
    }
    declared = {info.name: info for info in model.inputs}
    chosen = {
        name: with_dims(declared[name], shape, ranges) if name in declared else shape
        for name, shape in shapes.items()
    }
    return model.split({**chosen, **request.shapes}, request.dims, request.pins, bounds=request.bounds)


def _key(shapes: Mapping[str, Shape]) -> _ShapesKey:
    return tuple(sorted(shapes.items()))
