"""The temporary folder of one `check` or `fix`, and those that killed ones have left."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from depinplace.sources import locks
from depinplace.targets import rescue

_PREFIX = "depinplace-"
_LOCK = "in-use"


class Scratch:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        self._lock = locks.create(self.path / _LOCK)

    def close(self) -> None:
        self._lock.close()
        remove(self.path)


def clear_abandoned() -> list[str]:
    """Says which backups it has rescued from them."""
    notes = []
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        if locks.is_abandoned(lock):
            with suppress(OSError):  # another depinplace may be clearing it too
                for run in filter(Path.is_dir, lock.parent.iterdir()):
                    notes += rescue.keep_backups(run)
                remove(lock.parent)
    return notes


def remove(folder: Path) -> None:
    """An overlay leaves folders that not even their owner may enter."""
    for parent, names, _ in os.walk(folder):
        for name in names:
            inner = os.path.join(parent, name)
            if not os.path.islink(inner):
                with suppress(OSError):
                    os.chmod(inner, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
