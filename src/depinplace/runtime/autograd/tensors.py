"""Finds tensors among the user's values, without running any of the user's code."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

_MOST_ITEMS = 256
CONTAINERS = (list, tuple, dict, deque)
BEFORE_WRITE = "_depinplace_before_write"  # an attribute: the values that a leaf has in a repaired program


def is_tensor(value: Any) -> bool:
    """Unlike isinstance, this does not ask lazy proxies for their class."""
    return issubclass(type(value), torch.Tensor)


def tensors_in(value: Any, depth: int = 2) -> Iterator[torch.Tensor]:
    """The tensor itself, or those near the ends of a container."""
    if is_tensor(value):
        yield value
    elif depth and issubclass(type(value), CONTAINERS):
        items = dict.values(value) if isinstance(value, dict) else value
        tail = islice(reversed(items), min(max(len(items) - _MOST_ITEMS, 0), _MOST_ITEMS))
        for item in (*islice(items, _MOST_ITEMS), *tail):
            yield from tensors_in(item, depth - 1)
