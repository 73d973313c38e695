"""Patches functions that take a path, so that it leads into the shadow."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from depinplace.runtime.overlay.shadow import Shadow
from depinplace.runtime.python.patches import replaced

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_PATH_NAMES = ("path", "file", "filename", "f", "database", "dst")
Locate = Callable[[Shadow, str, tuple[Any, ...], dict[str, Any]], str]


class _Inside(threading.local):
    active = False


class BuiltinLike:
    """Like a built-in function, and unlike a Python one, this does not become a method in a class body."""

    def __init__(self, original: Any, around: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._around = original, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original  # for `os.stat in os.supports_fd`

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> str:
        return str(self._original.__name__)


class Redirects:
    def __init__(self, shadow: Shadow, unchanged: tuple[str, ...]) -> None:
        """Paths that start with one of `unchanged` are examined in place: `inspect` examines thousands."""
        self.shadow, self._unchanged = shadow, unchanged
        self.stack = ExitStack()
        self._inside = _Inside()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self._inside.active = True
        try:
            yield
        finally:
            self._inside.active = False

    @property
    def is_suspended(self) -> bool:
        return self._inside.active

    def is_unchanged(self, path: Any) -> bool:
        return type(path) is str and path.startswith(self._unchanged)

    def resolve(self, path: Any, kwargs: dict[str, Any], follow: bool = True) -> str | None:
        """The absolute path, or None if the call is to go ahead as it is."""
        relative_to_descriptor = any(kwargs.get(name) is not None for name in ("dir_fd", "src_dir_fd"))
        if self.is_suspended or not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return None
        if relative_to_descriptor and not os.path.isabs(path):
            return None
        with self.suspended():
            return self.shadow.resolve(os.fsdecode(path), follow and kwargs.get("follow_symlinks", True))

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self.stack.enter_context(replaced(owner, name, value))

    def patch(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        if hasattr(owner, name):
            self.replace(owner, name, BuiltinLike(getattr(owner, name), around))

    def redirect(self, owner: Any, name: str, locate: Locate, position: int = 0, follow: bool = True) -> None:
        """Replaces one path argument with where it leads in the shadow."""

        def around(original: Any, *args: Any, **kwargs: Any) -> Any:
            if locate is to_read and args and self.is_unchanged(args[0]):
                return original(*args, **kwargs)
            keyword = next((name for name in _PATH_NAMES if name in kwargs), "")
            given: Any = args[position] if len(args) > position else kwargs.get(keyword)
            path = self.resolve(given, kwargs, follow)
            if path is None:
                return original(*args, **kwargs)
            with self.suspended():
                location = locate(self.shadow, path, args, kwargs)
                if location == path and not self.shadow.holds_working_directory() and os.path.lexists(given):
                    location = given  # so that the file keeps the name that the program gave it
            if len(args) > position:
                args = (*args[:position], location, *args[position + 1 :])
            else:
                kwargs[keyword] = location
            try:
                return original(*args, **kwargs)
            except OSError as error:
                if error.filename == location:
                    error.filename = os.fspath(given)
                raise

        self.patch(owner, name, around)


def to_read(shadow: Shadow, path: str, *call: Any) -> str:
    return shadow.to_read(path)


def to_load(shadow: Shadow, path: str, *call: Any) -> str:
    return shadow.to_load(path)


def to_change(shadow: Shadow, path: str, *call: Any) -> str:
    return shadow.to_write(path)


def to_overwrite(shadow: Shadow, path: str, *call: Any) -> str:
    return shadow.to_write(path, keep_content=False)


def to_create(shadow: Shadow, path: str, *call: Any) -> str:
    return shadow.to_create(path)


def by_mode(shadow: Shadow, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
    if kwargs.get("opener"):  # it calls os.open, and tempfile passes a folder here
        return str(os.fspath(args[0])) if args else path
    if not set(mode) & set("wxa+"):
        return shadow.to_load(path)
    return shadow.to_write(path, keep_content=not set(mode) & set("wx"))


def by_flags(shadow: Shadow, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    flags = args[1] if len(args) > 1 else kwargs["flags"]
    if not flags & _WRITING:
        return shadow.to_load(path)
    return shadow.to_write(path, keep_content=not flags & os.O_TRUNC)
