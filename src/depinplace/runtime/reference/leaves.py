"""The gradients of leaves: as steps receive them, and of those that no optimizer owns."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType

import torch

from depinplace.runtime.autograd import modes, state
from depinplace.runtime.autograd.tensors import grad_of
from depinplace.runtime.reference import keys, values
from depinplace.runtime.reference.ledger import Ledger


@dataclass(frozen=True)
class _AfterPass:
    leaf: torch.Tensor
    name: str
    checksum: tuple[int, int]
    gradient: torch.Tensor | None


class UnownedLeaves:
    """If the value of such a leaf changes between two passes, it was updated by hand."""

    def __init__(self, ledger: Callable[[], Ledger]) -> None:
        self._ledger = ledger
        self._pending: dict[int, _AfterPass] = {}
        self._updated: set[int] = set()

    def watching_reads(self) -> AbstractContextManager[None]:
        """An update by hand that never reads the gradient, as a target network's, does not need it."""

        def note(tensor: torch.Tensor) -> None:
            pending = self._pending.get(id(tensor))
            if pending and not _only_tends_gradients(sys._getframe(2)):
                self._ledger().index.gradients_read.add(pending.name)

        return state.on_gradient_read(note)

    def forked(self) -> None:
        self._pending = {}

    def after_pass(self, leaves: Sequence[torch.Tensor], names: Sequence[str]) -> None:
        for leaf, name in zip(leaves, names, strict=True):
            self._pending[id(leaf)] = _AfterPass(leaf, name, values.checksum(leaf), _copy_of_gradient(leaf))

    def settle(self, reached_next: Collection[int] = ()) -> None:
        """The gradient that an update by hand received is the one that the last pass before it left."""
        pending = list(self._pending.values())
        scales = layer_scales([after.name for after in pending], [after.gradient for after in pending])
        for after, scale in zip(pending, scales, strict=True):
            key = id(after.leaf)
            if after.leaf.is_leaf and values.checksum(after.leaf) != after.checksum:
                self._updated.add(key)
                self._ledger().add(keys.BY_HAND, after.name, after.gradient, scale)
            elif key in self._updated or (key in reached_next and _still_accumulates(after)):
                continue
            elif after.gradient is not None:
                self._ledger().add(keys.LEAF_GRADIENT, after.name, after.gradient, scale)
            del self._pending[key]


def _only_tends_gradients(reader: FrameType) -> bool:
    package = str(reader.f_globals.get("__package__")).partition(".")[0]
    return package == "depinplace" or (package == "torch" and reader.f_code.co_name == "zero_grad")


def _still_accumulates(after: _AfterPass) -> bool:
    """A sum of backward passes counts as one, so that a repair may split or join them."""
    gradient = grad_of(after.leaf)
    if gradient is None or after.gradient is None:
        return False
    return values.checksum(gradient) == values.checksum(after.gradient)


def _copy_of_gradient(leaf: torch.Tensor) -> torch.Tensor | None:
    gradient = grad_of(leaf)
    if gradient is None:
        return None
    with modes.without_kernels():
        return gradient.detach().clone()


def layer_scales(names: Sequence[str], gradients: Sequence[torch.Tensor | None]) -> list[float]:
    """For each gradient, the largest magnitude among the gradients of its layer."""
    largest: dict[str, float] = defaultdict(float)
    layers = [name.rpartition(".")[0] or name for name in names]
    for layer, gradient in zip(layers, gradients, strict=True):
        largest[layer] = max(largest[layer], values.magnitude(gradient))
    return [largest[layer] for layer in layers]
