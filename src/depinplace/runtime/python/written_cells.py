"""Ties a file that `%%writefile` made to the cell that holds its source.

A repair in the file would be lost at the notebook's next run, so it belongs in the cell. In a run, the file
starts with a comment that names the cell and takes the place of the `%%writefile` line. Its lines and columns
are then the cell's, and any process can tell whose they are.
"""

from __future__ import annotations

import json
from contextlib import suppress

from depinplace_codemods.facts.places import Unit

_MARK = "# depinplace cell: "


def marked(body: str, cell: Unit, lines_before: int) -> str:
    header = _MARK + json.dumps(cell) + "\n" * lines_before
    if body.startswith("#!"):
        shebang, _, rest = body.partition("\n")
        return f"{shebang}\n{header}{rest}"
    return header + body


def unmarked(text: str) -> str:
    return "".join(line for line in text.splitlines(keepends=True) if not line.startswith(_MARK))


def cell_of(path: str) -> Unit | None:
    with suppress(OSError, ValueError, TypeError), open(path, encoding="utf-8") as file:
        for line in (file.readline(5000), file.readline(5000)):
            if line.startswith(_MARK):
                return Unit(*json.loads(line.removeprefix(_MARK)))
    return None
