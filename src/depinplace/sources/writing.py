"""Writes several files, all or none.

The new and the old bytes of each file are staged beside it, and then renamed into place with signals held back.
A journal names the staged files for as long as they exist, so that the next run can undo what a kill cut short.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from depinplace.protocol.errors import CannotCheck
from depinplace.sources import locks
from depinplace.sources.documents import Documents, display
from depinplace.sources.roots import project_root

SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)
]
has_written = threading.Event()  # from then on, an interruption can no longer say that nothing was written


class _Change(NamedTuple):
    path: str
    token: str
    new_digest: str

    def staged(self, which: str) -> str:
        return os.path.join(os.path.dirname(self.path), f".depinplace-{self.token}.{which}")

    def is_in_place(self) -> bool:
        with suppress(OSError):
            return sha256(Path(self.path).read_bytes()).hexdigest() == self.new_digest
        return False


def write_all(documents: Documents, contents: Mapping[str, bytes], not_after: int) -> None:
    """`not_after` is when the first run began, in nanoseconds: a later save is not what was verified.

    Paths are real paths, so a symbolic link stays a link.
    """
    changes = [
        _Change(path, secrets.token_hex(6), sha256(data).hexdigest()) for path, data in contents.items()
    ]
    path = changes[0].path
    try:
        with _signals_held(), _journal(changes):
            for change in changes:
                path = change.path
                _require_writable(path)
                _stage(change.staged("new"), contents[path], like=path)
                # On a full disk there would be no room to put the old bytes back.
                _stage(change.staged("old"), documents[path].data, like=path)
            for change in changes:
                path = change.path
                _require_unchanged(change, documents[path].data, not_after)
            for change in changes:
                path = change.path
                os.replace(change.staged("new"), path)
            has_written.set()
    except OSError as error:
        raise CannotCheck(f"Cannot write {display(path)}: {error.strerror}. Nothing was written.") from None


def recover() -> list[str]:
    """Clears up after a run that was killed while it wrote. Says what it did."""
    notes = []
    for folder in _journal_folders():
        for journal in filter(locks.is_abandoned, folder.glob(".depinplace-*.journal")):
            with suppress(OSError, ValueError, TypeError):
                changes = [_Change(*fields) for fields in json.loads(journal.read_bytes())]
                for path in _settle(changes):
                    notes.append(
                        f"An earlier run was killed while it wrote. Its edit of {display(path)} was undone."
                    )
                journal.unlink()
    return notes


def _journal_folders() -> list[Path]:
    return [Path(project_root(Path.cwd())), Path(tempfile.gettempdir())]


@contextmanager
def _journal(changes: Sequence[_Change]) -> Iterator[None]:
    folder = next(folder for folder in _journal_folders() if os.access(folder, os.W_OK))
    journal = folder / f".depinplace-{secrets.token_hex(6)}.journal"
    try:
        with locks.create(journal, json.dumps(changes).encode()) as file:
            os.fsync(file.fileno())
            try:
                yield
            finally:
                _settle(changes)
    finally:
        journal.unlink(missing_ok=True)


def _settle(changes: Sequence[_Change]) -> list[str]:
    """Undoes a write that is not complete, and removes the staged files. A file saved since is left alone."""
    undone = []
    if any(os.path.exists(change.staged("new")) for change in changes):
        for change in changes:
            if change.is_in_place() and os.path.exists(change.staged("old")):
                os.replace(change.staged("old"), change.path)
                undone.append(change.path)
    for change in changes:
        for which in ("new", "old"):
            Path(change.staged(which)).unlink(missing_ok=True)
    return undone


def _require_writable(path: str) -> None:
    if not os.stat(path).st_mode & stat.S_IWUSR or not os.access(path, os.W_OK):
        raise CannotCheck(f"{display(path)} is read-only, so nothing was written.")


def _require_unchanged(change: _Change, data: bytes, not_after: int) -> None:
    # By the file system's own clock. A file dated in the future has not just been saved.
    now = os.stat(change.staged("old")).st_mtime_ns
    was_saved = not_after < os.stat(change.path).st_mtime_ns <= now
    if was_saved or Path(change.path).read_bytes() != data:
        raise CannotCheck(
            f"{display(change.path)} changed during the run, so nothing was written. Run again."
        )


def _stage(staged: str, data: bytes, like: str) -> None:
    with open(staged, "xb") as file:
        shutil.copymode(like, staged)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if hasattr(os, "chown"):
        with suppress(PermissionError):
            os.chown(staged, os.stat(like).st_uid, os.stat(like).st_gid)


@contextmanager
def _signals_held() -> Iterator[None]:
    """Signals that arrive in the block are delivered after it."""
    held: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            handlers[number] = signal.signal(number, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in held:
            signal.raise_signal(number)
