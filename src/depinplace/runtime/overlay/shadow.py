"""A copy-on-write view of the file system. What a run writes goes to its own folder, and it alone sees it.

The state is on disk, so all the processes of a run share it, and a kill has nothing to undo.
"""

from __future__ import annotations

import errno
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress

from depinplace.protocol.folder import ORIGINALS, shadow_of
from depinplace.runtime.python.sites import is_within
from depinplace.runtime.sandbox.caches import open_caches

_MOST_LINKS = 40
_MOST_NEIGHBOURS = 1000
_SOURCES = (".py", ".pyc", ".ipynb")  # every run reads them, and users save them meanwhile


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class Shadow:
    """Each method takes a path as the program sees it. They must run with the file patches suspended."""

    def __init__(self, folder: str, roots: Sequence[str], lists_originals: bool = False) -> None:
        """With `lists_originals`, nothing guards the real files, so the tool is told which may have a backup here."""
        self._folder = folder
        self._files = os.path.join(folder, "files")
        self._gone = os.path.join(folder, "gone")
        self._roots = roots
        self._direct = ["/dev", "/proc", "/sys", *open_caches(roots)]
        self._lists_originals = lists_originals
        self._originals: set[str] = set()
        self._written_folders: set[str] = set()

    def visible(self, path: str) -> str:
        """The path that the program should see for one that may lie in the shadow."""
        if os.sep == "/" and is_within(path, [self._files]):
            return path[len(self._files) :] or os.sep
        return path

    def holds_working_directory(self) -> bool:
        """Whether the program has entered a folder that only the shadow has."""
        return os.getcwd() != self.visible(os.getcwd())

    def resolve(self, path: str, follow: bool = True) -> str | None:
        """The absolute path, or None for devices, download caches and the run's temporary files."""
        if not os.path.isabs(path):
            path = os.path.join(self.visible(os.getcwd()), path)
        if self._is_direct(os.path.normpath(path)):
            return None
        head, tail = os.path.split(path.rstrip(os.sep) or path)
        real = os.path.normpath(os.path.join(os.path.realpath(head), tail))
        if follow:
            real = self._follow_links(real)
        if self._is_direct(real):
            return None
        return real

    def _is_direct(self, path: str) -> bool:
        if is_within(path, [os.path.dirname(self._folder)]):
            return True
        return is_within(path, self._direct) and not is_within(path, self._roots)

    def _follow_links(self, path: str) -> str:
        for _ in range(_MOST_LINKS):
            link = self.to_read(path)
            if not os.path.islink(link):
                break
            path = os.path.realpath(os.path.join(os.path.dirname(path), os.readlink(link)))
        return path

    def _list_original(self, path: str) -> None:
        if not self._lists_originals or path in self._originals or path.endswith(_SOURCES):
            return
        self._originals.add(path)
        if os.path.isfile(path):
            found = os.stat(path)
            self._tell_tool(path, found.st_size, found.st_mtime_ns)

    def _list_neighbours(self, folder: str) -> None:
        """A program may save a new checkpoint here, and then have a shell remove the real one beside it."""
        if not self._lists_originals or folder in self._written_folders:
            return
        self._written_folders.add(folder)
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, _MOST_NEIGHBOURS):
                if not entry.name.startswith(".") and not entry.name.endswith(_SOURCES):
                    self._tell_tool(entry.path, entry.stat(follow_symlinks=False).st_size, modified=None)

    def _tell_tool(self, path: str, size: int, modified: int | None) -> None:
        """Without a time of change, the file only counts as lost once it is gone."""
        with open(os.path.join(self._folder, ORIGINALS), "a", encoding="utf-8") as originals:
            originals.write(json.dumps([path, size, modified]) + "\n")

    def _marker(self, path: str) -> str:
        return os.path.join(self._gone, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _is_original(self, path: str) -> bool:
        return os.path.lexists(path) and not os.path.exists(self._marker(path))

    def _exists(self, path: str) -> bool:
        return os.path.lexists(self.to_read(path))

    def to_read(self, path: str) -> str:
        own = shadow_of(self._folder, path)
        if os.path.isdir(own) and os.path.isdir(path) and self._is_original(path):
            return path  # the shadow only has it as the parent of something
        if os.path.lexists(own) or os.path.exists(self._marker(path)):
            return own
        return path

    def to_load(self, path: str) -> str:
        """For reading its content, which the program may then write elsewhere."""
        location = self.to_read(path)
        if location == path:
            self._list_original(path)
        return location

    def to_write(self, path: str, keep_content: bool = True) -> str:
        own = shadow_of(self._folder, path)
        if not os.path.isdir(self.to_read(os.path.dirname(path))):
            raise _error(errno.ENOENT, path)
        self._list_neighbours(os.path.dirname(path))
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
            self._list_original(path)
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
        if os.path.isdir(own):
            names.update(os.listdir(own))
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
        if folder:
            os.rmdir(own)
        elif own != path:
            os.unlink(own)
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


class EditsOnly(Shadow):
    """For a run on the real files, which still has to load the edited sources."""

    def resolve(self, path: str, follow: bool = True) -> str | None:
        real = os.path.realpath(path)
        if os.path.isfile(shadow_of(self._folder, real)):
            return real
        return None
