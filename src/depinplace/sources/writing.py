"""Writes several files, all or none."""

from __future__ import annotations

import os
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from depinplace.protocol.errors import CannotCheck
from depinplace.sources.documents import Documents, display


def write_all(documents: Documents, contents: Mapping[str, bytes], not_after: int) -> None:
    """`not_after` is when the first run began, in nanoseconds: a later save is not what was verified.

    Paths are real paths, so a symbolic link stays a link.
    """
    staged: list[str] = []
    path = ""
    try:
        pairs = {}
        for path, data in contents.items():
            if not os.stat(path).st_mode & stat.S_IWUSR or not os.access(path, os.W_OK):
                raise CannotCheck(f"{display(path)} is read-only, so nothing was written.")
            # The old bytes are staged too: on a full disk there would be no room to put them back.
            pairs[path] = _stage(path, data, staged), _stage(path, documents[path].data, staged)
        for path in contents:
            if Path(path).read_bytes() != documents[path].data or not_after < os.stat(
                path
            ).st_mtime_ns <= _now(staged):
                raise CannotCheck(
                    f"{display(path)} changed during the run, so nothing was written. Run again."
                )
        with _uninterrupted():
            _swap(pairs)
    except OSError as error:
        raise CannotCheck(f"Cannot write {display(path)}: {error.strerror}. Nothing was written.") from None
    finally:
        for temporary in staged:
            with suppress(FileNotFoundError):
                os.unlink(temporary)


def _now(staged: list[str]) -> int:
    """By the file system's own clock. A file dated in the future has not just been saved."""
    return os.stat(staged[-1]).st_mtime_ns


def _stage(path: str, data: bytes, staged: list[str]) -> str:
    descriptor, temporary = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".depinplace-")
    staged.append(temporary)
    with open(descriptor, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(descriptor)
    shutil.copymode(path, temporary)
    if hasattr(os, "chown"):
        with suppress(PermissionError):
            os.chown(temporary, os.stat(path).st_uid, os.stat(path).st_gid)
    return temporary


def _swap(pairs: Mapping[str, tuple[str, str]]) -> None:
    done = []
    try:
        for path, (new, _) in pairs.items():
            os.replace(new, path)
            done.append(path)
    except OSError:
        for path in done:
            os.replace(pairs[path][1], path)
        raise


@contextmanager
def _uninterrupted() -> Iterator[None]:
    names = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {name: signal.signal(name, signal.SIG_IGN) for name in names}
    try:
        yield
    finally:
        for name, handler in handlers.items():
            signal.signal(name, handler)
