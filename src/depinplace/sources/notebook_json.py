"""Reads the source of notebook cells, and replaces it in the JSON text itself.

Jupyter, Colab and VS Code each lay the JSON out in their own way, so writing it anew would change every line.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Mapping

from depinplace_codemods.source.text import split_lines

_DECODER = json.JSONDecoder()
_BETWEEN = re.compile(r"[\s,:]*")
_Span = tuple[int, int]


def code_cells(text: str) -> Iterator[tuple[int, str]]:
    """Each with its number among all cells. A cell of an unknown type may be code that would go unchecked."""
    notebook = json.loads(text)
    if type(version := notebook["nbformat"]) is not int or version != 4:
        raise ValueError(f"its nbformat is {version!r}")
    for number, cell in enumerate(notebook["cells"], 1):
        if cell["cell_type"] == "code":
            yield number, "".join(cell["source"])
        elif cell["cell_type"] not in ("markdown", "raw"):
            raise ValueError(f"cell {number} has the type {cell['cell_type']!r}")


def _children(text: str, start: int) -> Iterator[_Span]:
    """The spans of an array's items, or of an object's keys and values in turn."""
    position = start + 1
    while True:
        between = _BETWEEN.match(text, position)
        position = between.end() if between else position
        if text[position] in "]}":
            return
        end = _DECODER.raw_decode(text, position)[1]
        yield position, end
        position = end


def _member(text: str, start: int, name: str) -> _Span:
    spans = _children(text, start)
    return next(
        value for key, value in zip(spans, spans, strict=True) if json.loads(text[slice(*key)]) == name
    )


@functools.lru_cache(maxsize=1)
def _cells(text: str) -> list[_Span]:
    return list(_children(text, _member(text, text.index("{"), "cells")[0]))


def file_line(text: str, cell: int, line: int) -> int:
    start = _member(text, _cells(text)[cell - 1][0], "source")[0]
    items = list(_children(text, start))[:line] if text[start] == "[" else []
    return text.count("\n", 0, items[-1][0] if items else start) + 1


def replace_sources(text: str, sources: Mapping[int, str]) -> str:
    cells = _cells(text)
    for number in sorted(sources, reverse=True):
        start, end = _member(text, cells[number - 1][0], "source")
        text = text[:start] + _respelled(text[start:end], sources[number]) + text[end:]
    return text


def _respelled(old: str, source: str) -> str:
    ascii_only = old.isascii()
    if not old.startswith("["):
        return json.dumps(source, ensure_ascii=ascii_only)
    spans = list(_children(old, 0))
    spelling = {json.loads(old[start:end]): old[start:end] for start, end in spans}
    opening, closing = old[: spans[0][0]], old[spans[-1][1] :]
    separator = old[spans[0][1] : spans[1][0]] if len(spans) > 1 else f",{opening[1:]}"
    lines = (spelling.get(line) or json.dumps(line, ensure_ascii=ascii_only) for line in split_lines(source))
    return opening + separator.join(lines) + closing
