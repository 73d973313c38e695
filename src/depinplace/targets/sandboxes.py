"""Which sandbox to try, and which failures it may have caused."""

from __future__ import annotations

import errno
import os
import sys

from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.sandbox import Sandbox

_BEST_FIRST = [Sandbox.OVERLAY, Sandbox.LANDLOCK, Sandbox.PYTHON]
_VARIABLE = "DEPINPLACE_SANDBOX"
# An overlay is a whole file system, and where it differs from the real one, a call fails. Only these errors of
# the system are known to come in it just as they would outside.
_NOT_FROM_THE_OVERLAY = {
    *("ENOENT", "EEXIST", "EISDIR", "ENOTDIR", "ENOMEM", "EPIPE"),
    *("EADDRINUSE", "ECONNRESET", "EHOSTUNREACH", "ENETUNREACH", "ETIMEDOUT"),
}
_WHY = {
    Sandbox.OVERLAY: "sudo and a few operations on files fail in it",
    Sandbox.LANDLOCK: "native code and shell commands can neither write files nor see those that Python wrote",
    Sandbox.PYTHON: "native code and shell commands do not see the files that Python wrote",
}


def candidates() -> list[Sandbox]:
    """The levels that this machine may offer, from the best."""
    if sys.platform != "linux":
        return [Sandbox.PYTHON]
    names = [level.value for level in _BEST_FIRST]
    highest = os.environ.get(_VARIABLE) or names[0]
    if highest not in names:
        raise CannotCheck(f"{_VARIABLE} must be one of: {', '.join(names)}.")
    return _BEST_FIRST[names.index(highest) :]


def blame(level: Sandbox, output: str) -> str:
    """If the sandbox may have caused a failure: how, and the way round it."""
    if level is Sandbox.NONE or (level is Sandbox.OVERLAY and not _shows_system_error(output)):
        return ""
    return f"depinplace's sandbox may have caused that: {_WHY[level]}. --no-sandbox runs on the real files."


def _shows_system_error(output: str) -> bool:
    for number, name in errno.errorcode.items():
        if name not in _NOT_FROM_THE_OVERLAY and os.strerror(number) in output:
            return True
    return "sudo:" in output
