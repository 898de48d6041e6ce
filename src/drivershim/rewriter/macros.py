"""Keeps the accessors and delays that a kernel's headers define as macros visible to the rewriter.

The rewriter knows such a function by its name in preprocessed text, and preprocessing erases a macro. So `grt
instrument` preprocesses in two steps. The first follows only the directives. This module then redefines each
of those macros as a call of a function whose name has `MACRO_PREFIX`, and the second step expands them.
"""

import re
from typing import NamedTuple

from drivershim.rewriter.kernel_api import MACRO_PREFIX, KernelApi
from drivershim.rewriter.source import PreprocessedUnit, end_of_command_line, predefinitions, raise_together

_DIRECTIVE = re.compile(r"^#(define|undef) ([\w$]+)(\([^)]*\))?(.*)$", re.MULTILINE)
_NAME = re.compile(r"[\w$]+")
_STATEMENTS = re.compile(r"\(\s*\{")
_ONE_CALL = re.compile(r"\s*[\w$]+\s*\(.*\)\s*")
_INTEGERS = {8: "unsigned char", 16: "unsigned short", 32: "unsigned int", 64: "unsigned long long"}


class _Macro(NamedTuple):
    parameters: str | None  # with their parentheses
    body: str


class Macros:
    """The macros of one C file, from its preprocessor's output under `-dD`."""

    def __init__(self, name: str, text: str, api: KernelApi) -> None:
        self._name = name
        self._text = text
        self._api = api
        self._macros: dict[str, _Macro] = {}  # each as it was last defined
        self._redefined: set[str] = set()
        for directive, macro, parameters, body in _DIRECTIVE.findall(text):
            if directive == "define":
                definition = _Macro(parameters or None, body)
                if self._macros.get(macro, definition) != definition:
                    self._redefined.add(macro)
                self._macros[macro] = definition
        self.erased = [macro for macro in self._macros if self._is_erased(macro)]

    def number(self, name: str) -> int | None:
        """Returns the number that a macro stands for, also through others, or None if it is anything else."""
        for _ in self._macros:
            if name not in self._macros:
                break
            name = self._macros[name].body.strip("() \t")
        return int(name) if re.fullmatch(r"[1-9][0-9]*", name) else None

    def tick_rates(self) -> dict[str, int]:
        """Returns the rate of each of the kernel's tick counters that the file's headers give one for."""
        rates = {counter: self.number(rate) for counter, rate in self._api.tick_counters.items()}
        return {counter: rate for counter, rate in rates.items() if rate}

    def refuse_aliases(self) -> None:
        """Raises `RewriteError` if a 32-bit accessor is another name for a function that is not known.

        Such a macro has no parameters, so it may stand in a declaration too, and cannot be redefined.
        """
        api = self._api
        aliases = [
            name
            for name, macro in self._macros.items()
            if macro.parameters is None
            and (name in api.readers or name in api.writers)
            and api.width(name) == 32
            and not self._reached(name)[0]
        ]
        if not aliases:
            return
        source = PreprocessedUnit(self._name, self._text)
        offsets = {directive[2]: directive.start() for directive in _DIRECTIVE.finditer(source.text)}
        cause = "is a macro, which preprocessing erases: make it a function, or name the one it calls"
        raise_together([source.refusal(offsets[name], f"the accessor {name} {cause}") for name in aliases])

    def as_calls(self, text: str) -> str:
        """Returns the output of `-fdirectives-only`, changed so that each erased macro expands to a call."""

        def redefine(directive: re.Match[str]) -> str:
            name = directive[2]
            if directive[1] == "define" and name in self.erased and directive[3]:
                return f"#define {name}(...) {MACRO_PREFIX}{name}(__VA_ARGS__)"
            return directive[0]

        # gcc repeats the predefined macros in such output, and clang does not.
        text = _DIRECTIVE.sub(redefine, f"{predefinitions(self._text)}\n{text}")
        start = end_of_command_line(text)
        lines = [
            text[:start],
            "#pragma GCC diagnostic push",
            '#pragma GCC diagnostic ignored "-Wstrict-prototypes"',
            *(f"{self._declaration(name)};" for name in self.erased),
            "#pragma GCC diagnostic pop",
            text[start:],
        ]
        # A delay or a clock is really called. Its body goes last, where all that it needs has been declared.
        called = [name for name in self.erased if not self._api.accesses_registers(name)]
        for name in called:
            lines += [
                f"#undef {name}",
                f"#define {name}{self._macros[name].parameters}{self._macros[name].body}",
            ]
        for name in called:
            call = f"{name}(__length)" if name in self._api.delays else f"return {name}()"
            lines.append(f"{self._declaration(name)} {{ {call}; }}")
        return "\n".join(lines) + "\n"

    def undefinitions(self, rewritten: str) -> str:
        """Returns an `#undef` for each macro of the command line that `rewritten` would expand again."""
        command_line = self._text[: end_of_command_line(self._text)]
        names = {directive[2] for directive in _DIRECTIVE.finditer(command_line)}
        return "".join(f"#undef {name}\n" for name in sorted(names & set(_NAME.findall(rewritten))))

    def _declaration(self, name: str) -> str:
        api = self._api
        if name in api.delays:
            return f"static __inline__ void {MACRO_PREFIX}{name}(unsigned long long __length)"
        if name in api.clocks:
            return f"static __inline__ long long {MACRO_PREFIX}{name}(void)"
        # The rewriter replaces every call of an accessor, so its parameters may be of any type.
        return f"{_INTEGERS[api.width(name)] if name in api.readers else 'void'} {MACRO_PREFIX}{name}()"

    def _is_erased(self, name: str) -> bool:
        """Returns whether expanding a macro would hide an accessor, a delay or a clock from the rewriter."""
        api = self._api
        parameters, body = self._macros[name]
        if parameters is None or not (
            api.accesses_registers(name) or name in api.delays or name in api.clocks
        ):
            return False
        if not api.accesses_registers(name):
            expected = r"\([\w$]+\)" if name in api.delays else r"\(\)"
            if name in self._redefined or not re.fullmatch(expected, parameters):
                return False
        reached, has_statements = self._reached(name)
        if not reached:
            # A 64-bit access may be handed to a helper that makes two of 32 bits.
            return not (api.width(name) == 64 and _ONE_CALL.fullmatch(body))
        # Statements around the same kind of call are barriers, tracing, or a loop that splits a long delay.
        is_same_kind = name not in api.unsupported and all(
            api.width(each) == api.width(name) for each in reached
        )
        return has_statements and is_same_kind

    def _reached(self, name: str) -> tuple[set[str], bool]:
        """Returns the known functions that a macro expands to, and whether it holds a `({ ... })`."""
        api = self._api
        reached: set[str] = set()
        seen: set[str] = set()
        has_statements = False
        pending = [name]
        while pending:
            body = self._macros[pending.pop()].body
            has_statements |= bool(_STATEMENTS.search(body))
            for word in set(_NAME.findall(body)) - seen:
                seen.add(word)
                if api.accesses_registers(word) or word in api.delays or word in api.clocks:
                    reached.add(word)
                elif word in self._macros:
                    pending.append(word)
        return reached, has_statements
