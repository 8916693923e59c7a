"""Tables as Markdown, CSV and LaTeX. Every cell is escaped, so that a name is never markup, a formula or a command."""

import csv
import io
import re
from collections.abc import Sequence

type Rows = Sequence[Sequence[str]]  # the header, then the body. The first column has names, and the others numbers

MISSING_VALUE = "–"
LATEX_REPLACEMENTS = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, a bracket or a star would be its argument
    "*": "{*}",
    "±": r"$\pm$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "Δ": r"$\Delta$",
    "×": r"$\times$",
    MISSING_VALUE: "--",
}


def format_interval(mean: float | None, ci95_half_width: float | None, decimal_count: int) -> str:
    values = (value for value in (mean, ci95_half_width) if value is not None)
    return " ± ".join(f"{value:z.{decimal_count}f}" for value in values) or MISSING_VALUE


def escape_markdown(text: str) -> str:
    """Escape `text` for Markdown. An underscore within a word is not markup, and is left unescaped."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def escape_csv(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return re.sub(r"^(?=[-=+@\t\r])", "'", value) if isinstance(value, str) else value


def escape_latex(text: str) -> str:
    return "".join(LATEX_REPLACEMENTS.get(character, character) for character in " ".join(text.split()))


def format_markdown_table(rows: Rows) -> str:
    """The columns are padded, so that the table is also aligned in a terminal."""
    header, *body = ([escape_markdown(cell) for cell in row] for row in rows)
    name_width, *widths = (max(4, *map(len, column)) for column in zip(header, *body, strict=True))
    delimiters = ["-" * name_width, *(":".rjust(width, "-") for width in widths)]
    lines = ([name.ljust(name_width), *map(str.rjust, cells, widths)] for name, *cells in (header, delimiters, *body))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_csv_table(rows: Sequence[Sequence[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows([escape_csv(value) for value in row] for row in rows)
    return buffer.getvalue()


def format_latex_table(rows: Rows) -> str:
    """Return a `tabular` environment, which needs the booktabs package."""
    header, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in rows)
    opening = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])
