"""A copy-on-write view of the file system. What a run writes goes to its own folder, and it alone sees it.

The state is on disk, so all the processes of a run share it, and a kill has nothing to undo.
"""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
from collections.abc import Sequence

from depinplace.protocol.folder import shadow_of
from depinplace.runtime.python.sites import is_within

_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR")


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class Shadow:
    """Each method takes a path as the program sees it. They must run with the file patches suspended."""

    def __init__(self, folder: str, roots: Sequence[str]) -> None:
        self._folder = folder
        self._files = os.path.join(folder, "files")
        self._gone = os.path.join(folder, "gone")
        self._roots = roots
        caches = [os.path.expanduser(path) for path in ("~/.cache", "~/.triton")]
        caches += filter(None, map(os.environ.get, _CACHE_VARIABLES))
        self._caches = [os.path.realpath(path) for path in caches]
        self._direct = ["/dev", "/proc", "/sys", os.path.dirname(folder)]

    def visible(self, path: str) -> str:
        """The path that the program should see for one that may lie in the shadow."""
        return (
            path[len(self._files) :] or os.sep if is_within(path, [self._files]) and os.sep == "/" else path
        )

    def holds_working_directory(self) -> bool:
        """Whether the program has entered a folder that only the shadow has."""
        return os.getcwd() != self.visible(os.getcwd())

    def resolve(self, path: str, follow: bool = True) -> str | None:
        """The absolute path, or None for devices, download caches and the run's temporary files."""
        absolute = os.path.join(self.visible(os.getcwd()), path) if not os.path.isabs(path) else path
        if is_within(os.path.normpath(absolute), self._direct):
            return None
        head, tail = os.path.split(absolute.rstrip(os.sep) or absolute)
        real = os.path.normpath(os.path.join(os.path.realpath(head), tail))
        for _ in range(40 if follow else 0):
            if not os.path.islink(link := self.to_read(real)):
                break
            real = os.path.realpath(os.path.join(os.path.dirname(real), os.readlink(link)))
        cached = is_within(real, self._caches) and not is_within(real, self._roots)
        return None if cached or is_within(real, self._direct) else real

    def _marker(self, path: str) -> str:
        return os.path.join(self._gone, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _is_original(self, path: str) -> bool:
        return os.path.lexists(path) and not os.path.exists(self._marker(path))

    def _exists(self, path: str) -> bool:
        return os.path.lexists(self.to_read(path))

    def to_read(self, path: str) -> str:
        own = shadow_of(self._folder, path)
        if os.path.lexists(own):
            return path if os.path.isdir(own) and os.path.isdir(path) and self._is_original(path) else own
        return own if os.path.exists(self._marker(path)) else path

    def to_write(self, path: str, keep_content: bool = True) -> str:
        own = shadow_of(self._folder, path)
        if not os.path.isdir(self.to_read(os.path.dirname(path))):
            raise _error(errno.ENOENT, path)
        os.makedirs(os.path.dirname(own), exist_ok=True)
        if os.path.lexists(own) or not self._is_original(path):
            return own
        if os.path.islink(path):
            os.symlink(os.readlink(path), own)
        elif os.path.isdir(path):
            os.makedirs(own, exist_ok=True)
        elif not os.path.isfile(path):
            return path  # a pipe or a socket keeps no bytes
        elif keep_content:
            shutil.copy2(path, own)
        else:
            open(own, "ab").close()
        return own

    def to_create(self, path: str) -> str:
        if self._exists(path):
            raise _error(errno.EEXIST, path)
        return self.to_write(path)

    def is_touched(self, folder: str) -> bool:
        return os.path.lexists(shadow_of(self._folder, folder)) or not self._is_original(folder)

    def names_in(self, folder: str) -> list[str]:
        own = shadow_of(self._folder, folder)
        names = set(os.listdir(self.to_read(folder)))
        names.update(os.listdir(own) if os.path.isdir(own) else ())
        return sorted(name for name in names if self._exists(os.path.join(folder, name)))

    def remove(self, path: str, folder: bool) -> None:
        if not self._exists(path):
            raise _error(errno.ENOENT, path)
        current = self.to_read(path)
        if folder != (os.path.isdir(current) and not os.path.islink(current)):
            raise _error(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self.names_in(path):
            raise _error(errno.ENOTEMPTY, path)
        own = self.to_write(path, keep_content=False)
        if own != path:
            (os.rmdir if folder else os.unlink)(own)
        self._hide(path)

    def _hide(self, path: str) -> None:
        if os.path.lexists(path):
            os.makedirs(self._gone, exist_ok=True)
            open(self._marker(path), "ab").close()

    def take(self, path: str) -> str:
        """Brings a file or a whole folder into the shadow and hides the original, ready to be renamed."""
        if not self._exists(path):
            raise _error(errno.ENOENT, path)
        own = self.to_write(path)
        if os.path.isdir(own) and not os.path.islink(own):
            for name in self.names_in(path):
                self.take(os.path.join(path, name))
        self._hide(path)
        return own
