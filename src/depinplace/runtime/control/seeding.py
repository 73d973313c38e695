"""Makes a program that sets no seed repeat itself."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import random
from contextlib import ExitStack
from types import ModuleType

import torch

from depinplace.protocol.run import Plan
from depinplace.runtime.python.patches import after_import, wrapped


def _process_offset() -> int:
    """Unseeded ranks and workers differ from each other, and a fault may depend on that."""
    rank = os.environ.get("RANK", "")
    return (int(rank) if rank.isdigit() else 0) + sum(multiprocessing.current_process()._identity)


def seeded(plan: Plan) -> ExitStack:
    seed = plan.seed + _process_offset()
    stack = ExitStack()
    fresh = itertools.count(seed + 1)

    def seed_numpy(module: ModuleType) -> None:
        module.seed(seed % 2**32)
        # Generators that are made without a seed draw their entropy here.
        stack.enter_context(wrapped(module.bit_generator, "randbits", lambda original, bits: next(fresh)))

    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    torch.cuda.manual_seed_all(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)
    stack.enter_context(after_import("numpy.random", seed_numpy))
    if hasattr(os, "register_at_fork"):  # `random` reseeds itself from the system in a forked child
        os.register_at_fork(before=lambda: next(fresh), after_in_child=lambda: random.seed(next(fresh)))
    return stack
