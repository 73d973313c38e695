"""Notes the lines that have written to a tensor, and those whose writes cannot be called harmless."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType

import torch

from depinplace.protocol.run import Outcome
from depinplace.runtime.autograd import engine
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.autograd.transforms import is_transformed
from depinplace.runtime.tracing.hooks import Hooks
from depinplace.runtime.tracing.tracer import Tracer
from depinplace_codemods.facts.places import Site

_FRAMES_OF_TORCH = 3  # the user's line may have called `F.relu` or `nn.init.normal_`, under a default device


class WrittenLines:
    def __init__(self, tracer: Tracer, hooks: Hooks, outcome: Outcome) -> None:
        self._tracer = tracer
        self._hooks = hooks
        self._outcome = outcome
        self._in_transforms: set[Site] = set()
        self._suspensions_at_last_write = 0

    def note(self, caller: FrameType | None, targets: Sequence[torch.Tensor]) -> None:
        units = self._tracer.sites.units
        frame = caller
        for _ in range(_FRAMES_OF_TORCH + 1):
            if frame is None:
                break
            if unit := units[frame.f_code.co_filename]:
                self._outcome.trace.wrote.add((unit, frame.f_lineno))
                self._suspensions_at_last_write = self._hooks.suspensions
                break
            frame = frame.f_back
        if targets and is_transformed(targets[0]) and self._hooks.are_suspended:
            self._note_unwatched()

    def _note_unwatched(self) -> None:
        """Inside torch.func, we do not see what is saved."""
        frames = self._tracer.sites.frames(sys._getframe())
        if frames and engine.current_node() is None:
            self._in_transforms.add(self._tracer.sites.site(frames[0]))
            self._outcome.trace.wrote_in_transform = True

    def before_backward(self, this: Pass) -> AbstractContextManager[None]:
        """The function that `vjp` returns runs a graph that we did not see being saved, maybe after a write."""
        transforms_run = self._hooks.suspensions
        wrote_since_transform = transforms_run > 0 and transforms_run == self._suspensions_at_last_write
        if wrote_since_transform and any(map(is_transformed, this.roots)):
            self._outcome.trace.wrote_in_transform = True
        return nullcontext()

    def suspects(self) -> set[Site]:
        """The writes that overwrote a tensor that no backward pass has used, less the faults."""
        suspects = set(self._in_transforms)
        for writer in self._tracer.suspect_writers():
            if writer.path.sites:
                suspects.add(writer.path.sites[0])
        faulty = {fault.written[0].site for fault in self._outcome.trace.faults if fault.written}
        return suspects - faulty
