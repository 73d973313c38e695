"""The files in a run's private folder."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PLAN_VARIABLE = "DEPINPLACE_PLAN"

LOG = "log"
NO_SANDBOX = "no-sandbox"  # why the machine does not offer the level that was asked for
NOT_STARTED = "not-started"  # why the program, or a Python that it started, could not run
ORIGINALS = "originals"  # the real files that the program may have made a backup of


def store(value: object, path: Path) -> None:
    """Readers never see half a file, also when the writer is killed."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(value))
    partial.replace(path)


def load(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def shadow_of(folder: str, path: str) -> str:
    """Where a run keeps its own version of the file at an absolute path."""
    real = Path(path)
    drive = real.drive.strip(":\\").replace("\\", "-")
    return str(Path(folder, "files", drive, *real.parts[1:]))


def shadowed(folder: str) -> Iterator[tuple[str, str]]:
    """Each of the run's own files, with the path that the program knows it by."""
    top = os.path.join(folder, "files")
    for parent, _, names in os.walk(top):
        for name in names:
            own = os.path.join(parent, name)
            first, *rest = Path(own).relative_to(top).parts
            start = f"{first}:\\" if os.name == "nt" else f"/{first}"
            yield own, os.path.join(start, *rest)
