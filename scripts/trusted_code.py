"""Counts the lines of the code that a TEE runs, for the tables in docs/security.md."""

import ast
import io
import tokenize
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src"
_LAYOUT = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT)


def code_lines(path: Path) -> int:
    """Counts a Python file's lines that hold code, and so no blanks, comments or docstrings."""
    text = path.read_text()
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    lines = {
        line
        for token in tokens
        if token.string and token.type not in _LAYOUT
        for line in range(token.start[0], token.end[0] + 1)
    }
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            lines -= set(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return len(lines)


def python_lines(folder: str) -> int:
    return sum(map(code_lines, (SOURCE / folder).rglob("*.py")))


def c_lines(folder: str) -> int:
    """Counts the lines of C that are not blank, with comments and headers."""
    files = (SOURCE / folder).rglob("*.[ch]")
    return sum(bool(line.strip()) for file in files for line in file.read_text().splitlines())


def main() -> None:
    boot = python_lines("grt_trust/boot")
    boot += sum(code_lines(SOURCE / "grt_trust" / name) for name in ("__init__.py", "errors.py"))
    trusted = {"grt_trust.boot": boot, "the rest of grt_trust": python_lines("grt_trust") - boot}
    trusted |= {name: python_lines(name) for name in ("replayer", "gpushim", "client_tee", "gpuspec")}
    counts = trusted | {"all of these": sum(trusted.values()), "simgpu": python_lines("simgpu")}
    counts["the stack and its shim"] = python_lines("gpustack") + python_lines("drivershim")
    counts |= {f"C in {name}": c_lines(name) for name in ("simgpu", "replayer/c", "client_tee/optee")}
    for name, lines in counts.items():
        print(f"{lines:6,} {name}")


if __name__ == "__main__":
    main()
