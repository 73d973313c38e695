"""Makes renaming work where the sandbox answers "invalid cross-device link" and the real disk would not.

An overlay cannot rename a folder of its lower layer, and the first Landlock moves nothing between folders.
"""

from __future__ import annotations

import errno
import os
import shutil
from contextlib import ExitStack
from typing import Any

from depinplace.runtime.overlay.redirects import BuiltinLike
from depinplace.runtime.python.patches import replaced


def by_copying() -> ExitStack:
    stack = ExitStack()
    for name in ("rename", "replace"):
        stack.enter_context(replaced(os, name, BuiltinLike(getattr(os, name), _rename)))
    return stack


def _rename(original: Any, src: Any, dst: Any, **descriptors: Any) -> None:
    try:
        original(src, dst, **descriptors)
    except OSError as error:
        if error.errno != errno.EXDEV or descriptors:
            raise
        _copy_and_remove(src, dst)


def _copy_and_remove(source: Any, target: Any) -> None:
    if os.path.isdir(source) and not os.path.islink(source):
        if os.path.isdir(target):
            os.rmdir(target)  # as a rename does, it refuses one that is not empty
        shutil.copytree(source, target, symlinks=True)
        shutil.rmtree(source)
        return
    if os.path.lexists(target):
        os.unlink(target)
    shutil.copy2(source, target, follow_symlinks=False)
    os.unlink(source)
