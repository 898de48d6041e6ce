"""The table in which every benchmark gives its results. `grt bench` prints it and saves it as Markdown."""

from typing import NamedTuple


class ResultTable(NamedTuple):
    """A titled table of formatted cells, with a note that goes below it."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str

    def markdown(self) -> str:
        """Returns the table as a Markdown section, with all columns but the first aligned right."""
        lines = [self.header, ["---", *["---:"] * (len(self.header) - 1)], *self.rows]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"### {self.title}\n\n{body}\n\n{self.note}\n"
