"""One table, for a terminal and for a notebook."""

import html
from collections.abc import Sequence

Cells = Sequence[Sequence[str]]


def as_text(title: str, rows: Cells, note: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([title, *lines, *([note] if note else [])])


def as_html(title: str, rows: Cells, note: str = "", *, has_header: bool = False) -> str:
    def line(row: Sequence[str], tag: str) -> str:
        cells = "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in row)
        return f"<tr>{cells}</tr>"

    body = "".join(line(row, "th" if has_header and not i else "td") for i, row in enumerate(rows))
    footer = f"<p>{html.escape(note)}</p>" if note else ""
    return f"<table><caption>{html.escape(title)}</caption>{body}</table>{footer}"
