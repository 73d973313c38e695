"""Sends the libraries that open files in C through the shadow, as each is imported."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

from depinplace.runtime.overlay.redirects import Redirects, to_load, to_overwrite
from depinplace.runtime.overlay.shadow import Shadow
from depinplace.runtime.python.patches import after_import, wrapped


def install(redirects: Redirects) -> None:
    for name, contain in (("torch", _torch), ("safetensors", _safetensors), ("sqlite3", _sqlite)):
        redirects.stack.enter_context(after_import(name, functools.partial(contain, redirects)))


def _torch(redirects: Redirects, torch: ModuleType) -> None:
    from depinplace.runtime.autograd.serialization import ZIP_WRITER  # imports torch

    redirects.redirect(torch.serialization, ZIP_WRITER, to_overwrite)
    redirects.redirect(torch, "load", to_load)
    redirects.redirect(torch.jit, "load", to_load)
    for scripted in (torch.ScriptModule, torch.ScriptFunction):
        redirects.redirect(scripted, "save", to_overwrite, 1)
        # A Python function in front makes it a method again.
        redirects.stack.enter_context(wrapped(scripted, "save", lambda save, *a, **k: save(*a, **k)))


def _safetensors(redirects: Redirects, safetensors: ModuleType) -> None:
    redirects.redirect(safetensors, "serialize_file", to_overwrite, 1)
    redirects.redirect(safetensors, "safe_open", to_load)
    # A library that was imported ahead of the run has bound these names already.
    for module in filter(None, map(sys.modules.get, ("safetensors.torch", "safetensors.numpy"))):
        for name in ("serialize_file", "safe_open"):
            redirects.replace(module, name, getattr(safetensors, name))


def _sqlite(redirects: Redirects, sqlite: ModuleType) -> None:
    redirects.redirect(sqlite.dbapi2, "connect", _to_database)
    redirects.replace(sqlite, "connect", sqlite.dbapi2.connect)  # the package has its own name for it


def _to_database(shadow: Shadow, path: str, *call: Any) -> str:
    return path if ":" in path else shadow.to_write(path)
