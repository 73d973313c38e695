"""Records the randomness that no seed controls, and gives later runs the same.

That is the system's randomness and the clock, where the user's own code asks for them, and the seeds that it
sets, wherever they came from. Libraries keep the real thing: they name temporary files and time out by it. Each
draw is known by the stack that made it, so a repair may reorder them.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from depinplace.runtime.overlay.redirects import BuiltinLike
from depinplace.runtime.python.patches import after_import, replaced, wrapped
from depinplace.runtime.python.sites import Sites, outward
from depinplace.runtime.reference.ledger import Ledger, Reference

_MOST_DRAWS = 100_000  # by one stack
_CLOCKS = ("time", "monotonic", "perf_counter", "time_ns", "monotonic_ns", "perf_counter_ns")
# Modules that draw for their caller.
_GO_BETWEENS = {"random", "secrets", "uuid", __name__, wrapped.__module__, BuiltinLike.__module__}


class Draws:
    def __init__(self, sites: Sites, ledger: Callable[[], Ledger], stack: Callable[[], Any]) -> None:
        self._sites, self._ledger, self._stack = sites, ledger, stack
        self._counts: Counter[Any] = Counter()
        self._clock_offsets: dict[Any, Any] = {}
        self.paused = False

    def replaying(self) -> ExitStack:
        stack = ExitStack()

        def patch(owner: Any, name: str, around: Callable[..., Any]) -> None:
            stack.enter_context(replaced(owner, name, BuiltinLike(getattr(owner, name), around)))

        def patch_numpy(module: ModuleType) -> None:
            patch(module, "seed", self._set_seed)
            patch(module, "default_rng", self._set_seed)

        for name in _CLOCKS:
            patch(time, name, self._clock)
        patch(os, "urandom", self._bytes)
        patch(random, "_urandom", self._bytes)
        patch(random, "seed", self._seed_python)
        patch(torch, "manual_seed", self._set_seed)
        patch(torch, "seed", self._fresh_torch_seed)
        stack.enter_context(wrapped(random.Random, "seed", self._seed_instance))
        stack.enter_context(after_import("numpy.random", patch_numpy))
        return stack

    def forked(self) -> None:
        self._counts.clear()

    def _is_for_user(self) -> bool:
        for frame in outward(sys._getframe(1)):
            if frame.f_globals.get("__name__") not in _GO_BETWEENS:
                return not self.paused and bool(self._sites.units[frame.f_code.co_filename])
        return False

    def _as_in_reference(self, source: Any, value: Any) -> Any:
        """What the reference run drew here, or None. In that run it is `value`, which is kept."""
        key = source, self._stack()
        ledger = self._ledger()
        drawn = ledger.index.draws.setdefault(key, [])
        if isinstance(ledger, Reference):
            if len(drawn) < _MOST_DRAWS:
                drawn.append(value)
            return value
        self._counts[key] += 1
        if self._counts[key] > len(drawn):
            return None
        return drawn[self._counts[key] - 1]

    def _bytes(self, original: Any, size: int) -> Any:
        fresh = original(size)
        if not self._is_for_user():
            return fresh
        return self._as_in_reference(size, fresh) or fresh

    def _clock(self, original: Any) -> Any:
        now = original()
        if not self._is_for_user():
            return now
        then = self._as_in_reference(original.__name__, now)
        if then is None:  # the clock runs on from the last time that it showed
            return now + self._clock_offsets.get(original, 0)
        self._clock_offsets[original] = then - now
        return then

    def _replayed_seed(self, seed: Any) -> Any:
        """Threads and pool workers take their tasks by timing, and a task's seed has to stay with it."""
        if threading.current_thread() is not threading.main_thread() or multiprocessing.parent_process():
            return seed
        if type(seed) not in (int, float, str, bytes) or not self._is_for_user():
            return seed
        replayed = self._as_in_reference("seed", seed)
        return seed if replayed is None else replayed

    def _set_seed(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = self._replayed_seed(args[0]), *args[1:]
        return original(*args, **kwargs)

    def _seed_python(self, original: Any, a: Any = None, version: int = 2) -> None:
        if a is None and self._is_for_user():
            original(os.urandom(16), version)
        else:
            original(self._replayed_seed(a), version)

    def _seed_instance(
        self, original: Any, generator: random.Random, a: Any = None, version: int = 2
    ) -> None:
        self._seed_python(functools.partial(original, generator), a, version)

    def _fresh_torch_seed(self, original: Any) -> Any:
        if not self._is_for_user():
            return original()
        seed = int.from_bytes(os.urandom(7), "little")
        torch.random.manual_seed(seed)
        return seed
