"""The labelled report as Jupyter shows it."""

from __future__ import annotations

from html import escape

from depinplace.findings import Results
from depinplace.report import text

# Readable on light and dark themes.
_CSS = {
    "bold": "font-weight:bold",
    "red": "color:#d9453a",
    "green": "color:#2e9e4f",
    "cyan": "color:#2b8fc9",
    "yellow": "color:#b8860b",
    "dim": "opacity:.7",
}


def render(report: Results) -> str:
    rows = [*text.rows(report), *text.diff_rows(report.diff)]
    spans = "\n".join(f'<span style="{_CSS.get(row.style, "")}">{escape(row.text)}</span>' for row in rows)
    return f'<pre style="white-space:pre-wrap">{spans}</pre>'
