"""Measures how far off the gradients are when a silent fault is let through."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from depinplace.runtime.autograd import engine, events, graph, modes
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.autograd.tensors import local_part
from depinplace.runtime.tracing.saved import Saved, Writer, same_values

_NOISE = 64  # in units of the dtype's epsilon


def is_changed_silently(saved: Saved) -> bool:
    """A moved version counts too, as nothing checks it under the user's own hooks."""
    if saved.unused or (saved.moved and not saved.under_hooks):
        return False
    today = saved.replacement.data if saved.replacement else saved.tensor
    return not same_values(today, saved.original)


class GradientErrors:
    """Repeats a pass with one silent write let through at a time, until each has shown a difference."""

    def __init__(self) -> None:
        self.let_through: set[Writer | None] | None = None  # during a repeated pass: whose writes count
        self._errors: dict[Writer | None, list[float | None]] = {}
        self._owned: set[int] = set()  # the parameters of optimizers

    def watching(self) -> AbstractContextManager[None]:
        return events.on_new_parameters(lambda parameters: self._owned.update(map(id, parameters)))

    def measure(self, this: Pass, writers: set[Writer | None]) -> None:
        for writer in writers:
            errors = self._errors.setdefault(writer, [])
            if not any(errors):
                as_written, as_today = self._letting_through(set()), self._letting_through({writer})
                errors.append(_measure(this, self._owned, as_written, as_today))

    @contextmanager
    def _letting_through(self, writers: set[Writer | None]) -> Iterator[None]:
        self.let_through = writers
        try:
            yield
        finally:
            self.let_through = None

    def is_harmless(self, writer: Writer | None) -> bool:
        """Whether every pass could be repeated, and none differed."""
        return set(self._errors.get(writer, ())) == {0}

    def largest(self, writer: Writer | None) -> float | None:
        return max(filter(None, self._errors.get(writer, ())), default=None)


def _measure(
    this: Pass,
    owned: set[int],
    as_written: AbstractContextManager[Any],
    as_today: AbstractContextManager[Any],
) -> float | None:
    """The largest relative error of a gradient: 0 if they agree, None if the pass cannot be repeated."""
    nodes = graph.reachable(graph.root_nodes(this.roots))
    leaves = _leaves_that_matter(this, nodes, owned)
    if not leaves or _may_communicate(nodes):
        return None
    repeat = functools.partial(engine.run_engine, this.outputs, this.output_grads, leaves)
    try:
        with torch.random.fork_rng(devices=[]):
            with as_written:
                right = repeat()
                # A custom backward may use up its own state, and differ from then on.
                if any(map(graph.is_custom, nodes)) and _largest_error(repeat(), right):
                    return None
            with as_today:
                today = repeat()
    except Exception:
        # A reentrant checkpoint refuses `autograd.grad`, and a custom backward may run only once.
        return None
    return _largest_error(today, right)


def _leaves_that_matter(this: Pass, nodes: list[graph.Node], owned: set[int]) -> tuple[torch.Tensor, ...]:
    leaves = tuple(this.inputs or (leaf for leaf in graph.leaves(nodes) if leaf.is_leaf))
    if not this.accumulates or owned.isdisjoint(map(id, leaves)):
        return leaves
    # No step uses a target network's gradients.
    return tuple(leaf for leaf in leaves if id(leaf) in owned or not isinstance(leaf, torch.nn.Parameter))


def _largest_error(today: Sequence[torch.Tensor | None], right: Sequence[torch.Tensor | None]) -> float:
    pairs = []
    largest_value = largest_error = 0.0
    with modes.unobserved():
        for found, expected in zip(today, right, strict=True):
            if found is not None and expected is not None and expected.numel():
                dense = expected.to_dense()
                pairs.append((found.to_dense(), dense))
                largest_value = max(largest_value, float(dense.abs().max()))
        for found, expected in pairs:
            largest_error = max(largest_error, _error(found, expected, largest_value))
    return largest_error


def _error(today: torch.Tensor, right: torch.Tensor, largest: float) -> float:
    if same_values(today, right):
        return 0.0
    limits = torch.finfo(right.dtype)
    difference = float((today - right).abs().max().nan_to_num(nan=limits.max))
    scale = float(right.abs().max())
    is_rounding = difference <= _NOISE * limits.eps * scale
    is_negligible = max(difference, scale) <= torch.finfo(torch.float32).eps * largest
    if is_rounding or is_negligible:
        return 0.0
    return difference / (scale or difference)


def _may_communicate(nodes: list[graph.Node]) -> bool:
    """A collective in a pass that only this rank repeats would never return."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    is_sharded = any(local_part(leaf) is not leaf for leaf in graph.leaves(nodes))
    return is_sharded or any(map(graph.is_custom, nodes))
