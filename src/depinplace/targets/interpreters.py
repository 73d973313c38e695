"""Chooses the Python that runs a target."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from pathlib import Path

from depinplace.protocol.errors import CannotCheck

_ACTIVE_ENVIRONMENTS = ("VIRTUAL_ENV", "CONDA_PREFIX")


def choose(given: str | None, folder: str) -> str:
    """Links are not followed: a virtual environment's python is a link to one outside it."""
    if given:
        return _named(given, folder)
    if importlib.util.find_spec("torch"):
        return sys.executable
    for variable in _ACTIVE_ENVIRONMENTS:
        if os.environ.get(variable) and (python := _in_environment(Path(os.environ[variable]))):
            return python
    return shutil.which("python") or shutil.which("python3") or sys.executable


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
