"""Renders a table as LaTeX for a paper. It needs only the booktabs package, and pdflatex accepts any text in it."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from anyascii import anyascii
from pylatexenc.latexencode import unicode_to_latex

from mtsac.table import Table

Cells = Sequence[Sequence[str]]  # the headings, and then the rows

# Sizes in characters of the table's font, on the narrowest of the usual pages.
_LINE_WIDTH = 84
_COLUMN_GAP = 1.6
_MAX_COLUMN_WIDTH = 16
_PAGE_LINES = 56
_MAX_CELL_LENGTH = 400
_MAX_UNBROKEN_WORD = 11

# Many of pylatexenc's macros need further packages or fonts. It gets only the characters below, for which plain
# pdflatex is enough. Any other character is spelled in ASCII first.
_SYMBOLS = "αβγδεζηθικλμνξοπρςστυφχψωΓΔΘΛΞΠΣΦΨΩ≤≥≠≈±×→∞ß"
_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030c\u0327"  # grave, acute, circumflex, tilde, diaeresis, caron, cedilla

_FIGURE = re.compile(r"[-\d.%,]+( \[[-\d.%, ]+\])?")  # a number, perhaps with its interval


def tabular(table: Table) -> str:
    """Render a table. What does not fit a page goes into further tables, which repeat the headings and key columns."""
    cells = [[_printable_text(cell) for cell in row] for row in table.cells()]
    widths = [_column_width(column) for column in zip(*cells, strict=True)]
    pieces = []
    for indices in _split_columns(widths, table.key_columns):
        piece_cells = [[row[index] for index in indices] for row in cells]
        piece_widths = [widths[index] for index in indices]
        pieces += [_render(page, piece_widths) for page in _split_rows(piece_cells, piece_widths)]
    opening = r"\begingroup\scriptsize\setlength{\tabcolsep}{2.5pt}"
    return "\n".join([opening, "\n\\par\\medskip\n".join(pieces), r"\par\endgroup", ""])


def _column_width(column: Sequence[str]) -> int:
    """Choose a width in characters. An interval may go below its number, and a heading may take four lines."""
    heading, *cells = column
    unbreakable = [*heading.split(), *(piece for cell in cells for piece in re.split(r" (?=\[)", cell))]
    return min(max(4, len(heading) // 4, *map(len, unbreakable)), _MAX_COLUMN_WIDTH)


def _split_columns(widths: Sequence[int], key_columns: int) -> Iterator[list[int]]:
    """Yield lists of column indices, each of which fits the width of a page."""
    indices = list(range(key_columns))
    for new in range(key_columns, len(widths)):
        if sum(widths[index] + _COLUMN_GAP for index in [*indices, new]) > _LINE_WIDTH + _MAX_COLUMN_WIDTH:
            yield indices
            indices = list(range(key_columns))
        indices.append(new)
    yield indices


def _split_rows(cells: Cells, widths: Sequence[int]) -> Iterator[Cells]:
    """Yield the rows in pieces that each fit the height of a page, and begin with the headings."""

    def height(row: Sequence[str]) -> int:
        return max(len(textwrap.wrap(cell, width)) for cell, width in zip(row, widths, strict=True))

    headings, *rows = cells
    page = [headings]
    for row in rows:
        if len(page) > 1 and sum(map(height, [*page, row])) > _PAGE_LINES:
            yield page
            page = [headings]
        page.append(row)
    yield page


def _render(cells: Cells, widths: Sequence[int]) -> str:
    total_width = max(sum(width + _COLUMN_GAP for width in widths), _LINE_WIDTH)
    shares = [(width + _COLUMN_GAP) / total_width - 0.0005 for width in widths]  # rounded down, to stay within a line
    columns = "".join(rf"p{{\dimexpr{share:.4f}\linewidth-2\tabcolsep}}" for share in shares)
    headings, *rows = (
        " & ".join(rf"\raggedright {_render_cell(cell)}" for cell in row) + r" \tabularnewline" for row in cells
    )
    lines = [rf"\noindent\begin{{tabular}}{{{columns}}}", r"\toprule", headings, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}"])


def _render_cell(cell: str) -> str:
    if _FIGURE.fullmatch(cell):
        with_minus_signs = re.sub(r"-(?=\d)", "$-$", _escape(cell))
        return with_minus_signs.replace(", ", r",\penalty500\ ")  # prefer a line break before the interval
    return " ".join(map(_render_word, cell.split()))


def _render_word(word: str) -> str:
    """Escape a word. A long word, such as a dotted key, may break anywhere, and preferably after punctuation."""
    if len(word) <= _MAX_UNBROKEN_WORD:
        return _escape(word)
    return "".join(
        _escape(character) + (r"\penalty50{}" if character in "._=/:-" else r"\penalty5000{}") for character in word
    )


def _printable_text(cell: str) -> str:
    """Shorten a very long cell, and replace each character that plain pdflatex cannot print."""
    if len(cell) > _MAX_CELL_LENGTH:
        cell = textwrap.shorten(cell, _MAX_CELL_LENGTH, placeholder="...")
    on_one_line = " ".join(unicodedata.normalize("NFKC", cell).split())
    return "".join(map(_printable_character, on_one_line))


def _printable_character(character: str) -> str:
    """Return the character if plain pdflatex can print it, and otherwise its spelling in ASCII."""
    base, *marks = list(unicodedata.normalize("NFD", character))
    is_accented_letter = base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS
    if " " <= character <= "~" or ((character in _SYMBOLS or is_accented_letter) and _escape(character).isascii()):
        return character
    return "".join(filter(str.isprintable, anyascii(character))) or "?"


def _escape(text: str) -> str:
    escaped: str = unicode_to_latex(text, unknown_char_warning=False)
    return escaped.replace("|", r"\textbar{}")  # LaTeX's default font has a dash in the place of "|"
