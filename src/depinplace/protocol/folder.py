"""The files in a run's private folder."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

PLAN_VARIABLE = "DEPINPLACE_PLAN"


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
    return str(Path(folder, "files", real.drive.strip(":\\").replace("\\", "-"), *real.parts[1:]))
