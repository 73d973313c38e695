"""Gives a write to a leaf a meaning: it is a write to a differentiable copy.

Python code holds the leaf itself, so for a while that object plays the copy. It becomes the leaf again
when a function returns a result other than the object: from then on, only callers can see it. It also
becomes the leaf again for a backward pass.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch

from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.autograd.tensors import BEFORE_WRITE, base_of, set_data, tensors_in
from depinplace.runtime.python.sites import is_machinery, outward
from depinplace.runtime.tracing.tracer import Tracer


class _Playing(NamedTuple):
    leaf: torch.Tensor
    before: torch.Tensor  # its values before the write
    frames: set[FrameType]  # that were running at the write


class LeafCopies:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._playing: list[_Playing] = []

    def play_copy(self, leaf: torch.Tensor) -> None:
        source = leaf
        if base_of(leaf) is not None:  # a view cannot become a leaf again, so another leaf takes its gradient
            source = leaf.detach().clone().requires_grad_()
        before = source.clone()
        leaf.requires_grad_(False).copy_(before)
        frames = {frame for frame in outward(sys._getframe()) if not is_machinery(frame.f_code.co_filename)}
        self._playing.append(_Playing(leaf, before, frames))
        sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event != "return" or result is None:
            return
        still_playing = []
        for leaf, before, frames in self._playing:
            if frame in frames and not any(tensor is leaf for tensor in tensors_in(result)):
                self._tracer.release(leaf)
                _restore(leaf, before)
            else:
                still_playing.append(_Playing(leaf, before, frames))
        self._playing = still_playing
        if not still_playing:
            sys.setprofile(None)

    def before_backward(self, this: Pass) -> AbstractContextManager[None]:
        """Gradients accumulate only in a leaf. The values stay, as the code that wrote is still running."""
        if this.accumulates:
            for leaf, before, _ in self._playing:
                # A loss that was summed into a leaf is the root, and has to keep its history.
                this.outputs = tuple(root.clone() if root is leaf else root for root in this.outputs)
                vars(leaf).setdefault(BEFORE_WRITE, before.detach())
                _restore(leaf, leaf)
            self.close()
        return nullcontext()

    def close(self) -> None:
        if self._playing:
            self._playing = []
            sys.setprofile(None)


def _restore(leaf: torch.Tensor, before: torch.Tensor) -> None:
    if base_of(leaf) is None:  # a view cannot be detached in place
        leaf.detach_()
        set_data(leaf, before.detach())
        leaf.requires_grad_(True)
