"""Moves this process into a copy-on-write view of all the machine's files. It needs no privileges.

In a mount namespace of its own, which nothing outside sees, it builds a second root and switches to it. Each
writable file system appears there as the lower layer of an overlay, whose upper layer is in the run's folder.

Without privileges, the kernel refuses to overlay a folder that has another mount below it, as that would
uncover what the mount hides. Such a folder, `/` first of all, is rebuilt: its subfolders are overlaid one by
one, and the files directly in it are copied, or shown read-only if they are large.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from depinplace.runtime.sandbox import libc

KERNEL_FOLDERS = ("/dev", "/proc", "/sys")  # devices and shared memory are in them

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 32, 1 << 12, 1 << 14, 1 << 19
_DETACH = 2
_CAN_BE_UPPER = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "tmpfs"}
_COPY_BUDGET = 64 << 20  # for the files of one rebuilt folder


class Mount(NamedTuple):
    kind: str
    writable: bool


def enter(scratch: str, roots: Sequence[str], shared: Sequence[str], edits: Mapping[str, str]) -> None:
    """The `shared` folders stay real. `edits` maps a source file to the file that takes its place."""
    cwd = os.getcwd()
    as_user = _unshare(cwd)
    # Mounts still come in from outside, and none goes out.
    libc.call("mount", None, "/", None, _RECURSIVE | _SLAVE, None)
    edited_folders = [os.path.dirname(path) for path in edits]
    view = _View(scratch, [cwd, *roots, *edited_folders], edited_folders)
    view.build()
    for path in (*shared, *_sockets()):
        with suppress(FileNotFoundError, PermissionError):
            _bind(path, view.inside(path))
    for path, edited in edits.items():
        os.unlink(view.inside(path))
        shutil.copy(edited, view.inside(path))
    view.restore_modes()
    os.chdir(view.root)
    libc.call("pivot_root", ".", ".")
    libc.call("umount2", ".", _DETACH)
    os.chdir(cwd)
    if as_user:
        libc.drop_capabilities()


def _unshare(cwd: str) -> bool:
    """Says whether it took a user namespace, in which this process has all capabilities."""
    with suppress(PermissionError):
        libc.call("unshare", _NEW_MOUNTS)
        return False
    user, group = os.geteuid(), os.getegid()
    if user == 0 and os.stat(cwd).st_uid != 0:
        raise PermissionError("in a user namespace, root would lose its access to the project")
    libc.call("unshare", _NEW_USERS | _NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return True


class _View:
    def __init__(self, scratch: str, needed: Sequence[str], edited_folders: Sequence[str]) -> None:
        """The view is of no use unless the `needed` folders can be written in it."""
        self._scratch, self._needed, self._edited_folders = scratch, needed, edited_folders
        self._mounts = _mount_table()
        self._modes: dict[str, int] = {}
        self._overlays = 0
        self.root = os.path.join(scratch, "root")

    def inside(self, path: str) -> str:
        return self.root + path

    def build(self) -> None:
        os.mkdir(self._scratch)
        if self._mount_of(self._scratch).kind not in _CAN_BE_UPPER:
            libc.call("mount", "tmpfs", self._scratch, "tmpfs", 0, None)
        os.mkdir(self.root)
        _bind(self.root, self.root)  # the new root has to be a mount
        self._show("/")
        for folder in sorted(set(self._needed), reverse=True):
            if _is_below(folder, "/dev/shm"):
                self._overlay(folder)

    def restore_modes(self) -> None:
        for folder, mode in self._modes.items():
            with suppress(OSError):
                os.chmod(self.inside(folder), mode)

    def _mount_of(self, path: str) -> Mount:
        while path not in self._mounts and path != "/":
            path = os.path.dirname(path)
        return self._mounts.get(path, Mount("unknown", writable=True))

    def _mounts_below(self, folder: str) -> list[str]:
        return [point for point in self._mounts if _is_below(point, folder)]

    def _show(self, folder: str) -> None:
        below = self._mounts_below(folder)
        if folder in KERNEL_FOLDERS or self._cannot_change(folder, below):
            _bind(folder, self.inside(folder))
            return
        if self._mount_of(folder).kind == "autofs":  # it can only mount on demand where it is itself
            _bind(folder, self.inside(folder))
            self._show_mounts(below)
            return
        try:
            self._overlay(folder)
        except OSError:
            if below:
                self._rebuild(folder)
            elif _holds_any(folder, self._needed):
                raise
            else:
                _bind_read_only(folder, self.inside(folder))
        else:
            self._show_mounts(below)

    def _cannot_change(self, folder: str, below: Sequence[str]) -> bool:
        if folder == "/" or _holds_any(folder, self._edited_folders):
            return False
        return not any(self._mount_of(path).writable for path in (folder, *below))

    def _show_mounts(self, points: Sequence[str]) -> None:
        """An overlay does not reach into the mounts below its folder."""
        for point in points:
            if not any(_is_below(point, outer) for outer in points):
                self._show_entry(point, may_copy=False)

    def _overlay(self, folder: str) -> None:
        self._overlays += 1
        upper = os.path.join(self._scratch, f"upper-{self._overlays}")
        work = os.path.join(self._scratch, f"work-{self._overlays}")
        os.mkdir(upper)
        os.mkdir(work)
        self._prepare_upper(folder, upper)
        # Descriptors spare the escaping of commas and colons. `volatile` spares a sync of the whole disk.
        descriptors = [os.open(path, os.O_PATH) for path in (folder, upper, work)]
        options = (
            "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{},userxattr,volatile"
        )
        try:
            libc.call("mount", "overlay", self.inside(folder), "overlay", 0, options.format(*descriptors))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _prepare_upper(self, folder: str, upper: str) -> None:
        """The kernel cannot copy up a folder whose owner or group the namespace lacks, nor so write below it."""
        self._note_mode(folder)
        for needed in (*self._needed, os.path.realpath(os.path.expanduser("~"))):
            if _is_below(needed, folder) and os.path.isdir(needed):
                os.makedirs(os.path.join(upper, os.path.relpath(needed, folder)), exist_ok=True)
                while needed != folder:
                    self._note_mode(needed)
                    needed = os.path.dirname(needed)

    def _note_mode(self, folder: str) -> None:
        """A folder that is made here belongs to the user, who gets the rights that the real one gives."""
        mode = stat.S_IMODE(os.stat(folder).st_mode) & ~stat.S_IRWXU
        for right, bit in ((os.R_OK, stat.S_IRUSR), (os.W_OK, stat.S_IWUSR), (os.X_OK, stat.S_IXUSR)):
            if os.access(folder, right):
                mode |= bit
        self._modes[folder] = mode

    def _rebuild(self, folder: str) -> None:
        if os.listdir(self.inside(folder)):  # a mount point in an overlay is not empty
            libc.call("mount", "tmpfs", self.inside(folder), "tmpfs", 0, None)
        self._note_mode(folder)
        budget = _COPY_BUDGET
        for size, path in sorted(self._entries(folder)):
            budget -= size
            self._show_entry(path, may_copy=budget >= 0)

    def _entries(self, folder: str) -> Iterator[tuple[int, str]]:
        try:
            names = set(os.listdir(folder))
        except PermissionError:  # such as a /home that may be crossed and not listed
            known = (path for path in (*self._mounts, *self._needed) if _is_below(path, folder))
            names = {Path(path).relative_to(folder).parts[0] for path in known}
        for name in names:
            path = os.path.join(folder, name)
            with suppress(OSError):
                yield os.lstat(path).st_size, path

    def _show_entry(self, path: str, may_copy: bool) -> None:
        """What cannot be shown is left out, unless the run needs it."""
        target = self.inside(path)
        try:
            mode = os.lstat(path).st_mode
            if stat.S_ISDIR(mode):
                os.makedirs(target, exist_ok=True)
                self._show(path)
            elif stat.S_ISLNK(mode) or (stat.S_ISREG(mode) and may_copy):
                shutil.copy2(path, target, follow_symlinks=False)
            else:
                if not os.path.lexists(target):
                    Path(target).touch()
                _bind_read_only(path, target)
        except OSError:
            if path in KERNEL_FOLDERS or _holds_any(path, self._needed):
                raise


def _is_below(path: str, folder: str) -> bool:
    return path != folder and path.startswith(os.path.join(folder, ""))


def _holds_any(folder: str, paths: Sequence[str]) -> bool:
    return any(path == folder or _is_below(path, folder) for path in paths)


def _bind(source: str, target: str) -> None:
    libc.call("mount", source, target, None, _BIND | _RECURSIVE, None)


def _bind_read_only(source: str, target: str) -> None:
    """Devices, pipes and sockets still work there."""
    locked = os.statvfs(source).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    _bind(source, target)
    try:
        libc.call("mount", None, target, None, _REMOUNT | _BIND | _READ_ONLY | locked, None)
    except OSError:
        libc.call("umount2", target, _DETACH)
        raise


def _mount_table() -> dict[str, Mount]:
    """A later mount on the same point hides the earlier one."""
    mounts = {}
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        fields = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
        kind = fields[fields.index("-") + 1]
        mounts[point] = Mount(kind, writable="rw" in fields[5].split(","))
    return mounts


def _sockets() -> set[str]:
    """Seen through an overlay, a socket is another file, on which nobody listens."""
    sockets = set()
    with suppress(OSError):
        for line in os.fsdecode(Path("/proc/net/unix").read_bytes()).split("\n"):
            _, found, name = line.partition(" /")
            with suppress(OSError):
                if found and stat.S_ISSOCK(os.stat(f"/{name}").st_mode):
                    sockets.add(os.path.realpath(f"/{name}"))
    return sockets
