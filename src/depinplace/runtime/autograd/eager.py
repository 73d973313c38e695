"""Switches `torch.compile` off for a block."""

from __future__ import annotations

import sys
from contextlib import ExitStack

import torch


def compilation_off() -> ExitStack:
    stack = ExitStack()
    # Nothing can have been compiled before Dynamo is imported, and importing it is slow.
    if dynamo := sys.modules.get("torch._dynamo"):
        stack.enter_context(dynamo.config.patch(disable=True))
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
    return stack
