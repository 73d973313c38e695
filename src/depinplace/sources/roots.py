"""Finds the folder of the project that a place belongs to."""

from __future__ import annotations

from pathlib import Path

_MARKERS = (".git", "pyproject.toml", "setup.py", "setup.cfg")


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
