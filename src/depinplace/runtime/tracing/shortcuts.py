"""Keeps the kernels out of stretches where only torch's own temporaries are written.

Each call of a Python kernel costs tens of microseconds, and these stretches make most of the calls. If a
saved tensor is written in one after all, its version still moves, and the run is repeated without shortcuts.
The same goes for `resize_` and `as_strided_`, which have no kernel beside these shortcuts.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from depinplace.runtime.autograd import events, internals
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.tracing.tracer import Tracer


class Shortcuts:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._python_in_backward = False
        self.cells = ExitStack()  # to be closed before TorchScript compiles, as it would meet the wrappers

    def installed(self) -> ExitStack:
        stack = ExitStack()
        enter = stack.enter_context
        enter(self.cells).enter_context(internals.around_recurrent_cells(_without_kernels))
        enter(events.on_backward(self._backward))
        enter(events.on_step(self._before_step, self._after_step))
        enter(wrapped(torch.autograd.function.BackwardCFunction, "__init__", self._note_python))
        enter(wrapped(torch.autograd.graph.saved_tensors_hooks, "__enter__", self._note_python))
        for name in ("register_hook", "register_post_accumulate_grad_hook"):
            enter(wrapped(torch.Tensor, name, self._note_python))
        return stack

    def _note_python(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._python_in_backward = True
        return original(*args, **kwargs)

    def _backward(self, this: Pass) -> AbstractContextManager[Any]:
        internals.set_excluded(False)  # a step may have ended in an exception
        return nullcontext() if self._python_in_backward else internals.exclude_keys(internals.KEY_SET)

    def _before_step(self, optimizer: Optimizer) -> None:
        """With no graph alive, a step can harm nothing. LBFGS goes on to run its closure again."""
        is_plain = (
            type(optimizer).__module__.startswith("torch.optim.") and type(optimizer).__name__ != "LBFGS"
        )
        if is_plain and not self._tracer.watches and not optimizer.defaults.get("differentiable"):
            internals.set_excluded(True)

    def _after_step(self, optimizer: Optimizer) -> None:
        internals.set_excluded(False)


def _without_kernels(cell: Any, *args: Any, **kwargs: Any) -> Any:
    with internals.exclude_keys(internals.KEY_SET):
        return cell(*args, **kwargs)
