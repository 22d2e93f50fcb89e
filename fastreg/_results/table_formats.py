"""The rendering of a table's cells as text, Markdown, HTML or LaTeX. Every cell is escaped."""

import html
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

type TableFormat = Literal["text", "markdown", "html", "latex"]

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]|~$]")
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_NEGATIVE_NUMBER = re.compile(r"(?<![\w.])-(?=\d)")
_TRAILING_STARS = re.compile(r"\*+$")


class TableCells(NamedTuple):
    """Each row starts with its label."""

    header: list[str]
    estimates: list[list[str]]
    statistics: list[list[str]]
    note: str

    def escape(self, escape_text: Callable[[str], str]) -> TableCells:
        """A copy in which each cell is one line, and escaped."""

        def escape_row(row: list[str]) -> list[str]:
            return [escape_text(" ".join(cell.splitlines())) for cell in row]

        return TableCells(
            escape_row(self.header),
            list(map(escape_row, self.estimates)),
            list(map(escape_row, self.statistics)),
            escape_text(self.note),
        )


def align_rows(rows: list[list[str]]) -> list[list[str]]:
    """Pad the cells of each column to one width: the first column on the right, and the others on the left."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [[label.ljust(label_width), *map(str.rjust, cells, widths, strict=True)] for label, *cells in rows]


def format_html_row(row: list[str], tag: str = "td") -> str:
    """The escaped cells of `row`, of which the first is a header."""
    label, *cells = (html.escape(cell) for cell in row)
    return f"<tr><th>{label}</th>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"


def _render_text(table: TableCells) -> str:
    table = table.escape(str)
    # Padding every cell to the most stars of its column keeps the last digits aligned.
    star_counts = [[len(cell) - len(cell.rstrip("*")) for cell in row[1:]] for row in table.estimates]
    paddings = [max(counts) for counts in zip([0] * len(table.header[1:]), *star_counts, strict=True)]
    no_stars = [0] * len(paddings)
    rows = [
        [
            row[0],
            *(
                cell + " " * (padding - count)
                for cell, padding, count in zip(row[1:], paddings, counts, strict=True)
            ),
        ]
        for row, counts in zip(
            [table.header, *table.estimates, *table.statistics],
            [no_stars, *star_counts, *[no_stars] * len(table.statistics)],
            strict=True,
        )
    ]
    header, *lines = ("  ".join(row) for row in align_rows(rows))
    rule, n_estimates = "-" * len(header), len(table.estimates)
    lines = [header, rule, *lines[:n_estimates], rule, *lines[n_estimates:], rule, table.note]
    return "\n".join(line.rstrip() for line in lines).rstrip()


def _render_markdown(table: TableCells) -> str:
    table = table.escape(lambda text: _MARKDOWN_SPECIAL.sub(r"\\\g<0>", html.escape(text, quote=False)))
    header, *rows = align_rows([table.header, *table.estimates, *table.statistics])
    alignments = ["-" * max(len(cell) - 1, 1) + ":" for cell in header]
    lines = [f"| {' | '.join(row)} |" for row in (header, [alignments[0][::-1], *alignments[1:]], *rows)]
    return "\n".join([*lines, "", table.note]).rstrip()


def _render_html(table: TableCells) -> str:
    lines = ["<table>", f"<thead>{format_html_row(table.header, 'th')}</thead>"]
    for rows in (table.estimates, table.statistics):
        lines += ["<tbody>", *map(format_html_row, rows), "</tbody>"]
    if table.note:
        lines.append(
            f'<tfoot><tr><td colspan="{len(table.header)}">{html.escape(table.note)}</td></tr></tfoot>'
        )
    return "\n".join([*lines, "</table>"])


def _render_latex(table: TableCells) -> str:
    def format_row(row: list[str]) -> str:
        # After \\, LaTeX would read a leading [ or * as part of that command.
        return "{}" * row[0].lstrip().startswith(("[", "*")) + " & ".join(row) + r" \\"

    def format_number(cell: str) -> str:
        return _TRAILING_STARS.sub(r"$^{\g<0>}$", _NEGATIVE_NUMBER.sub("$-$", cell))

    table, n_columns = table.escape(lambda text: text.translate(_LATEX_ESCAPES)), len(table.header)
    estimates = [[label, *map(format_number, cells)] for label, *cells in table.estimates]
    lines = [rf"\begin{{tabular}}{{l{'c' * (n_columns - 1)}}}", r"\hline"]
    for rows in ([table.header], estimates, table.statistics):
        lines += [*map(format_row, rows), r"\hline"]
    if table.note:
        lines.append(rf"\multicolumn{{{n_columns}}}{{l}}{{\footnotesize {table.note}}} \\")
    return "\n".join([*lines, r"\end{tabular}"])


RENDERERS: dict[TableFormat, Callable[[TableCells], str]] = {
    "text": _render_text,
    "markdown": _render_markdown,
    "html": _render_html,
    "latex": _render_latex,
}
