"""Chooses the Python that runs a target."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from depinplace.protocol.errors import CannotCheck
from depinplace.sources.roots import project_root

_ACTIVE_ENVIRONMENTS = ("VIRTUAL_ENV", "CONDA_PREFIX")
_PROJECT_ENVIRONMENTS = (".venv", "venv")


def choose(given: str | None, folder: str) -> str:
    """Links are not followed: a virtual environment's python is a link to one outside it."""
    if given:
        return _named(given, folder)
    if find_spec("torch"):
        return sys.executable
    # The tool's own environment has no torch, and uvx puts just that one first on the PATH.
    for python in _likely_pythons(folder):
        if python and os.path.dirname(python) != os.path.dirname(sys.executable):
            return python
    return sys.executable


def _likely_pythons(folder: str) -> Iterator[str | None]:
    active = [Path(os.environ[variable]) for variable in _ACTIVE_ENVIRONMENTS if os.environ.get(variable)]
    in_project = [Path(project_root(Path(folder)), name) for name in _PROJECT_ENVIRONMENTS]
    environments = [*active, *in_project]
    # conda's base environment is often active by itself, with nothing in it.
    for environment in (*filter(_has_torch, environments), *environments):
        yield _in_environment(environment)
    for programs in os.get_exec_path():
        yield shutil.which("python", path=programs) or shutil.which("python3", path=programs)


def _has_torch(environment: Path) -> bool:
    layouts = ("lib/python*/site-packages/torch", "Lib/site-packages/torch")
    return any(any(environment.glob(layout)) for layout in layouts)


def _named(given: str, folder: str) -> str:
    path = Path(os.path.abspath(os.path.join(folder, os.path.expanduser(given))))
    python = _in_environment(path) or shutil.which(str(path)) or shutil.which(given)
    if not python:
        raise CannotCheck(f"--python {given}: no such program or environment.")
    return os.path.abspath(python)


def _in_environment(folder: Path) -> str | None:
    for inside in ("bin/python", "Scripts/python.exe", "python.exe"):
        if (folder / inside).is_file():
            return os.path.abspath(folder / inside)
    return None
