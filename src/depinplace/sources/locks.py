"""Tells what a running depinplace is using from what a killed one has left.

The system releases a lock when its process dies, also across containers and after a reboot.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl


def create(path: Path, content: bytes = b"") -> BinaryIO:
    """The file is in use until it is closed."""
    file = open(path, "xb")  # noqa: SIM115
    if sys.platform != "win32":
        with suppress(OSError):  # a file system without locks
            fcntl.flock(file, fcntl.LOCK_EX)
    file.write(content + b"\n")  # an empty file may be one that is about to be locked
    file.flush()
    return file


def is_abandoned(path: Path) -> bool:
    """Only a file of this user's can be."""
    try:
        if not path.stat().st_size:
            return False
        if sys.platform == "win32":
            os.rename(path, path)  # refused while the file is open
            return True
        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return path.lstat().st_uid == os.geteuid()
    except OSError:
        return False
