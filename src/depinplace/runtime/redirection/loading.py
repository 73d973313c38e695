"""Loads the tensors that were saved from a GPU, or that `map_location` sends to one."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from depinplace.runtime.python.patches import replaced, wrapped
from depinplace.runtime.redirection.placement import HOST, Placement, mark


def redirected(placement: Placement) -> ExitStack:
    def restore(original: Any, storage: torch.UntypedStorage, location: str) -> Any:
        place = placement.named_by(location)
        if place is None or place is HOST:
            return original(storage, location)
        mark(storage, place)
        return storage

    def to_cuda(storage: torch.UntypedStorage, device: Any = None, non_blocking: bool = False) -> Any:
        copy = storage.clone()
        mark(copy, placement.named_by("cuda" if device is None else device) or HOST)
        return copy

    stack = ExitStack()
    stack.enter_context(wrapped(torch.serialization, "default_restore_location", restore))
    stack.enter_context(replaced(torch.UntypedStorage, "cuda", to_cuda))
    return stack
