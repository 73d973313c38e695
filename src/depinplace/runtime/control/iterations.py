"""Counts a program's iterations by its backward calls, and says when a call has had its least share."""

from __future__ import annotations

import time
from collections import Counter, defaultdict

from depinplace.protocol.control import BackwardCall

LEAST_ITERATIONS = 12  # reaches a fault that comes every fifth iteration twice
_AMPLE_ITERATIONS = 200
_AMPLE_SECONDS = 2.0
_DISTRIBUTED_ITERATIONS = 24
_PATIENCE = 20  # times the iterations, for programs that accumulate gradients or only call autograd.grad


class Iterations:
    def __init__(self) -> None:
        self.passes: Counter[BackwardCall] = Counter()
        self.has_optimizer = False
        self._started: dict[BackwardCall, float] = {}
        # The optimizers that stepped right after a call.
        self._followers: dict[BackwardCall, Counter[int]] = defaultdict(Counter)
        self._last: BackwardCall | None = None
        self._steps: Counter[int] = Counter()
        self._accumulating: set[BackwardCall] = set()

    def note_backward(self, call: BackwardCall, accumulates: bool) -> None:
        self._last = call
        self.passes[call] += 1
        self._started.setdefault(call, time.monotonic())
        if accumulates:
            self._accumulating.add(call)

    def note_step(self, optimizer: int) -> None:
        self._steps[optimizer] += 1
        if self._last is not None:
            self._followers[self._last][optimizer] += 1
            self._last = None

    def agents(self, call: BackwardCall) -> int:
        """A call that serves several optimizers in turn makes one iteration of that many passes."""
        followers = self._followers[call]
        if followers.total() > len(followers):
            return len(followers)
        return 1

    def is_auxiliary(self, call: BackwardCall) -> bool:
        """An `autograd.grad` within an iteration that also calls `backward`."""
        return bool(self._accumulating) and call not in self._accumulating

    def has_made(self, call: BackwardCall, iterations: int) -> bool:
        if call not in self._accumulating:
            iterations *= _PATIENCE
        return self.passes[call] >= iterations * self.agents(call)

    def has_had_least(self, call: BackwardCall, is_distributed: bool) -> bool:
        """What every training loop gets, also when a fault is known or the time is up."""
        least = LEAST_ITERATIONS
        awaits_steps = self.has_optimizer and max(self._steps.values(), default=0) < 2
        if awaits_steps and call in self._accumulating:
            least *= _PATIENCE
        if is_distributed:
            least = max(least, _DISTRIBUTED_ITERATIONS)
        return self.has_made(call, least)

    def has_had_ample(self, call: BackwardCall) -> bool:
        """Enough for what a loop does only now and then."""
        iterations = self.passes[call] // self.agents(call)
        return iterations >= _AMPLE_ITERATIONS or time.monotonic() - self._started[call] > _AMPLE_SECONDS
