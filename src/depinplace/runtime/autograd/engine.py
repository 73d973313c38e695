"""Autograd's engine: the one function that every backward pass goes through."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from depinplace.runtime.autograd import private

_RUN = "autograd._engine_run_backward"
_engine = private.fetch("autograd.Variable._execution_engine")

around_engine = private.patcher(_RUN)
current_node = private.fetch("_C._current_autograd_node")


def backward(roots: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> None:
    """`torch.autograd.backward` imports sympy to check the shapes of `grads`, which takes most of a second."""
    run = private.fetch(_RUN)  # as it is now, with its watchers
    run(tuple(roots), tuple(grads), False, False, (), allow_unreachable=True, accumulate_grad=True)


def run_engine(roots: Any, root_grads: Any, leaves: Any) -> tuple[torch.Tensor | None, ...]:
    """`autograd.grad`, past our own wrappers, keeping the graph."""
    gradients = _engine.run_backward(
        roots, root_grads, True, False, leaves, allow_unreachable=True, accumulate_grad=False
    )
    return tuple(gradients)
