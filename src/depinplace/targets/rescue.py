"""Keeps a program's backup of a file that was really lost, where only Python's view guards the files.

A program may back up its checkpoint in Python, which happens in the view, and then overwrite the real one from C
or a shell. A plain run would keep the backup. So the view lists the real files that the program has read or moved,
and those beside which it has written. If one of them is lost by the end, what the run wrote is not thrown away.
"""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from depinplace.protocol import folder as run_folder
from depinplace.sources.documents import display


def keep_backups(folder: Path) -> list[str]:
    """Never replaces a file. Says what it has kept."""
    lost = _lost(folder)
    sentences = []
    copies = {size: _restore_copies(folder, size) for size in set(lost.values())}
    if restored := sorted(display(path) for paths in copies.values() for path in paths):
        sentences.append(f"What the program saved as {', '.join(restored)} was kept, as it may be a backup.")
    if not all(copies.values()) and any(run_folder.shadowed(str(folder))):  # they may be in an archive
        kept = tempfile.mkdtemp(prefix="depinplace-kept-")
        shutil.move(folder / "files", kept)
        sentences.append(f"What else the run wrote was kept in {kept}.")
    (folder / run_folder.ORIGINALS).unlink(missing_ok=True)
    if not sentences:
        return []
    return [" ".join([f"{', '.join(map(display, lost))} changed during the run.", *sentences])]


def _lost(folder: Path) -> dict[str, int]:
    """The files that have changed or gone, with the sizes they had."""
    lost: dict[str, int] = {}
    with suppress(FileNotFoundError), open(folder / run_folder.ORIGINALS, encoding="utf-8") as originals:
        for line in originals:
            path, size, modified = json.loads(line)
            if _is_lost(path, size, modified):
                lost.setdefault(path, size)
    return lost


def _is_lost(path: str, size: int, modified: int | None) -> bool:
    if modified is None:  # the program has not read it, so it has no backup of it
        return not os.path.lexists(path)
    with suppress(OSError):
        found = os.stat(path)
        return (found.st_size, found.st_mtime_ns) != (size, modified)
    return True


def _restore_copies(folder: Path, size: int) -> list[str]:
    """Brings each file of that size to where the program put it. Any of them may be the backup."""
    restored = []
    for own, path in list(run_folder.shadowed(str(folder))):
        if os.lstat(own).st_size == size:
            while os.path.lexists(path):
                path += ".kept"
            with suppress(OSError):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.copy2(own, path)
                restored.append(path)
                os.unlink(own)
    return restored
