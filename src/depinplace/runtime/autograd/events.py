"""Backward passes and optimizer steps, for all who watch them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from depinplace.runtime.autograd import engine
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import outward


@dataclass
class Pass:
    """One call of `backward` or `autograd.grad`. A watcher may change `outputs` and `keep_graph`."""

    outputs: tuple[Any, ...]
    output_grads: tuple[Any, ...]
    inputs: tuple[Any, ...]
    keep_graph: bool
    accumulates: bool
    frame: FrameType
    results: tuple[Any, ...] = ()  # what `autograd.grad` returns, once the pass has run

    @property
    def roots(self) -> list[torch.Tensor]:
        return [output for output in self.outputs if isinstance(output, torch.Tensor)]


def on_backward(watch: Callable[[Pass], AbstractContextManager[Any]]) -> AbstractContextManager[None]:
    """Runs each pass inside `watch`. The passes nested in it, such as a reentrant checkpoint's, are its own."""
    depth = threading.local()

    def around(
        run: Any, outputs: Any, grads: Any, keep: bool, create: bool, inputs: Any, *rest: Any, **options: Any
    ) -> Any:
        if getattr(depth, "inside", False) or engine.current_node() is not None:
            return run(outputs, grads, keep, create, inputs, *rest, **options)
        this = Pass(tuple(outputs), grads, inputs, keep, options["accumulate_grad"], sys._getframe())
        depth.inside = True
        try:
            with watch(this):
                results = run(this.outputs, grads, this.keep_graph, create, inputs, *rest, **options)
                this.results = results or ()
                return results
        finally:
            depth.inside = False
            del this  # it refers to this frame, and a cycle would keep the graph alive

    return engine.around_engine(around)


@contextmanager
def on_step(
    before: Callable[[Optimizer], None], after: Callable[[Optimizer], None] = lambda optimizer: None
) -> Iterator[None]:
    """`before` is called when the gradients that a step will use are in place."""

    def is_nested(optimizer: Optimizer) -> bool:
        # `super().step()` fires the hooks a second time, from a second frame of torch's wrapper.
        wrapper = sys._getframe(2)
        callers = (frame for frame in outward(wrapper.f_back) if frame.f_code is wrapper.f_code)
        return any(frame.f_locals.get("self") is optimizer for frame in callers)

    def pre_hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_nested(optimizer):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            before(optimizer)
            return None

        def watched_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            loss = closure(*closure_args, **closure_kwargs)
            before(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], watched_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched_closure}

    def post_hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_nested(optimizer):
            after(optimizer)

    with register_optimizer_step_pre_hook(pre_hook), register_optimizer_step_post_hook(post_hook):
        yield


def on_new_parameters(note: Callable[[list[torch.Tensor]], None]) -> AbstractContextManager[None]:
    """Tells the parameters of each optimizer as it is given them."""

    def add_param_group(original: Any, optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        original(optimizer, param_group)
        note(parameters_of(optimizer))

    return wrapped(Optimizer, "add_param_group", add_param_group)


def identity_of(optimizer: Optimizer) -> int:
    """An optimizer that has been freed may leave its id to a new one, for other parameters."""
    first = next(iter(parameters_of(optimizer)), None)
    return hash((id(optimizer), id(first)))


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
