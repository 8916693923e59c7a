"""The files of a result for a paper: one table in three formats, and one figure in two."""

import io
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acc3d.errors import Acc3DError
from acc3d.outputs import require_replaceable, write_output_files
from acc3d.tables import Rows, format_csv_table, format_latex_table, format_markdown_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TABLE_FILES, FIGURE_FILES = ("table.md", "table.tex", "table.csv"), ("figure.png", "figure.pdf")
FIGURE_DPI = 150
# Names are never parsed as math or passed to TeX, whatever a matplotlibrc says. Publishers require font type 42.
FIGURE_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9, "pdf.fonttype": 42}


def require_result_directory(output_directory: Path) -> None:
    """Raise unless `write_result_files` can write to `output_directory`."""
    if output_directory.exists() and not output_directory.is_dir():
        raise Acc3DError(f"{output_directory} is a file, but the output is a directory: choose another --out")
    require_replaceable(output_directory / name for name in (*TABLE_FILES, *FIGURE_FILES))


def to_printable(name: str) -> str:
    """Return `name` with escapes in place of control characters and of a file name's undecodable bytes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)


def write_result_files(
    output_directory: Path,
    table: Rows,
    caption: str,
    records: Sequence[Sequence[object]],
    draw_figure: Callable[["Figure"], None],
) -> str:
    """Write `table`, its unrounded `records` as CSV, and the figure. Return the Markdown. `caption` is not escaped."""
    import matplotlib
    from matplotlib.figure import Figure

    markdown = f"{format_markdown_table(table)}\n\n{caption}\n"
    texts = markdown, f"% {caption}\n{format_latex_table(table)}", format_csv_table(records)
    contents = {name: text.encode() for name, text in zip(TABLE_FILES, texts, strict=True)}
    with matplotlib.rc_context(FIGURE_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure(layout="constrained", dpi=FIGURE_DPI)
        draw_figure(figure)
        for name in FIGURE_FILES:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=name.rpartition(".")[2], dpi=FIGURE_DPI)
            contents[name] = buffer.getvalue()
    write_output_files({output_directory / name: content for name, content in contents.items()})
    return markdown
