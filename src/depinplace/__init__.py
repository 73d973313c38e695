"""Finds, repairs and verifies the in-place writes that break PyTorch autograd.

The names in `__all__` are the whole public interface.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from depinplace.api import check, fix, trace
    from depinplace.findings import (
        Alternative,
        Finding,
        Place,
        Repair,
        Replacement,
        TargetResult,
        Verification,
    )
    from depinplace.report.public import Report

__all__ = [
    "Alternative",
    "Finding",
    "Place",
    "Repair",
    "Replacement",
    "Report",
    "TargetResult",
    "Verification",
    "check",
    "fix",
    "trace",
]


def __getattr__(name: str) -> Any:
    # pytest and every process of a traced program import this package, and need none of these.
    if name not in __all__:
        raise AttributeError(f"module 'depinplace' has no attribute {name!r}")
    if name.islower():
        module = "api"
    elif name == "Report":
        module = "report.public"
    else:
        module = "findings"
    return getattr(import_module(f"depinplace.{module}"), name)


def __dir__() -> list[str]:
    return list(__all__)
