"""Keeps the tracer's saved-tensor hooks in force beside the user's own, checkpoints and torch.func."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from depinplace.runtime.autograd import internals, kernels
from depinplace.runtime.autograd.tensors import is_tensor
from depinplace.runtime.python.patches import in_new_threads
from depinplace.runtime.tracing import checkpoints
from depinplace.runtime.tracing.saved import Saved, same_values
from depinplace.runtime.tracing.tracer import Tracer


class _Thread(threading.local):
    entered = False
    user_hooks = 0
    suspended = False
    # Of the checkpoint that is being entered.
    keywords: tuple[Saved, ...] = ()
    captured: tuple[Saved, ...] = ()


class Hooks:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._thread = _Thread()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            internals.around_hook_stack(self._push, self._pop, self._disable, self._enable),
            internals.on_checkpoint(self._checkpoint),
            checkpoints.comparing_reentrant(self._tracer),
            in_new_threads(self._in_this_thread),
            self._in_this_thread(),
        ):
            yield

    @contextmanager
    def _in_this_thread(self) -> Iterator[None]:
        internals.push_hooks(self._tracer.pack, self._tracer.unpack)
        self._thread.entered = True
        try:
            with kernels.enabled():
                yield
        finally:
            self._thread.entered = False
            internals.pop_hooks()

    def _push(self, push: Any, pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
        """Only the innermost hooks run, so the user's are wrapped together with ours."""
        tracer = self._tracer
        recomputes = getattr(pack, "__qualname__", "").startswith("_checkpoint_hook")
        keywords, captured = self._thread.keywords, self._thread.captured
        self._thread.keywords = self._thread.captured = ()

        def pack_both(tensor: torch.Tensor) -> tuple[Saved, Any]:
            return self._pack(tensor), pack(tensor)

        def unpack_both(packed: tuple[Saved, Any]) -> Any:
            saved, theirs = packed[0], unpack(packed[1])
            if recomputes:
                return self._check_recomputed(saved, theirs, keywords, captured)
            aliases = internals.storage_key(theirs) == saved.watch.key
            if (
                aliases
                and not saved.unused
                and saved.copy is not None
                and not same_values(theirs, saved.copy)
            ):
                return tracer.hit(saved, theirs, raises=False)
            return theirs

        if getattr(pack, "__qualname__", "").startswith("_recomputation_hook"):
            push(pack, unpack)  # what it saves is checked against the first forward
        else:
            push(pack_both, unpack_both)
        self._thread.user_hooks += 1

    def _pack(self, tensor: torch.Tensor) -> Saved:
        saved = self._tracer.pack(tensor)
        saved.under_hooks = True
        return saved

    def _check_recomputed(
        self, saved: Saved, recomputed: torch.Tensor, keywords: tuple[Saved, ...], captured: tuple[Saved, ...]
    ) -> Any:
        if checkpoints.is_repeated(recomputed, saved):
            return recomputed
        for keyword in keywords:
            if keyword.differs():
                exposed = self._tracer.hit(keyword, keyword.tensor, raises=False) is keyword.tensor
                return recomputed if exposed else saved.original
        return self._tracer.hit(saved, recomputed, raises=False, writers=checkpoints.writers_of(captured))

    def _pop(self, pop: Any) -> None:
        pop()
        self._thread.user_hooks -= 1

    def _checkpoint(self, function: Any, kwargs: dict[str, Any]) -> None:
        """A checkpoint keeps its keyword arguments without asking autograd."""
        if torch.is_grad_enabled():
            self._thread.keywords = self._tracer.watch_all(filter(is_tensor, kwargs.values()))
            self._thread.captured = self._tracer.watch_all(checkpoints.captured(function))

    def _disable(self, disable: Any, *args: Any) -> None:
        """torch.func refuses to run under any hook. Without ours, PyTorch checks versions itself."""
        thread = self._thread
        if thread.entered and not thread.suspended and not thread.user_hooks:
            internals.pop_hooks()
            thread.suspended = True
        disable(*args)

    def _enable(self, enable: Any) -> None:
        enable()
        if self._thread.suspended:
            self._thread.suspended = False
            internals.push_hooks(self._tracer.pack, self._tracer.unpack)
