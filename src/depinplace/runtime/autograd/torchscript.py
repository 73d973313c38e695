"""TorchScript, whose code has no Python frames."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from depinplace.runtime.autograd import private
from depinplace.runtime.python.patches import wrapped

_gather = private.fetch("_C._profiler.gather_traceback")
_symbolize = private.fetch("_C._profiler.symbolize_tracebacks")


def running_frames() -> list[dict[str, Any]]:
    """Innermost first. Each has a `filename`, a `line` and a `name`."""
    captured = _gather(python=False, script=True, cpp=False)
    return list(_symbolize([captured])[0])


def before_compiling(note: Callable[[], None]) -> ExitStack:
    """Calls back before TorchScript code is compiled or loaded."""
    stack = ExitStack()
    for name in ("script", "load"):
        if hasattr(torch.jit, name):
            stack.enter_context(wrapped(torch.jit, name, functools.partial(_compile, note)))
    return stack


def _compile(note: Callable[[], None], original: Any, *args: Any, **kwargs: Any) -> Any:
    note()
    if original.__name__ == "script" and len(args) < 3:
        # TorchScript resolves a class's names in its caller's frame, which is now two further up.
        kwargs["_frames_up"] = kwargs.get("_frames_up", 0) + 2
    return original(*args, **kwargs)
