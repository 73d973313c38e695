"""Replaces the source of notebook cells in the JSON text itself.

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


def _children(text: str, start: int) -> Iterator[_Span]:
    """The spans of an array's items, or of an object's keys and values in turn."""
    position = start + 1
    while True:
        if between := _BETWEEN.match(text, position):
            position = between.end()
        if text[position] in "]}":
            return
        end = _DECODER.raw_decode(text, position)[1]
        yield position, end
        position = end


def _members(text: str, start: int) -> dict[str, _Span]:
    spans = _children(text, start)
    return {json.loads(text[slice(*key)]): value for key, value in zip(spans, spans, strict=True)}


@functools.lru_cache(maxsize=1)
def _sources(text: str) -> dict[int, _Span]:
    """The span of each code cell's source, by the cell's number."""
    notebook = _members(text, text.index("{"))
    if text[slice(*notebook["nbformat"])] == "4":
        sheets, key = [notebook], "source"
    else:
        sheets = [_members(text, start) for start, _ in _children(text, notebook["worksheets"][0])]
        key = "input"
    cells: list[_Span] = []
    for sheet in sheets:
        cells += _children(text, sheet["cells"][0])
    sources = {}
    for number, (start, _) in enumerate(cells, 1):
        if source := _members(text, start).get(key):
            sources[number] = source
    return sources


def file_line(text: str, cell: int, line: int) -> int:
    start, _ = _sources(text)[cell]
    if text[start] == "[" and (lines := list(_children(text, start))[:line]):
        start, _ = lines[-1]
    return text.count("\n", 0, start) + 1


def replace_sources(text: str, sources: Mapping[int, str]) -> str:
    spans = _sources(text)
    for number in sorted(sources, reverse=True):
        start, end = spans[number]
        text = text[:start] + _respelled(text[start:end], sources[number]) + text[end:]
    return text


def _respelled(old: str, source: str) -> str:
    ascii_only = old.isascii()
    if not old.startswith("["):
        return json.dumps(source, ensure_ascii=ascii_only)
    spans = list(_children(old, 0))
    spelling = {json.loads(old[start:end]): old[start:end] for start, end in spans}
    opening, closing = old[: spans[0][0]], old[spans[-1][1] :]
    separator = f",{opening[1:]}"
    if len(spans) > 1:
        separator = old[spans[0][1] : spans[1][0]]
    lines = (spelling.get(line) or json.dumps(line, ensure_ascii=ascii_only) for line in split_lines(source))
    return opening + separator.join(lines) + closing
