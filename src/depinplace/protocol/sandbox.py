"""What keeps a run from the real files."""

from __future__ import annotations

from enum import Enum


class Sandbox(str, Enum):
    """From the best to none. The values appear in the JSON report."""

    OVERLAY = "overlay"  # the kernel's copy-on-write view, for every process and library
    LANDLOCK = "landlock"  # Python's view, and the kernel refuses every other write
    PYTHON = "python"  # Python's view alone
    NONE = "none"

    @property
    def needs_python_view(self) -> bool:
        return self in (Sandbox.LANDLOCK, Sandbox.PYTHON)
