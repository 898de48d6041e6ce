"""Attributes that hold free text, or lists of words or of numbers."""

from gpustack.compiler.call import Call
from gpustack.skeleton import SkeletonError


def text(call: Call, name: str) -> str:
    given = call._take_attribute(name, None)
    if not isinstance(given, str):
        raise SkeletonError(f"attribute {name} must be a string")
    return given


def words(call: Call, name: str) -> list[str]:
    given = call._take_attribute(name, ())
    if not isinstance(given, tuple) or not all(isinstance(item, str) for item in given):
        raise SkeletonError(f"attribute {name} must be a list of strings")
    return list(map(str, given))


def numbers(call: Call, name: str) -> list[float]:
    given = call._take_attribute(name, ())
    if not isinstance(given, tuple) or any(isinstance(item, str) for item in given):
        raise SkeletonError(f"attribute {name} must be a list of numbers")
    return list(map(float, given))
