"""Ends an epoch early by having its DataLoader run out.

That is the way into the loops of libraries such as Lightning, and into validation loops, which would otherwise
take up the time that cutting the training loop has won.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from depinplace.runtime.autograd import loaders


class Batches:
    def __init__(self, ends_idle_epoch: Callable[[int, int, float], bool]) -> None:
        """The callback gets the number of a request, and the batches and seconds since the last training."""
        self._ends_idle_epoch = ends_idle_epoch
        self._requests = 0
        self._latest: Callable[[], Any] = lambda: None
        self._to_end: weakref.WeakSet[Any] = weakref.WeakSet()
        self._idle_batches = 0
        self._idle_since = time.monotonic()

    def watching(self) -> AbstractContextManager[None]:
        return loaders.around_next_batch(self._next)

    @property
    def iterations(self) -> int | None:
        """Of the epoch that gave the latest batch."""
        iterator = self._latest()
        if iterator is None:
            return None
        return loaders.batches_so_far(iterator)

    def end_after_this_iteration(self) -> None:
        if (iterator := self._latest()) is not None:
            self._to_end.add(iterator)

    def note_training(self) -> None:
        self._idle_batches, self._idle_since = 0, time.monotonic()

    def _next(self, original: Any, iterator: Any) -> Any:
        self._requests += 1
        self._latest = weakref.ref(iterator)
        batches = loaders.batches_so_far(iterator)
        if not batches:  # a persistent iterator has begun another epoch
            self._to_end.discard(iterator)
            self._idle_batches = 0
        idle_seconds = time.monotonic() - self._idle_since
        if iterator in self._to_end:
            raise StopIteration
        if self._ends_idle_epoch(self._requests, self._idle_batches, idle_seconds):
            raise StopIteration
        self._idle_batches += 1
        return original(iterator)
