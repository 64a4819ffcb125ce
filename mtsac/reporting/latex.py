"""Tables for a paper. They need the booktabs package and no other, and pdflatex takes them whatever their text."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from anyascii import anyascii

_ESCAPES = (
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {letter: f"{{{letter}}}" for letter in "[*"}  # after a row's end, either would be read as an option
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': "''"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "ß": r"\ss{}"}
)
_GREEK = """
    alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma sigma tau upsilon phi chi
    psi omega
"""
_MATH = dict(zip("αβγδεζηθικλμνξοπρςστυφχψω", _GREEK.split(), strict=True))
_MATH |= {letter.upper(): _MATH[letter].capitalize() for letter in "γδθλξπσφψω"}
_MATH |= {"≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "±": "pm", "×": "times", "→": "to", "∞": "infty"}
_ACCENTS = {"\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0308": '"', "\u030c": "v", "\u0327": "c"}

# In characters of the table's font, on the narrowest of the usual pages.
_LINE, _GAP, _WIDEST_COLUMN, _LINES = 84, 1.6, 16, 56


def tabular(rows: Sequence[Sequence[str]], keys: int = 1) -> str:
    """What does not fit a page goes into further tables, each with the header and the first `keys` columns."""
    widths = [_width(column) for column in zip(*rows, strict=True)]
    parts = [
        _tabular([[row[index] for index in columns] for row in page], [widths[index] for index in columns])
        for columns in _side_by_side(widths, keys)
        for page in _pages(rows, [(index, widths[index]) for index in columns])
    ]
    opening = r"\begingroup\scriptsize\setlength{\tabcolsep}{2.5pt}"
    return "\n".join([opening, "\n\\par\\medskip\n".join(parts), r"\par\endgroup", ""])


def _width(column: Sequence[str]) -> int:
    """An interval goes below its figure, and a header may take several lines."""
    header, *cells = column
    pieces = [*header.split(), *(piece for cell in cells for piece in re.split(r" (?=\[)", cell))]
    return min(max(4, *map(len, pieces), len(header) // 4), _WIDEST_COLUMN)


def _side_by_side(widths: Sequence[int], keys: int) -> Iterator[list[int]]:
    columns = list(range(keys))
    for index in range(keys, len(widths)):
        if sum(widths[one] + _GAP for one in [*columns, index]) > _LINE + _WIDEST_COLUMN:
            yield columns
            columns = list(range(keys))
        columns.append(index)
    yield columns


def _pages(rows: Sequence[Sequence[str]], widths: list[tuple[int, int]]) -> Iterator[list[Sequence[str]]]:
    def height(row: Sequence[str]) -> int:
        return max(len(textwrap.wrap(row[index], width)) for index, width in widths)

    page = [rows[0]]
    for row in rows[1:]:
        if len(page) > 1 and sum(map(height, [*page, row])) > _LINES:
            yield page
            page = [rows[0]]
        page.append(row)
    yield page


def _tabular(rows: Sequence[Sequence[str]], widths: Sequence[int]) -> str:
    whole = max(sum(width + _GAP for width in widths), _LINE)
    columns = "".join(rf"p{{\dimexpr{(width + _GAP) / whole - 0.0005:.4f}\linewidth-2\tabcolsep}}" for width in widths)
    header, *body = (" & ".join(rf"\raggedright {_text(cell)}" for cell in row) + r" \tabularnewline" for row in rows)
    lines = [rf"\noindent\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}"])


def _text(cell: str) -> str:
    cell = textwrap.shorten(cell, 400, placeholder="...") if len(cell) > 400 else cell
    if figures := re.fullmatch(r"([-\d.%,]+)( \[[-\d.%, ]+\])?", cell):
        return re.sub(r"-(?=\d)", "$-$", "".join(map(_letter, figures[0]))).replace(", ", r",\penalty500\ ")
    return " ".join(map(_word, unicodedata.normalize("NFKC", cell).split()))


def _word(word: str) -> str:
    """A long one may break anywhere, and rather after a sign."""
    letters = [one for letter in word for one in (letter if _is_known(letter) else _in_ascii(letter))]
    breaks = (r"\penalty50{}" if one in "._=/:-" else r"\penalty5000{}" for one in letters)
    return "".join(map(_letter, letters) if len(letters) <= 11 else map(str.__add__, map(_letter, letters), breaks))


def _in_ascii(letter: str) -> str:
    return "".join(filter(str.isprintable, anyascii(letter))) or "?"


def _is_known(letter: str) -> bool:
    base, *marks = list(unicodedata.normalize("NFD", letter))
    accented = base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS
    return " " <= letter <= "~" or letter in _ESCAPES or _MATH.get(letter, "-") != "-" or accented


def _letter(letter: str) -> str:
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if letter in _MATH:
        return f"$\\{_MATH[letter]}$"
    return f"\\{_ACCENTS[marks[0]]}{{{base}}}" if marks else _ESCAPES.get(letter, letter)
