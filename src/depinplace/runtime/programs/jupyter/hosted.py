"""Stands in for the modules that work only on Colab or Kaggle: mounting a drive, uploads, secrets.

Many notebooks try such an import to learn where they run, and then take another path that needs no stand-in.
So one is given only to an import statement outside any `try`, which would otherwise end the notebook.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from depinplace.runtime.programs.jupyter.skips import Skips
from depinplace.runtime.python.sites import Sites
from depinplace.runtime.python.syntax import enclosing_statements

_HOSTS = {"google.colab": "Colab", "kaggle_secrets": "Kaggle", "kaggle_datasets": "Kaggle"}


def _host_of(module: str) -> str | None:
    for package, host in _HOSTS.items():
        if f"{module}.".startswith(f"{package}."):
            return host
    return None


def draw_bars_as_text() -> None:
    """`tqdm.notebook` needs ipywidgets, which every hosted machine has and few others do."""
    if find_spec("tqdm") and not find_spec("ipywidgets"):
        text, widgets = import_module("tqdm.std"), import_module("tqdm.notebook")
        vars(widgets).update(tqdm=text.tqdm, tqdm_notebook=text.tqdm, trange=text.trange, tnrange=text.trange)


class _Absent(str):
    """Any member or result. As an empty string it also serves as a secret, and as a list of no uploads."""

    def __new__(cls, name: str, skips: Skips) -> _Absent:
        return super().__new__(cls)

    def __init__(self, name: str, skips: Skips) -> None:
        self._name, self._skips = name, skips

    def __getattr__(self, member: str) -> _Absent:
        if member.startswith("_"):
            raise AttributeError(member)
        return _Absent(f"{self._name}.{member}", self._skips)

    def __call__(self, *args: Any, **kwargs: Any) -> _Absent:
        self._skips.here(f"{self._name}()", f"it works only on {_host_of(self._name)}")
        return self

    def __enter__(self) -> _Absent:
        return self

    def __exit__(self, *error: object) -> None:
        return None


class HostedModules:
    """A finder and loader for `sys.meta_path`."""

    def __init__(self, sites: Sites, skips: Skips) -> None:
        self._sites, self._skips = sites, skips

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        is_missing_parent = name == "google" and PathFinder.find_spec(name) is None
        if (is_missing_parent or _host_of(name)) and self._is_needed():
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def _is_needed(self) -> bool:
        frames = self._sites.frames()
        if not frames:
            return False
        statements = enclosing_statements(frames[0])
        for frame in frames:
            if any(isinstance(statement, ast.Try) for statement in enclosing_statements(frame)):
                return False
        match statements:
            case [ast.Import(names=names), *_]:
                return any(_host_of(alias.name) for alias in names)
            case [ast.ImportFrom(module=module, names=names), *_]:
                return any(_host_of(f"{module}.{alias.name}") for alias in names)
        return False

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if _host_of(module.__name__):
            vars(module)["__getattr__"] = _Absent(module.__name__, self._skips).__getattr__
