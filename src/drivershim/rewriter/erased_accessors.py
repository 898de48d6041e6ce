"""Refuses a driver whose register accessor, such as `readl`, is a macro for a plain load or store.

The rewriter finds accesses by the accessor's name in preprocessed text. Preprocessing would erase such a
macro, and its accesses would go unrecorded. `grt instrument` makes this check.
"""

import re

from drivershim.rewriter.kernel_api import KernelApi
from drivershim.rewriter.source import PreprocessedUnit

_DEFINITION = re.compile(r"^#define ([\w$]+)(?:\([^)]*\))?(.*)$", re.MULTILINE)
_NAME = re.compile(r"[\w$]+")


def refuse_hidden_accessors(source: PreprocessedUnit, api: KernelApi) -> None:
    """Raises `RewriteError` if an accessor is a macro that does not expand to an accessor function.

    `source` must have been preprocessed with its `#define` lines kept.
    """
    definitions = list(_DEFINITION.finditer(source.text))
    bodies = {definition[1]: _NAME.findall(definition[2]) for definition in definitions}
    accessors = {*api.readers, *api.writers}
    for definition in definitions:
        if definition[1] not in accessors:
            continue
        seen = set()
        pending = _NAME.findall(definition[2])
        while pending:
            name = pending.pop()
            if name in accessors and name in bodies.get(name, [name]):  # a macro may stand for itself
                break
            if name not in seen:
                seen.add(name)
                pending += bodies.get(name, [])
        else:
            cause = f"the accessor {definition[1]} is a macro, which preprocessing erases"
            raise source.refusal(definition.start(), f"{cause}: make it a function, or name the one it calls")
