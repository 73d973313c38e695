"""Makes Python import the user's files from the source that the run sees, which may have been edited."""

from __future__ import annotations

import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import Sites


def compile_file(path: str) -> CodeType:
    with open(path, "rb") as file:
        return compile(file.read(), path, "exec", dont_inherit=True)


def from_source(sites: Sites, on_load: Callable[[str], None]) -> AbstractContextManager[None]:
    """Cached bytecode would hide an edit, and writing it would leave files in the project."""

    def get_code(original: Any, loader: SourceFileLoader, name: str) -> Any:
        unit = sites.units[loader.path]
        if unit is None:
            return original(loader, name)
        on_load(unit.path)
        return compile_file(loader.path)

    return wrapped(SourceFileLoader, "get_code", get_code)


def run_as_main(path: str, namespace: dict[str, Any]) -> None:
    """Does what `python path` does."""
    absolute = os.path.abspath(path)
    namespace.update(__file__=absolute, __spec__=None, __package__=None, __cached__=None)
    namespace["__loader__"] = SourceFileLoader("__main__", absolute)
    exec(compile_file(absolute), namespace)


class _ScriptImporter(importlib.abc.InspectLoader):
    def __init__(self, path: str) -> None:
        self._path = path

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self, is_package=False) if name == "__main__" else None

    def get_code(self, name: str) -> CodeType:
        """Under this file's name, so that tracebacks leave it out."""
        return compile(self.get_source(name), __file__, "exec")

    def get_source(self, name: str) -> str:
        folder = os.path.dirname(os.path.realpath(self._path))
        return (
            f"__import__('sys').path[0] = {folder!r}\n"
            f"__import__('sys').modules[{__name__!r}].run_as_main({self._path!r}, globals())"
        )


def take_over_script(path: str) -> None:
    """The interpreter reads a script in C, unless a path hook claims it as it would a zip file."""
    importer = _ScriptImporter(path)

    def hook(entry: str) -> Any:
        if os.path.abspath(entry) != os.path.abspath(path):
            raise ImportError
        return importer

    sys.path_hooks.insert(0, hook)
