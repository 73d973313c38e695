"""Quotes a span of source, and underlines it as a terminal would space it."""

from __future__ import annotations

import unicodedata

from depinplace.findings import Place
from depinplace.report import wording

_MOST_LINES = 4
_TAB = 4


def quoted(place: Place) -> list[str]:
    """With line numbers, and without the indentation that the lines share."""
    margin = _margin(place)
    lines = []
    for number, line in enumerate(_first_lines(place), place.line):
        lines.append(f"{number:>5} |  {line[margin:].expandtabs(_TAB)}")
    return lines


def underline(place: Place, mark: str, label: str) -> str:
    lines, margin = _first_lines(place), _margin(place)
    if len(lines) > 1:
        start = 0
        end = max(_width(line[margin:]) for line in lines)
    else:
        start = _width(lines[0][margin : place.column - 1])
        end = _width(lines[0][margin : place.end_column - 1])
    marks = mark * max(end - start, 1)
    return f"      |  {' ' * start}{marks} {label}"


def _first_lines(place: Place) -> list[str]:
    return place.source.split("\n")[:_MOST_LINES]


def _margin(place: Place) -> int:
    indents = []
    for line in place.source.split("\n"):
        if line.strip():
            indents.append(len(line) - len(line.lstrip()))
    return min(indents, default=0)


def _width(text: str) -> int:
    """In a terminal's cells."""
    width = 0
    for character in wording.printable(text.expandtabs(_TAB)):
        if unicodedata.combining(character):
            continue
        is_wide = unicodedata.east_asian_width(character) in ("W", "F")
        width += 2 if is_wide else 1
    return width
