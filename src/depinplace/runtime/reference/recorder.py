"""Feeds the ledger with everything that "verified" covers. It uses no saved-tensor hook and no kernel."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from depinplace.protocol.run import Plan
from depinplace.runtime.autograd import events, graph, internals
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.autograd.tensors import tensors_in
from depinplace.runtime.overlay.origins import original_lines
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import Sites
from depinplace.runtime.reference import values
from depinplace.runtime.reference.identities import Identities
from depinplace.runtime.reference.ledger import BY_HAND, Ledger
from depinplace_codemods.facts.places import Line

_LEAVING_TORCH = (
    *("item", "tolist", "numpy", "__array__", "__repr__", "__format__"),
    *("__float__", "__int__", "__bool__"),
)


class _Unowned:
    """A leaf that no optimizer owns. If its value changes between two passes, it was stepped by hand."""

    def __init__(self, leaf: torch.Tensor, name: str) -> None:
        self.leaf, self.name = leaf, name
        self.checksum = _checksum(leaf)
        self.gradient: torch.Tensor | None = None


class Recorder:
    def __init__(self, plan: Plan, sites: Sites, open_ledger: Callable[[], Ledger]) -> None:
        self._plan, self._sites, self._open_ledger = plan, sites, open_ledger
        self.identities = Identities()
        self._owned: dict[int, torch.Tensor] = {}
        self._stepped: set[int] = set()
        self._unowned: dict[int, _Unowned] = {}
        self._hand_stepped: set[int] = set()
        self._autocast: torch.dtype | None = None
        self._ledger: Ledger | None = None
        self.follows_leaves = True

    @property
    def ledger(self) -> Ledger:
        if self._ledger is None:
            self._ledger = self._open_ledger()
        self._ledger.autocast = self._autocast
        return self._ledger

    def forked(self) -> None:
        self._ledger, self._unowned = None, {}

    def recording(self) -> ExitStack:
        stack = ExitStack()
        enter = stack.enter_context
        enter(self.identities.numbering())
        enter(events.on_backward(self._backward))
        enter(events.on_step(self._before_step, self._after_step))
        enter(events.on_new_parameters(lambda parameters: self._owned.update((id(p), p) for p in parameters)))
        enter(wrapped(torch.autocast, "__enter__", self._enter_autocast))
        enter(wrapped(torch, "save", self._save))
        for name in _LEAVING_TORCH:
            enter(wrapped(torch.Tensor, name, self._leave))
        return stack

    def _lines(self) -> tuple[Line, ...]:
        """The whole stack, because a repair may swap two calls of one helper."""
        return original_lines(self._plan, self._sites)

    def _leave(self, original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        caller = sys._getframe(1).f_back
        package = str(caller.f_globals.get("__package__")) if caller else "torch"
        if package.partition(".")[0] not in ("torch", "depinplace"):
            self._left(tensor)
        return result

    def _left(self, tensor: torch.Tensor) -> None:
        # How far a DataLoader's workers get ahead depends on timing.
        in_worker = torch.utils.data.get_worker_info() is not None
        if not in_worker and not torch.nn.parameter.is_lazy(tensor) and (lines := self._lines()):
            self.ledger.add("value", lines, tensor)

    def _save(self, original: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in tensors_in(obj, depth=5):
            self._left(tensor)
        return original(obj, *args, **kwargs)

    def _enter_autocast(self, original: Any, context: Any) -> Any:
        if getattr(context, "_enabled", False):
            self._autocast = context.fast_dtype
        return original(context)

    @contextmanager
    def _backward(self, this: Pass) -> Iterator[None]:
        if any(map(internals.is_transformed, this.roots)):
            yield
            return
        for root in this.roots:
            self.ledger.add("root", self._lines(), root)
        reached = []
        if this.accumulates and self.follows_leaves:
            leaves = graph.leaves(graph.reachable(graph.root_nodes(this.roots)))
            reached = [leaf for leaf in leaves if id(leaf) not in self._owned]
        if this.accumulates:
            self._settle_unowned(set(map(id, reached)))
        yield
        for leaf, name in zip(reached, self.identities.names(reached), strict=True):
            unowned = self._unowned[id(leaf)] = _Unowned(leaf, name)
            unowned.gradient = _snapshot(internals.grad_of(leaf))

    def _settle_unowned(self, reached_next: Collection[int] = ()) -> None:
        """The gradient that a step by hand received is the one that the last pass before it left."""
        pending = list(self._unowned.values())
        scales = _layer_scales([u.name for u in pending], [u.gradient for u in pending])
        for unowned, scale in zip(pending, scales, strict=True):
            key = id(unowned.leaf)
            if unowned.leaf.is_leaf and _checksum(unowned.leaf) != unowned.checksum:
                self._hand_stepped.add(key)
                self.ledger.add(BY_HAND, unowned.name, unowned.gradient, scale)
            elif key in self._hand_stepped or (key in reached_next and _still_accumulates(unowned)):
                continue
            elif unowned.gradient is not None:
                self.ledger.add("leaf gradient", unowned.name, unowned.gradient, scale)
            del self._unowned[key]

    def add_gradients(self, kind: str, leaves: Sequence[torch.Tensor]) -> list[str]:
        named = self.identities.names(leaves)
        gradients = [internals.grad_of(leaf) for leaf in leaves]
        self.ledger.parameter_bytes = max(self.ledger.parameter_bytes, sum(map(_size, leaves)))
        for name, gradient, scale in zip(named, gradients, _layer_scales(named, gradients), strict=True):
            self.ledger.add(kind, name, gradient, scale)
        return named

    def _before_step(self, optimizer: Optimizer) -> None:
        parameters = events.parameters_of(optimizer)
        self._stepped.update(map(id, parameters))
        named = self.add_gradients("gradient", parameters)
        for name, parameter in zip(named, parameters, strict=True):
            self.ledger.add("parameter", name, parameter)
        # A step that moves past its scheduler gets the right gradients and another learning rate.
        rates = [float(f"{float(group.get('lr') or 0):.5g}") for group in optimizer.param_groups]
        self.ledger.add("learning rate", named[0] if named else "", rates)

    def _after_step(self, optimizer: Optimizer) -> None:
        parameters = events.parameters_of(optimizer)
        for name, parameter in zip(self.identities.names(parameters), parameters, strict=True):
            self.ledger.add("stepped", name, parameter)

    def add_state(self) -> None:
        """The end of the program, or of one of its tests."""
        self._settle_unowned()
        idle = [p for key, p in self._owned.items() if key not in self._stepped and p.grad is not None]
        self.add_gradients("leaf gradient", idle)
        for name, tensor in self.identities.state():
            self.ledger.add("final value", name, tensor)

    def close(self) -> None:
        if self._ledger is not None:
            self.add_state()
            self._ledger.close()


def _still_accumulates(unowned: _Unowned) -> bool:
    """A sum of backward passes counts as one, so that a repair may split or join them."""
    gradient = internals.grad_of(unowned.leaf)
    return (
        gradient is not None
        and unowned.gradient is not None
        and _checksum(gradient) == _checksum(unowned.gradient)
    )


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _snapshot(gradient: torch.Tensor | None) -> torch.Tensor | None:
    with internals.exclude_keys(internals.KEY_SET):
        return None if gradient is None else gradient.detach().clone()


def _checksum(leaf: torch.Tensor) -> tuple[str, str]:
    flat = values.flatten(leaf)[1]
    with internals.unobserved():
        return repr(float(flat.sum(dtype=torch.float64))), repr(float(flat[::2].sum(dtype=torch.float64)))


def _scale(gradient: torch.Tensor | None) -> float:
    return 0.0 if gradient is None else values.scale_of(values.flatten(gradient)[1])


def _layer_scales(named: Sequence[str], gradients: Sequence[torch.Tensor | None]) -> list[float]:
    """A gradient that is truly zero, as a bias's before BatchNorm, is rounding noise of its layer's size."""
    largest: dict[str, float] = defaultdict(float)
    layers = [name.rpartition(".")[0] or name for name in named]
    for layer, gradient in zip(layers, gradients, strict=True):
        largest[layer] = max(largest[layer], _scale(gradient))
    return [largest[layer] for layer in layers]
