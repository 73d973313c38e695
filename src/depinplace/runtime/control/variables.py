"""Notices environment variables that a program sets before it imports torch.

torch reads variables such as OMP_NUM_THREADS as it is imported, and a forked run has imported it long before the
program's first line. So the first import statement that names a preloaded library is caught. If variables have
changed by then, the run starts again from a process that had them while it imported torch.
"""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Callable, Collection
from typing import Any

# These are read later, when the GPU is first used or the ranks meet.
_READ_LATER = {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "MASTER_ADDR", "MASTER_PORT"}
# These are set for a notebook, and read by the installers that it starts.
_READ_LATER |= {"PIP_DRY_RUN", "CONDA_DRY_RUN"}


def before_first_import(preloaded: Collection[str], callback: Callable[[dict[str, str]], None]) -> None:
    """The callback gets the variables that have changed."""
    at_start = dict(os.environ)
    original = builtins.__import__

    def watching_import(name: str, *args: Any, **kwargs: Any) -> Any:
        if name.partition(".")[0] in preloaded and builtins.__import__ is watching_import:
            importer = sys._getframe(1).f_globals.get("__name__") or ""
            if importer.partition(".")[0] not in (*preloaded, "depinplace"):
                builtins.__import__ = original
                callback(_changed_since(at_start))
        return original(name, *args, **kwargs)

    builtins.__import__ = watching_import


def _changed_since(earlier: dict[str, str]) -> dict[str, str]:
    changed = {}
    for name, value in os.environ.items():
        if earlier.get(name) != value and name not in _READ_LATER:
            changed[name] = value
    return changed
