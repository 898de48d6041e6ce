"""Gives an operator's lowering checked access to the inputs and attributes of one ONNX node.

A lowering is the function that translates an operator into the compiler's values. It takes each input and
attribute through a method of `Call`. Whatever it has not taken is refused afterwards, so nothing that a model
asks for can be ignored by accident. A structural input is one whose contents the compiler needs, such as the
shape of a Reshape.
"""

from collections.abc import Mapping, Sequence, Set
from typing import cast

from gpuspec.shaders import Shape
from gpuspec.sizes import SizeVaries, VaryingSize, varies
from gpustack.compiler.dtypes import ANY, INDICES
from gpustack.compiler.ir import Tensor
from gpustack.skeleton import Attribute, SkeletonError, Structural, UnsupportedOperator

Argument = Tensor | Structural | None


class Call:
    """One node's inputs and attributes, each of which can be taken once.

    The methods raise SkeletonError for a value that is missing or of the wrong type. An attribute is required
    if its method takes a `default` and that is None.
    """

    def __init__(
        self, opset: int, inputs: Sequence[Argument], attributes: Mapping[str, Attribute], outputs: int = 1
    ) -> None:
        self.opset = opset
        self.outputs = outputs  # the number of outputs that the node has
        self.arity = len(inputs)  # omitted inputs count too
        self._inputs = {position: given for position, given in enumerate(inputs) if given is not None}
        self._attributes = dict(attributes)

    def input(self, position: int, types: Set[str] = ANY, min_rank: int = 0) -> Tensor:
        """Takes a required input, which must have one of `types` and at least `min_rank` axes."""
        tensor = self.optional(position, types)
        if tensor is None:
            raise SkeletonError(f"input {position} is missing")
        if tensor.rank < min_rank:
            raise SkeletonError(f"input {position} has shape {list(tensor.shape)}, with too few axes")
        return tensor

    def optional(self, position: int, types: Set[str] = ANY) -> Tensor | None:
        """Takes an input, or returns None if the node omits it."""
        given = self._take_input(position, types)
        if isinstance(given, Structural):
            raise SkeletonError(f"input {position} is not structural")
        return given

    def structural(self, position: int, types: Set[str], may_vary: bool = False) -> Structural | None:
        """Takes the contents of a structural input, or returns None if it is omitted.

        Only with `may_vary` can its items be sizes that vary.
        """
        given = self._take_input(position, types)
        if isinstance(given, Tensor):
            raise SkeletonError(f"input {position} must be a structural value")
        if given is not None and varies(*given.items) and not (may_vary and given.dtype in INDICES):
            raise SizeVaries
        return given

    def integer_list(self, name: str, position: int, since: int = 0) -> Shape | None:
        """Takes a list of integers, or returns None if it is omitted.

        The list is the attribute `name` before opset `since`, and from then on the structural input at
        `position`.
        """
        given = self.size_list(name, position, since)
        if given and varies(*given):
            raise SizeVaries
        return given

    def size_list(self, name: str, position: int, since: int = 0) -> Shape | None:
        """Takes a list as `integer_list` does, but its items may be sizes that vary."""
        if self.opset < since:
            return self.integers(name)
        given = self.structural(position, INDICES, may_vary=True)
        if given is not None and len(given.shape) > 1:
            raise SkeletonError(f"{name} must be a list, and has shape {list(given.shape)}")
        return None if given is None else _check_integers(name, given.items)

    def integers(self, name: str) -> Shape | None:
        """Takes an attribute that is a list of integers, or returns None if it is omitted."""
        given = self._attributes.pop(name, None)
        return None if given is None else _check_integers(name, given)

    def integer(self, name: str, default: int | None = None) -> int:
        given = self._take_attribute(name, default)
        if not isinstance(given, int):
            raise UnsupportedOperator(f"attribute {name} must be an integer")
        return given

    def number(self, name: str, default: float | None = None) -> float:
        given = self._take_attribute(name, default)
        if not isinstance(given, int | float):
            raise UnsupportedOperator(f"attribute {name} must be a number")
        return given

    def flag(self, name: str, default: bool = False, since: int = 0) -> bool:
        """Takes an attribute that is 0 or 1.

        Before opset `since` it does not exist, and the default holds.
        """
        given = self.integer(name, default) if self.opset >= since else default
        if given not in (0, 1):
            raise UnsupportedOperator(f"attribute {name} must be 0 or 1, not {given}")
        return bool(given)

    def choice(self, name: str, *choices: str) -> str:
        """Takes an attribute that must be one of `choices`. The first choice is the default."""
        given = self._take_attribute(name, choices[0])
        if not isinstance(given, str) or given not in choices:
            raise UnsupportedOperator(f"{name}={given!r:.60} is not supported, only {', '.join(choices)}")
        return given

    def text(self, name: str) -> str:
        """Takes a required string attribute."""
        given = self._take_attribute(name, None)
        if not isinstance(given, str):
            raise SkeletonError(f"attribute {name} must be a string")
        return given

    def strings(self, name: str) -> list[str]:
        """Takes an attribute that is a list of strings, and is empty if omitted."""
        given = self._take_attribute(name, ())
        if not isinstance(given, tuple) or not all(isinstance(item, str) for item in given):
            raise SkeletonError(f"attribute {name} must be a list of strings")
        return list(map(str, given))

    def numbers(self, name: str) -> list[float]:
        """Takes an attribute that is a list of numbers, and is empty if omitted."""
        given = self._take_attribute(name, ())
        if not isinstance(given, tuple) or any(isinstance(item, str) for item in given):
            raise SkeletonError(f"attribute {name} must be a list of numbers")
        return list(map(float, given))

    def rest(self) -> dict[str, Attribute]:
        """Takes all remaining attributes, for the caller to pass to another operator that checks them."""
        rest = self._attributes
        self._attributes = {}
        return rest

    def finish(self) -> None:
        """Refuses the node if any of its inputs or attributes has not been taken."""
        if self._attributes:
            raise UnsupportedOperator(
                f"attribute {min(self._attributes)!r} is not supported in opset {self.opset}"
            )
        if self._inputs:
            raise UnsupportedOperator(f"input {min(self._inputs)} is not supported in opset {self.opset}")

    def _take_input(self, position: int, types: Set[str]) -> Argument:
        given = self._inputs.pop(position, None)
        if given is not None and given.dtype not in types:
            raise UnsupportedOperator(
                f"input {position} is {given.dtype}, not one of {', '.join(sorted(types))}"
            )
        return given

    def _take_attribute(self, name: str, default: Attribute | None) -> Attribute:
        given = self._attributes.pop(name, default)
        if given is None:
            raise UnsupportedOperator(f"attribute {name} is missing")
        return given


def _check_integers(name: str, given: Attribute) -> Shape:
    if not isinstance(given, tuple) or any(type(item) not in (int, VaryingSize) for item in given):
        raise SkeletonError(f"{name} must be a list of integers")
    return cast(Shape, given)


def required(name: str, given: Shape | None) -> Shape:
    """Returns `given`, and refuses the node if it is None."""
    if given is None:
        raise SkeletonError(f"{name} is missing")
    return given


def one_axis(axis: int, rank: int) -> int:
    """Checks an axis, which may be negative, and returns it counted from the front."""
    if not -rank <= axis < rank:
        raise SkeletonError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def distinct_axes(axes: Sequence[int], rank: int) -> Shape:
    """Checks that the axes exist and differ, and returns them counted from the front."""
    counted = tuple(one_axis(axis, rank) for axis in axes)
    if len(set(counted)) < len(counted):
        raise SkeletonError("an axis is listed twice")
    return counted
