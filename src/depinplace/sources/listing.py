"""Lists the Python files and notebooks of a project, without reading through its data sets."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

MOST_FOLDERS = 20_000
MOST_SOURCES = 20_000
DATA_FILES = 500  # a folder that opens with so many files, and no source among them, is a data set
_SUFFIXES = (".py", ".ipynb")
_INSTALLED = {"__pycache__", "node_modules", "site-packages"}
_ENVIRONMENT_MARKERS = {"pyvenv.cfg", "conda-meta"}


class Listing(NamedTuple):
    paths: list[str]
    is_complete: bool


def sources_below(roots: Iterable[str]) -> Listing:
    """Nearest first, so that a limit cuts off what is least likely to matter."""
    pending = deque(dict.fromkeys(roots))
    seen = set(pending)
    paths: list[str] = []
    while pending:
        if len(seen) - len(pending) >= MOST_FOLDERS or len(paths) >= MOST_SOURCES:
            return Listing(paths, is_complete=False)
        sources, folders = _contents(pending.popleft())
        paths += sources
        pending += (folder for folder in folders if folder not in seen)
        seen.update(folders)
    return Listing(paths, is_complete=True)


def _contents(folder: str) -> tuple[list[str], list[str]]:
    sources: list[str] = []
    folders: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for count, entry in enumerate(entries):
                if entry.name in _ENVIRONMENT_MARKERS:
                    return [], []
                if count - len(folders) >= DATA_FILES and not sources:
                    break
                if entry.name.startswith(".") or entry.name in _INSTALLED:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif entry.name.endswith(_SUFFIXES) and entry.is_file():
                    sources.append(os.path.realpath(entry.path))
    except OSError:  # what the user cannot read, the user's program cannot import
        return [], []
    return sorted(sources), sorted(folders)
