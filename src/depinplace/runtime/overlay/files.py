"""Sends the file calls of the standard library through the shadow."""

from __future__ import annotations

import builtins
import errno
import io
import os
import pathlib
import shutil
import sys
import tokenize
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from depinplace.runtime.overlay.listing import Listing, ShadowEntry
from depinplace.runtime.overlay.redirects import (
    BuiltinLike,
    Redirects,
    by_flags,
    by_mode,
    to_change,
    to_create,
    to_read,
)


class Files:
    def __init__(self, redirects: Redirects) -> None:
        self._redirects, self._shadow = redirects, redirects.shadow

    def install_for_reading(self) -> None:
        """Enough for Python and pytest to load an edited source file."""
        redirect, replace = self._redirects.redirect, self._redirects.replace
        redirect(io, "open", by_mode)
        redirect(io, "open_code", to_read)
        redirect(os, "stat", to_read)
        replace(builtins, "open", io.open)
        replace(tokenize, "_builtin_open", io.open)
        self._rebind_pathlib()

    def install(self) -> None:
        redirect, patch, replace = self._redirects.redirect, self._redirects.patch, self._redirects.replace
        self.install_for_reading()
        replace(io, "FileIO", self._raw_file_class())
        redirect(os, "open", by_flags)
        for name in ("access", "chdir", "listxattr"):
            redirect(os, name, to_read)
        for name in ("lstat", "readlink"):
            redirect(os, name, to_read, follow=False)
        for name in ("chmod", "chown", "utime", "truncate", "setxattr"):
            redirect(os, name, to_change)
        for name, position in [("mkdir", 0), ("mkfifo", 0), ("symlink", 1)]:
            redirect(os, name, to_create, position, follow=False)
        for name in ("remove", "unlink", "rmdir"):
            patch(os, name, self._remove)
        for name in ("rename", "replace"):
            patch(os, name, self._move)
        patch(os, "link", self._link)
        patch(os, "listdir", self._listdir)
        patch(os, "scandir", self._scandir)
        patch(os, "getcwd", self._getcwd)
        patch(os.path, "realpath", self._realpath)
        self._avoid_descriptors()
        self._show_to_importers()
        self._rebind_early_imports()
        self._rebind_pathlib()

    def _getcwd(self, original: Callable[[], str]) -> str:
        if self._redirects.is_suspended:
            return original()
        return self._shadow.visible(original())

    def _realpath(self, original: Any, filename: Any, **options: Any) -> Any:
        if self._redirects.is_suspended or not self._redirects.is_unchanged(filename):
            return original(filename, **options)
        with self._redirects.suspended():
            return original(filename, **options)

    def _avoid_descriptors(self) -> None:
        """`rmtree` would delete through folder descriptors, which lead to the real files."""
        self._redirects.replace(shutil, "_use_fd_functions", False)
        if hasattr(shutil, "_rmtree_impl"):
            self._redirects.replace(shutil, "_rmtree_impl", vars(shutil)["_rmtree_unsafe"])

    def _show_to_importers(self) -> None:
        """The import system goes past `os`, and so would miss a module that the run has written."""
        finders = sys.modules["importlib._bootstrap_external"]
        system = SimpleNamespace(**vars(finders._os))
        system.stat, system.listdir, system.getcwd = os.stat, os.listdir, os.getcwd
        self._redirects.replace(finders, "_os", system)

    def _rebind_early_imports(self) -> None:
        """These modules of the standard library take their own reference to a function as they are imported."""
        bound = [("bz2", "_builtin_open"), ("tarfile", "bltn_open")]
        for module, name in bound:
            if module in sys.modules:
                self._redirects.replace(sys.modules[module], name, io.open)
        if globber := getattr(sys.modules.get("glob"), "_StringGlobber", None):  # pathlib's, in Python 3.13
            for name in {"scandir", "lstat"} & vars(globber).keys():
                self._redirects.replace(globber, name, staticmethod(getattr(os, name)))

    def _rebind_pathlib(self) -> None:
        """In Python 3.10 it keeps its own references to the functions of `os` and `io`."""
        if accessor := getattr(pathlib, "_NormalAccessor", None):
            for name in list(vars(accessor)):
                function = getattr(io if name == "open" else os, name, None)
                if isinstance(function, BuiltinLike):
                    self._redirects.replace(accessor, name, function)

    def _raw_file_class(self) -> type:
        raw = io.FileIO

        class Kind(type(raw)):  # type: ignore[misc]
            def __instancecheck__(cls, instance: Any) -> bool:
                if cls is FileIO:  # `open` still makes its files of the real class
                    return isinstance(instance, raw)
                return bool(super().__instancecheck__(instance))

        class FileIO(raw, metaclass=Kind):  # type: ignore[valid-type,misc]
            def __init__(inner, file: Any, *args: Any, **kwargs: Any) -> None:
                if (path := self._redirects.resolve(file, {})) is not None:
                    with self._redirects.suspended():
                        file = by_mode(self._shadow, path, (file, *args), kwargs)
                super().__init__(file, *args, **kwargs)

        return FileIO

    def _remove(self, original: Any, path: Any, **kwargs: Any) -> None:
        if (resolved := self._redirects.resolve(path, kwargs, follow=False)) is None:
            original(path, **kwargs)
            return
        with self._redirects.suspended():
            self._shadow.remove(resolved, folder=original.__name__ == "rmdir")

    def _move(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self._redirects.resolve(src, kwargs, follow=False)
        target = self._redirects.resolve(dst, kwargs, follow=False)
        if source is None and target is None:
            original(src, dst, **kwargs)
            return
        shadow = self._shadow
        with self._redirects.suspended():
            if source and not os.path.lexists(shadow.to_read(source)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(src))
            if target:
                dst = shadow.to_write(target, keep_content=False)
            if source:
                src = shadow.take(source)
            original(src, dst)

    def _link(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self._redirects.resolve(src, kwargs, follow=False)
        target = self._redirects.resolve(dst, kwargs, follow=False)
        if source is None and target is None:
            original(src, dst, **kwargs)
            return
        with self._redirects.suspended():
            if source:
                src = self._shadow.to_write(source)
            if target:
                dst = self._shadow.to_create(target)
            original(src, dst)

    def _changed_names(self, path: Any) -> list[str] | None:
        """The names in a folder. None if the real folder has the same."""
        folder = self._redirects.resolve(path, {})
        if folder is None:
            return None
        with self._redirects.suspended():
            if self._shadow.holds_working_directory() or self._shadow.is_touched(folder):
                return self._shadow.names_in(folder)
        return None

    def _listdir(self, original: Any, path: Any = None) -> Any:
        if path is None:
            path = "."
        names = self._changed_names(path)
        if names is None:
            return original(path)
        if isinstance(path, bytes):
            return list(map(os.fsencode, names))
        return names

    def _scandir(self, original: Any, path: Any = None) -> Any:
        if path is None:
            path = "."
        if self._changed_names(path) is None:
            return original(path)
        return Listing([ShadowEntry(os.fspath(path), name) for name in os.listdir(path)])
