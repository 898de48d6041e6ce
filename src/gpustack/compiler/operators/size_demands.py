"""Two demands that lowerings make of sizes that may vary, besides those of `assumptions`."""

from gpuspec.sizes import SizeVaries, varies
from gpustack.compiler.assumptions import equal


def require_fixed(what: str, *sizes: int) -> None:
    """Refuses the node if one of these sizes varies. `what` names them in the error."""
    if varies(*sizes):
        raise SizeVaries(f"{what} must be the same in every run")


def is_multiple(size: int, factor: int) -> bool:
    """Assumes that `size` is a multiple of `factor`. Returns False if it never is."""
    return equal(size // factor * factor, size)
