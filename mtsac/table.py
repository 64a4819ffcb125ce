"""The one model of a table, for the terminal, HTML, CSV and LaTeX alike."""

import csv
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, Self

Row = Mapping[Any, Any]  # plain values by key

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Column(NamedTuple):
    """A column that people read. `text` makes its cell from a row, and may combine several of the row's values."""

    heading: str
    text: Callable[[Row], str]


@dataclass(frozen=True)
class Table:
    """Rows of plain values, and the columns that show them.

    CSV is for programs, and gets every value of each row. The other formats are for people, and get the `columns`.
    The first `key_columns` of those say which row is which.
    """

    rows: Sequence[Row]
    columns: Sequence[Column] = ()
    key_columns: int = 1

    @classmethod
    def of_text(cls, headings: Sequence[str], rows: Sequence[Sequence[str]], key_columns: int = 1) -> Self:
        """Make a table whose cells are text already."""
        columns = [Column(heading, itemgetter(index)) for index, heading in enumerate(headings)]
        return cls([dict(enumerate(row)) for row in rows], columns, key_columns)

    def cells(self) -> list[list[str]]:
        """Return the headings, followed by the text of each row."""
        headings = [column.heading for column in self.columns]
        return [headings, *([column.text(row) for column in self.columns] for row in self.rows)]

    def as_text(self) -> str:
        """Render the table for a terminal. The first column is aligned to the left, and the others to the right."""
        from tabulate import tabulate  # a robot's computer need not have it

        alignment = ["left"] + ["right"] * (len(self.columns) - 1)
        return tabulate(self.cells(), tablefmt="plain", disable_numparse=True, colalign=alignment)

    def as_html(self) -> str:
        """Render the table as an HTML element, with all text escaped."""
        from tabulate import tabulate

        return tabulate(self.cells(), headers="firstrow", tablefmt="html", disable_numparse=True, stralign=None)

    def as_csv(self) -> str:
        """Render every value of each row, under the rows' keys."""
        text = io.StringIO()
        writer = csv.writer(text)
        if self.rows:
            writer.writerow(self.rows[0].keys())
        writer.writerows(map(_quote_formula, row.values()) for row in self.rows)
        return text.getvalue()


def _quote_formula(value: object) -> object:
    """Put a quote before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
