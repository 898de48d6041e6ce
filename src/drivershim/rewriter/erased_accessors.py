"""Finds accessors that preprocessing would erase, and whose accesses would therefore go unseen."""

import re

from drivershim.rewriter.kernel_api import KernelApi
from drivershim.rewriter.source import PreprocessedUnit

_DEFINITION = re.compile(r"^#define ([\w$]+)(?:\([^)]*\))?(.*)$", re.MULTILINE)
_NAME = re.compile(r"[\w$]+")


def refuse_hidden_accessors(source: PreprocessedUnit, api: KernelApi) -> None:
    """`source` has kept its macros' definitions. An accessor may be a macro only if it leads to another."""
    definitions = list(_DEFINITION.finditer(source.text))
    bodies = {each[1]: _NAME.findall(each[2]) for each in definitions}
    accessors = {*api.readers, *api.writers}
    for definition in definitions:
        if definition[1] not in accessors:
            continue
        seen, pending = set(), _NAME.findall(definition[2])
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
