"""A checkpoint runs its function again in backward, on whatever its captured tensors hold by then."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from depinplace.runtime.autograd import modes, modules
from depinplace.runtime.autograd.tensors import is_tensor, tensors_in
from depinplace.runtime.python.patches import replaced
from depinplace.runtime.tracing.saved import Saved, Writer, same_values
from depinplace.runtime.tracing.tracer import Tracer


def captured(function: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    """The tensors that a callable may read without being given them."""
    yield from tensors_in(function)
    if isinstance(function, torch.nn.Module):
        # In training, a normalisation writes its statistics and does not read them.
        for module in function.modules():
            if isinstance(module, modules.Normalisation) and module.training:
                continue
            yield from filter(is_tensor, vars(module).values())
            yield from module.buffers(recurse=False)
        yield from function.parameters()
    elif depth:
        for member in _members(function):
            yield from captured(member, depth - 1)


def _members(function: Any) -> Iterator[Any]:
    if isinstance(function, functools.partial):
        yield from (function.func, *function.args, *function.keywords.values())
    elif isinstance(function, MethodType):
        yield function.__self__
    elif isinstance(function, FunctionType):
        yield from map(function.__globals__.get, function.__code__.co_names)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not bound yet
                yield cell.cell_contents


def writers_of(watched: Sequence[Saved]) -> list[Writer]:
    writers = []
    for saved in watched:
        if saved.differs():
            writers += saved.writers()
    return list(dict.fromkeys(writers))


def is_repeated(recomputed: torch.Tensor, saved: Saved) -> bool:
    """Some kernels do not give the same bits twice."""
    original = saved.original
    if saved.unused or same_values(recomputed, original):
        return True
    is_alike = recomputed.shape == original.shape and recomputed.dtype == original.dtype
    if not is_alike or not original.is_floating_point():
        return False
    with modes.unobserved():
        allowed = 16 * torch.finfo(original.dtype).eps * original.abs().max()
        return bool((recomputed - original).abs().max() <= allowed)


class _Compared:
    """A reentrant checkpoint's function. Its first call saves nothing, so the results stand for it."""

    def __init__(self, tracer: Tracer, function: Callable[..., Any]) -> None:
        self._tracer, self._function = tracer, function
        self._captured = tracer.watch_all(captured(function))
        self._first: tuple[Saved, ...] | None = None

    def __call__(self, *args: Any) -> Any:
        result = self._function(*args)
        outputs = list(tensors_in(result))
        if self._first is None:
            self._first = self._tracer.watch_all(outputs)
            return result
        for output, first in zip(outputs, self._first, strict=False):
            if not is_repeated(output, first):
                writers = writers_of(self._captured)
                self._tracer.hit(first, output, raises=False, writers=writers, bridged=False)
                break
        return result


def comparing_reentrant(tracer: Tracer) -> AbstractContextManager[None]:
    original = CheckpointFunction.forward

    def forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        return original(ctx, _Compared(tracer, function), *args)

    return replaced(CheckpointFunction, "forward", staticmethod(forward))
