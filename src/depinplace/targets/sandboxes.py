"""Which sandbox to try, and which failures it may have caused."""

from __future__ import annotations

import os
import re
import sys

from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.sandbox import Sandbox

_BEST_FIRST = [Sandbox.OVERLAY, Sandbox.LANDLOCK, Sandbox.PYTHON]
_VARIABLE = "DEPINPLACE_SANDBOX"
# An overlay is a whole file system. Where it differs from the real one, it answers with one of these errors.
_OVERLAY_ERRORS = re.compile(
    "Read-only file system|cross-device link|resource busy|Value too large|No space left|Input/output error"
    "|Too many levels of symbolic|Operation not permitted|Connection refused|must be setuid|no new privileges"
)
_WHY = {
    Sandbox.OVERLAY: "a few operations on files fail in its overlay",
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
    if level is Sandbox.NONE or (level is Sandbox.OVERLAY and not _OVERLAY_ERRORS.search(output)):
        return ""
    return f"depinplace's sandbox may have caused that: {_WHY[level]}. --no-sandbox runs on the real files."
