"""Says why the cpu engine leaves a job to numpy, as far as its shader shows. The planner keeps no reasons."""

from collections.abc import Iterable

from gpuspec.shaders import Shader
from simgpu.engine.cpu import abi

_KNOWN_OPS = frozenset((*abi.OPS, *abi.WIDE_OPS, "index"))


def explain_job(shader: Shader) -> str:
    """Returns the reason for a job of which the C runs nothing."""
    if any(0 in view.shape for view in (*shader.operands, shader.output)):
        return "a tensor is empty"
    if not shader.main_op:
        return explain_epilogue(shader)
    reason = "the C has no kernel for this form of it"
    if shader.operands:
        reason += f" on {_listed(view.dtype for view in shader.operands)}"
    return reason if len(shader.program) == 1 else f"{reason}, or {explain_epilogue(shader)}"


def explain_epilogue(shader: Shader) -> str:
    if missing := [step.op for step in shader.program if step.op not in _KNOWN_OPS]:
        return f"the C lacks {_listed(missing)}"
    return f"the C cannot run these elementwise steps on {_listed(step.dtype for step in shader.program)}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
