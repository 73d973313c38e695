"""Keeps the kernels out of stretches where only torch's own temporaries are written.

Each call of a Python kernel costs tens of microseconds, and these stretches make most of the calls: a
recurrent cell, a batch normalisation, a backward pass that calls no Python, and a step with no graph alive.
If a saved tensor is written in one after all, its version still moves, and the run is repeated without
shortcuts.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack, nullcontext
from threading import get_ident
from typing import Any

import torch
from torch.optim import Optimizer

from depinplace.runtime.autograd import events, graph, kernels, modes, modules
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.autograd.tensors import has_hooks, is_expanded, storage_key
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import CallPath
from depinplace.runtime.tracing.tracer import UNPINNED, Tracer

_BUFFERS_OF_BATCH_NORM = 3  # the mean, the variance and the count of batches


class Shortcuts:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._python_in_backward = False
        self._passes_seen: set[CallPath] = set()
        self._writable: dict[int, bool] = {}  # by the id of an optimizer
        self.layers = ExitStack()  # to be closed before TorchScript compiles, as it would meet the wrappers

    def installed(self) -> ExitStack:
        stack = ExitStack()
        enter = stack.enter_context
        enter(self.layers)
        self.layers.enter_context(modules.around_recurrent_cells(self._cell))
        self.layers.enter_context(modules.around_batch_norm(self._batch_norm))
        enter(events.on_backward(self._backward))
        enter(events.on_step(self._before_step, self._after_step))
        enter(wrapped(torch.autograd.function.BackwardCFunction, "__init__", self._note_python))
        enter(wrapped(torch.autograd.graph.saved_tensors_hooks, "__enter__", self._note_python))
        for name in ("register_hook", "register_post_accumulate_grad_hook"):
            enter(wrapped(torch.Tensor, name, self._note_python))
        for name in kernels.RESHAPING:
            enter(wrapped(torch.Tensor, name, self._reshape))
        stack.callback(modes.suspend_kernels, False)
        return stack

    def _cell(self, cell: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return cell(*args, **kwargs)
        return self._as_one_operation(cell, args, kwargs)

    def _batch_norm(self, forward: Any, layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        """In training it writes its buffers. That needs no kernel while no graph holds them."""
        if torch.compiler.is_compiling() or not layer.training:
            return forward(layer, *args, **kwargs)
        storages = self._tracer.storages
        keys = []
        for buffer in modules.buffers_of(layer).values():
            if type(buffer) is not torch.Tensor or buffer.is_inference():
                return forward(layer, *args, **kwargs)
            keys.append(storage_key(buffer))
        if len(keys) != _BUFFERS_OF_BATCH_NORM or storages.holds_one_of(keys):
            return forward(layer, *args, **kwargs)
        result = self._as_one_operation(forward, (layer, *args), kwargs)
        storages.mark_unused(keys)
        return result

    def _as_one_operation(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """All that it saves comes from one line of the user's, so one walk of the stack serves."""
        tracer = self._tracer
        tracer.pinned = get_ident(), None, tracer.saving_path()
        were_suspended = modes.are_kernels_suspended()
        modes.suspend_kernels(True)
        try:
            return function(*args, **kwargs)
        finally:
            modes.suspend_kernels(were_suspended)
            tracer.pinned = UNPINNED

    def _reshape(self, method: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """These methods have no kernel here, so that only a program's own calls enter Python."""
        with modes.no_torch_function():
            if not tensor.is_inference():
                self._tracer.before_write(tensor, storage_key(tensor), method.__name__)
        return method(tensor, *args, **kwargs)

    def _note_python(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._python_in_backward = True
        return original(*args, **kwargs)

    def _backward(self, this: Pass) -> AbstractContextManager[Any]:
        modes.suspend_kernels(False)  # a step may have ended in an exception
        path = self._tracer.current_path()
        if path not in self._passes_seen:  # a parameter's hooks may be older than a `trace()` block
            self._passes_seen.add(path)
            leaves = graph.leaves(graph.reachable(graph.root_nodes(this.roots)))
            self._python_in_backward |= any(map(has_hooks, leaves))
        return nullcontext() if self._python_in_backward else modes.without_kernels()

    def _before_step(self, optimizer: Optimizer) -> None:
        if _is_plain(optimizer) and self._is_writable(optimizer) and not self._tracer.storages.holds_any():
            modes.suspend_kernels(True)

    def _after_step(self, optimizer: Optimizer) -> None:
        modes.suspend_kernels(False)

    def _is_writable(self, optimizer: Optimizer) -> bool:
        """A write that PyTorch refuses has to pass a kernel, to be reported."""
        if events.identity_of(optimizer) not in self._writable:
            parameters = events.parameters_of(optimizer)
            self._writable[events.identity_of(optimizer)] = not any(map(_is_refused, parameters))
        return self._writable[events.identity_of(optimizer)]


def _is_plain(optimizer: Optimizer) -> bool:
    """LBFGS goes on to run its closure again."""
    if not type(optimizer).__module__.startswith("torch.optim."):
        return False
    return type(optimizer).__name__ != "LBFGS" and not optimizer.defaults.get("differentiable")


def _is_refused(parameter: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(parameter):
        return False
    return parameter.is_inference() or is_expanded(parameter)
