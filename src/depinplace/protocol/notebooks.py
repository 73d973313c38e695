"""The code cells of a notebook. The tool and the run read them here, so that both count them alike."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

_NOT_CODE = ("markdown", "raw", "heading")


@dataclass(frozen=True)
class Cell:
    number: int  # among all cells, from 1
    source: str
    tags: tuple[str, ...]


def code_cells(text: str) -> list[Cell]:
    """Raises ValueError, KeyError or TypeError for what is no notebook in format 3 or 4."""
    notebook = json.loads(text)
    version = notebook["nbformat"]
    if type(version) is not int or version not in (3, 4):
        raise ValueError(f"its nbformat is {version!r}")
    code = []
    for number, cell in enumerate(_all_cells(notebook), 1):
        if cell["cell_type"] == "code":
            code.append(Cell(number, _source(cell, version), _tags(cell)))
        elif cell["cell_type"] not in _NOT_CODE:  # it may be code that would go unchecked
            raise ValueError(f"cell {number} has the type {cell['cell_type']!r}")
    return code


def _all_cells(notebook: Any) -> list[Any]:
    if notebook["nbformat"] == 4:
        return list(notebook["cells"])
    cells = []
    for worksheet in notebook["worksheets"]:
        cells += worksheet["cells"]
    return cells


def _source(cell: Any, version: int) -> str:
    if version == 4:
        return "".join(cell["source"])
    lines = cell["input"]
    if isinstance(lines, list) and not all(str(line).endswith("\n") for line in lines[:-1]):
        raise ValueError("its lines are stored without their line breaks")
    return "".join(lines)


def _tags(cell: Any) -> tuple[str, ...]:
    match cell:
        case {"metadata": {"tags": list(tags)}}:
            return tuple(map(str, tags))
    return ()
