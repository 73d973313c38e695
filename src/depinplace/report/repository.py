"""Code hosts want paths from the repository's root, and a project may be a subfolder of it."""

from __future__ import annotations

import os
from pathlib import Path

from depinplace.findings import Place


def root() -> Path:
    """Where git is not installed, GitHub's checkout has no `.git`, and only the workspace tells the root."""
    here = Path.cwd().resolve()
    folders = (here, *here.parents)
    for folder in folders:
        if (folder / ".git").exists():
            return folder
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", here)).resolve()
    if workspace in folders:
        return workspace
    return here


def from_root(path: str) -> str:
    return Path(os.path.relpath(Path.cwd().resolve() / path, root())).as_posix()


def span_in_file(place: Place) -> tuple[int, int, int | None, int | None]:
    """Line, end line, column and end column. A host knows a notebook only as JSON, and has no columns in it."""
    if place.cell is None:
        return place.line, place.end_line, place.column, place.end_column
    return place.file_line or 1, place.file_line or 1, None, None
