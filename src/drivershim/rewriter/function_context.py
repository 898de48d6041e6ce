"""Holds what the `emit_*` modules share while they rewrite one function.

That is the function's source text, the numbers of its sites (the places that the run time reports), and the
variables that the new code needs. A *pair* is a `grt_value`: an integer with the tag that makes it symbolic.
"""

from collections import Counter
from collections.abc import Iterable

from drivershim.rewriter.driver_index import DriverIndex
from drivershim.rewriter.source import PreprocessedUnit
from drivershim.rewriter.syntax_tree import Function, SyntaxNode, Variable


def pair_name(variable: Variable) -> str:
    """Returns the name of the pair that replaces one of the driver's integer variables."""
    return f"grt_{variable.name}_{variable.number}"


def sequence(*steps: str) -> str:
    """Returns a C comma expression of the steps that are not empty."""
    return f"({', '.join(step for step in steps if step)})"


class FunctionContext:
    """The source, sites and new variables of one function that is being rewritten.

    New variables are all declared at the top of the function, where no jump can pass their declaration. The
    driver's own declarations stay in place, unused, so `sizeof` and `typeof` keep their meaning.
    """

    def __init__(self, driver: DriverIndex, function: Function) -> None:
        self.driver = driver
        self.function = function
        self._sites: dict[SyntaxNode, int] = {}
        self._temporaries: Counter[str] = Counter()
        self._declarations = [
            f"grt_value {pair_name(variable)} = {{ 0 }};"
            for variable in function.variables
            if variable.is_paired
        ]
        # Arithmetic forces only when an expression grows too large, so one site serves all of it.
        self.arithmetic_site = self.site(function.body)

    def site(self, node: SyntaxNode) -> int:
        """Returns the number of the node's site, which is assigned on first use."""
        if node not in self._sites:
            self._sites[node] = self.driver.new_site(self.function.source, self.function.name, node.start)
        return self._sites[node]

    def place(self, node: SyntaxNode) -> str:
        """Returns a C string of the node's file and line, for the run time's errors."""
        file, line = self.function.source.place(node.start)
        return f'"{PreprocessedUnit.encode(file)}:{line}"'

    def text(self, node: SyntaxNode) -> str:
        return self.function.source.text[node.start : node.end]

    def spliced(self, node: SyntaxNode, parts: Iterable[tuple[SyntaxNode, str]]) -> str:
        """Returns the node's source text, with each of the given parts replaced by its new text."""
        ranges = ((part.start, part.end, text) for part, text in parts)
        return self.function.source.spliced(node.start, node.end, ranges)

    def pointer_type(self, lvalue: SyntaxNode) -> str:
        return f"__typeof__(&({self.text(lvalue)}))"

    def new_name(self, stem: str) -> str:
        """Returns an unused name, and declares nothing. The other `new_` methods declare a variable too."""
        self._temporaries[stem] += 1
        return f"grt_{stem}{self._temporaries[stem]}"

    def new_pair(self) -> str:
        return self._declare("grt_value", "value")

    def new_pointer(self) -> str:
        return self._declare("void *", "pointer")

    def new_int(self, stem: str) -> str:
        return self._declare("int", stem)

    def declarations(self) -> list[str]:
        return self._declarations

    def _declare(self, spelling: str, stem: str) -> str:
        name = self.new_name(stem)
        self._declarations.append(f"{spelling} {name};")
        return name
