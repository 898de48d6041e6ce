"""A table of results, for the terminal or a page."""

from typing import NamedTuple


class ResultTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str

    def markdown(self) -> str:
        lines = [self.header, ["---", *["---:"] * (len(self.header) - 1)], *self.rows]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"### {self.title}\n\n{body}\n\n{self.note}\n"
