"""Keeps the tracer's saved-tensor hooks in force beside the user's own, checkpoints and torch.func.

Only the innermost pair of hooks runs, so each pair that the user pushes is wrapped together with ours.

torch.func refuses to run under any hook. So ours step aside for it, and PyTorch checks versions itself. In a
further run with `inside_transforms` they stay, and save a copy of every tensor inside a transform.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from depinplace.runtime.autograd import modes, saving, transforms
from depinplace.runtime.autograd.tensors import is_tensor, storage_key
from depinplace.runtime.python.patches import in_new_threads
from depinplace.runtime.tracing import checkpoints
from depinplace.runtime.tracing.saved import Saved, same_values
from depinplace.runtime.tracing.tracer import Tracer


class _Thread(threading.local):
    entered = False
    user_hooks = 0
    suspended = False
    transforms = 0  # that our hooks have followed into
    # Of the checkpoint that is being entered.
    keywords: tuple[Saved, ...] = ()
    captured: tuple[Saved, ...] = ()


class Hooks:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._thread = _Thread()
        self._inside_transforms = False
        self.suspensions = 0  # how often they have stepped aside

    @property
    def are_suspended(self) -> bool:
        return self._thread.suspended

    @contextmanager
    def installed(self, inside_transforms: bool) -> Iterator[None]:
        self._inside_transforms = inside_transforms
        with (
            saving.around_hook_stack(self._push, self._pop, self._disable, self._enable),
            saving.on_checkpoint(self._checkpoint),
            checkpoints.comparing_reentrant(self._tracer),
            in_new_threads(self._in_this_thread),
            self._in_this_thread(),
        ):
            yield

    @contextmanager
    def _in_this_thread(self) -> Iterator[None]:
        saving.push_hooks(self._tracer.pack, self._tracer.unpack)
        self._thread.entered = True
        try:
            with modes.with_kernels():
                yield
        finally:
            self._thread.entered = False
            saving.pop_hooks()

    def _push(self, push: Any, pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
        tracer, thread = self._tracer, self._thread
        recomputes = saving.is_checkpoint_hook(pack)
        keywords, captured = thread.keywords, thread.captured
        thread.keywords = thread.captured = ()

        def pack_both(tensor: torch.Tensor) -> tuple[Saved, Any]:
            saved = tracer.pack(tensor)
            saved.under_hooks = True
            return saved, pack(tensor)

        def unpack_both(packed: tuple[Saved, Any]) -> Any:
            saved, theirs = packed[0], unpack(packed[1])
            tracer.note_use(saved)
            if recomputes:
                return self._check_recomputed(saved, theirs, keywords, captured)
            return self._check_unpacked(saved, theirs)

        if saving.is_recomputation_hook(pack):
            push(pack, unpack)  # what it saves is checked against the first forward
        else:
            push(pack_both, unpack_both)
        thread.user_hooks += 1

    def _check_unpacked(self, saved: Saved, theirs: torch.Tensor) -> torch.Tensor:
        """Hooks that keep the tensor itself, and not a copy, hand a later write on to backward."""
        if saved.copy is None or saved.unused or storage_key(theirs) != saved.key:
            return theirs
        if same_values(theirs, saved.copy):
            return theirs
        return self._tracer.hit(saved, theirs, raises=False)

    def _check_recomputed(
        self, saved: Saved, recomputed: torch.Tensor, keywords: tuple[Saved, ...], captured: tuple[Saved, ...]
    ) -> Any:
        if checkpoints.is_repeated(recomputed, saved):
            return recomputed
        for keyword in keywords:
            if keyword.differs():
                is_let_through = self._tracer.hit(keyword, keyword.tensor, raises=False) is keyword.tensor
                return recomputed if is_let_through else saved.original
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
        thread = self._thread
        only_ours = thread.entered and not thread.suspended and not thread.user_hooks
        if only_ours and self._inside_transforms:
            saving.push_hooks(self._pack_in_transform, self._unpack_in_transform)
            thread.transforms += 1
            return
        if only_ours and not thread.transforms:
            saving.pop_hooks()
            thread.suspended = True
            self.suspensions += 1
        disable(*args)

    def _enable(self, enable: Any) -> None:
        thread = self._thread
        enable()
        if thread.transforms:
            thread.transforms -= 1
            saving.pop_hooks()
        elif thread.suspended:
            thread.suspended = False
            saving.push_hooks(self._tracer.pack, self._tracer.unpack)

    def _pack_in_transform(self, tensor: torch.Tensor) -> tuple[Saved, torch.Tensor | None]:
        """The plain tensor inside the wrappers is watched as usual, and backward gets a copy in wrappers."""
        with modes.no_transforms():
            saved = self._tracer.pack(transforms.unwrapped(tensor))
        if not transforms.is_transformed(tensor):
            return saved, None
        return saved, transforms.copy_for_saving(tensor)

    def _unpack_in_transform(self, packed: tuple[Saved, torch.Tensor | None]) -> torch.Tensor:
        saved, copy = packed
        plain = self._tracer.unpack(saved)
        return plain if copy is None else copy
