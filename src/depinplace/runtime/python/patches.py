"""Patches of torch and Python that undo themselves."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_INHERITED = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    previous = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if previous is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, previous)


def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Calls of `owner.name(...)` become `around(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return replaced(owner, name, wrapper)


def in_new_threads(context: Callable[[], AbstractContextManager[Any]]) -> AbstractContextManager[None]:
    """Torch's hooks, dispatch keys and modes are thread-local, so each new thread has to enter them."""

    def bootstrap(original: Callable[..., None], thread: threading.Thread) -> None:
        with context():
            original(thread)

    return wrapped(threading.Thread, "_bootstrap_inner", bootstrap)


class _ImportWatcher:
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        spec = self._ask_later_finders(name, path, target)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                self._callback(module)

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec

    def _ask_later_finders(self, name: str, path: Sequence[str] | None, target: Any) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                return spec
        return None


@contextmanager
def after_import(name: str, callback: Callable[[ModuleType], None]) -> Iterator[None]:
    """Calls back once the module is imported: at once, if it already is."""
    watcher = _ImportWatcher(name, callback)
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        with suppress(ValueError, AttributeError):  # at the interpreter's exit there is no meta path
            sys.meta_path.remove(watcher)
