"""What is compared of the user's variables at the end of a run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from depinplace.runtime.autograd import modes
from depinplace.runtime.autograd.tensors import grad_of, storage_key
from depinplace.runtime.reference import keys, values
from depinplace.runtime.reference.identities import as_repaired
from depinplace.runtime.reference.keys import Variable
from depinplace.runtime.reference.ledger import Ledger

_MOST_TENSORS = 2048
_MOST_ELEMENTS = 1 << 24
_MOST_OF_ONE = 1 << 18  # a larger tensor, such as a data set, is compared on its first rows


def add_variables(
    ledger: Ledger, reached: Sequence[tuple[Variable, Any]], state: Iterable[torch.Tensor]
) -> None:
    """Leaves out the parameters and buffers, which are compared anyway, and `.grad`, which a repair may limit."""
    tensors = []
    for variable, value in reached:
        if isinstance(value, torch.Tensor) and values.is_plain(value):
            tensors.append((variable, value))
    covered = list(state)
    gradients = _gradient_storages([*covered, *(tensor for _, tensor in tensors)])
    covered_ids = set(map(id, covered))
    count = elements = 0
    for variable, tensor in tensors:
        if id(tensor) in covered_ids or storage_key(tensor) in gradients:
            continue
        part = _first_rows(as_repaired(tensor))
        count += 1
        elements += part.numel()
        if count > _MOST_TENSORS or elements > _MOST_ELEMENTS:
            return
        ledger.add(keys.VARIABLE, variable, part)


def _gradient_storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    found = set()
    for tensor in tensors:
        if tensor.is_leaf and (gradient := grad_of(tensor)) is not None:
            found.add(storage_key(gradient))
    return found


def _first_rows(tensor: torch.Tensor) -> torch.Tensor:
    with modes.unobserved():
        part = tensor.detach()
        while part.numel() > _MOST_OF_ONE:
            rows = _MOST_OF_ONE * len(part) // part.numel()
            part = part[:rows] if rows else part[0]
        return part
