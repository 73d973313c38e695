"""Puts this process, which must have one thread, into the kernel's part of a sandbox."""

from __future__ import annotations

import os
from collections.abc import Sequence

from depinplace.protocol import folder as run_folder
from depinplace.protocol.sandbox import Sandbox
from depinplace.runtime.sandbox import landlock, mounts
from depinplace.runtime.sandbox.caches import open_caches


def enter(level: Sandbox, folder: str, roots: Sequence[str]) -> None:
    """After an OSError the machine does not offer the level, and the process is of no further use."""
    shared = [os.path.dirname(folder), *open_caches(roots)]  # a run reads the folders of earlier runs
    if level is Sandbox.OVERLAY:
        edits = {path: own for own, path in run_folder.shadowed(folder)}
        mounts.enter(os.path.join(folder, "layers"), roots, shared, edits)
    elif level is Sandbox.LANDLOCK:
        kernel_folders = filter(os.path.isdir, mounts.KERNEL_FOLDERS)
        landlock.allow_writes_only_in([*shared, *kernel_folders])
