"""Finds the folder of the project that a place belongs to."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

_MARKERS = (".git", "pyproject.toml", "setup.py", "setup.cfg")


def own_project(files: Collection[str]) -> Path | None:
    """The innermost folder that holds all the files, and is marked as a project."""
    if not files:
        return None
    common = Path(os.path.commonpath([os.path.dirname(file) for file in files]))
    for folder in (common, *common.parents):
        if any((folder / marker).exists() for marker in _MARKERS):
            return folder
    return None


def project_root(start: Path) -> str:
    """The repository, else the outermost package's folder, else the folder itself."""
    start = start.resolve()
    too_wide = (Path.home(), Path(start.anchor))
    for marker in _MARKERS:
        for folder in (start, *start.parents):
            if folder not in too_wide and (folder / marker).exists():
                return str(folder)
    while (start / "__init__.py").is_file() and start != start.parent:
        start = start.parent
    return str(start)
