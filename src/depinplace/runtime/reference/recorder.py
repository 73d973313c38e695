"""Feeds the ledger with everything that "verified" covers. It uses no saved-tensor hook and no kernel."""

from __future__ import annotations

import copy
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from depinplace.protocol.reference import Purpose
from depinplace.protocol.run import Plan
from depinplace.runtime.autograd import events, graph, modes, state, transforms
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.autograd.tensors import grad_of, tensors_in
from depinplace.runtime.overlay.origins import original_lines
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import Sites
from depinplace.runtime.reference import ending, keys, other_modes, values
from depinplace.runtime.reference.draws import Draws
from depinplace.runtime.reference.identities import Identities
from depinplace.runtime.reference.keys import Variable
from depinplace.runtime.reference.leaves import UnownedLeaves, layer_scales
from depinplace.runtime.reference.ledger import Ledger
from depinplace.runtime.reference.variables import Variables
from depinplace_codemods.facts.places import Line

_LEAVING_TORCH = (
    *("item", "tolist", "numpy", "__array__", "__repr__", "__format__"),
    *("__float__", "__int__", "__bool__"),
)


class Recorder:
    def __init__(self, plan: Plan, sites: Sites, open_ledger: Callable[[], Ledger]) -> None:
        self._plan, self._sites, self._open_ledger = plan, sites, open_ledger
        self.identities = Identities()
        self.follows_leaves = True
        self._variables = Variables(sites)
        self._unowned = UnownedLeaves(lambda: self.ledger)
        self._draws = Draws(sites, lambda: self.ledger, self._lines)
        self._first_calls = other_modes.FirstCalls(sites)
        self._owned: dict[int, torch.Tensor] = {}
        self._stepped: set[int] = set()
        self._spellings: dict[str, str] = {}
        self._autocast: torch.dtype | None = None
        self._ledger: Ledger | None = None
        self._has_ended = False
        self._refutes = plan.record or bool(plan.replay and plan.replay.refutes)

    @property
    def ledger(self) -> Ledger:
        if self._ledger is None:
            self._ledger = self._open_ledger()
            self._ledger.spell = self._spell
        self._ledger.autocast = self._autocast
        return self._ledger

    def forked(self) -> None:
        self._ledger = None
        self._unowned.forked()
        self._draws.forked()

    def recording(self) -> ExitStack:
        stack = ExitStack()
        enter = stack.enter_context
        enter(self.identities.numbering())
        enter(self._variables.following())
        enter(self._draws.replaying())
        enter(events.on_backward(self._backward))
        enter(events.on_step(self._before_step, self._after_step))
        enter(events.on_new_parameters(self._note_owned))
        enter(wrapped(torch.autocast, "__enter__", self._enter_autocast))
        enter(wrapped(torch, "save", self._save))
        for name in _LEAVING_TORCH:
            enter(wrapped(torch.Tensor, name, self._leave))
        if self._plan.record:
            enter(self._first_calls.recording())
            enter(self._unowned.watching_reads())
        elif self._plan.replay and self._plan.replay.purpose is Purpose.FIND_UNINITIALIZED:
            enter(modes.deterministic(fill_uninitialized=True))
        return stack

    def _lines(self) -> tuple[Line, ...]:
        """The whole stack, because a repair may swap two calls of one helper."""
        return original_lines(self._plan, self._sites)

    def _note_owned(self, parameters: Sequence[torch.Tensor]) -> None:
        for parameter in parameters:
            self._owned[id(parameter)] = parameter

    def _leave(self, original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        caller = sys._getframe(1).f_back
        package = str(caller.f_globals.get("__package__")) if caller else "torch"
        if package.partition(".")[0] not in ("torch", "depinplace"):
            self._add_read(tensor)
        return result

    def _add_read(self, tensor: torch.Tensor) -> None:
        # How far a DataLoader's workers get ahead depends on timing.
        in_worker = torch.utils.data.get_worker_info() is not None
        if self._has_ended or in_worker or torch.nn.parameter.is_lazy(tensor):
            return
        if lines := self._lines():
            self.ledger.add(keys.READ, lines, tensor)

    def _save(self, original: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in tensors_in(obj, depth=5):
            self._add_read(tensor)
        return original(obj, *args, **kwargs)

    def _enter_autocast(self, original: Any, context: Any) -> Any:
        self._autocast = state.autocast_dtype(context) or self._autocast
        return original(context)

    @contextmanager
    def _backward(self, this: Pass) -> Iterator[None]:
        if self._has_ended:
            yield
            return
        if any(map(transforms.is_transformed, this.roots)):
            yield
            self._add_returned(this)
            return
        self._variables.note_stack()
        for root in this.roots:
            self.ledger.add(keys.ROOT, self._lines(), root)
        unowned = []
        if this.accumulates and self.follows_leaves:
            leaves = graph.leaves(graph.reachable(graph.root_nodes(this.roots)))
            unowned = [leaf for leaf in leaves if id(leaf) not in self._owned]
        if this.accumulates:
            self._unowned.settle(reached_next=set(map(id, unowned)))
        yield
        self._unowned.after_pass(unowned, self.identities.names(unowned))
        self._add_returned(this)

    def _add_returned(self, this: Pass) -> None:
        """These gradients reach no `.grad`, and may be all that a program computes."""
        gradients = [transforms.plain_gradient(result) for result in this.results if result is not None]
        scale = max(map(values.magnitude, gradients), default=0.0)
        for gradient in gradients:
            self.ledger.add(keys.RETURNED, self._lines(), gradient, scale)

    def add_gradients(self, kind: str, leaves: Sequence[torch.Tensor]) -> list[str]:
        names = self.identities.names(leaves)
        gradients = list(map(grad_of, leaves))
        size = sum(leaf.numel() * leaf.element_size() for leaf in leaves)
        self.ledger.parameter_bytes = max(self.ledger.parameter_bytes, size)
        for name, gradient, scale in zip(names, gradients, layer_scales(names, gradients), strict=True):
            self.ledger.add(kind, name, gradient, scale)
        return names

    def _before_step(self, optimizer: Optimizer) -> None:
        parameters = events.parameters_of(optimizer)
        self._stepped.update(map(id, parameters))
        names = self.add_gradients(keys.GRADIENT, parameters)
        for name, parameter in zip(names, parameters, strict=True):
            self.ledger.add(keys.PARAMETER, name, parameter)
        # A step that moves past its scheduler gets the right gradients and another learning rate.
        rates = [float(f"{float(group.get('lr') or 0):.5g}") for group in optimizer.param_groups]
        if names:
            self.ledger.add(keys.LEARNING_RATE, names[0], rates)

    def _after_step(self, optimizer: Optimizer) -> None:
        parameters = events.parameters_of(optimizer)
        for name, parameter in zip(self.identities.names(parameters), parameters, strict=True):
            self.ledger.add(keys.STEPPED, name, parameter)

    def _reached(self) -> list[tuple[Variable, Any]]:
        return self._variables.reached(self.ledger.outcome.process.files, self.identities.outermost_modules())

    def _spell(self, name: str) -> str:
        if name not in self._spellings:
            self._spellings.update(self.identities.spellings(self._reached()))
        return self._spellings.setdefault(name, name)

    def add_state(self) -> None:
        """The end of the program, or of one of its tests."""
        self._unowned.settle()
        idle = []
        for key, parameter in self._owned.items():
            if key not in self._stepped and grad_of(parameter) is not None:
                idle.append(parameter)
        self.add_gradients(keys.LEAF_GRADIENT, idle)
        final = dict(self.identities.state())
        for name, tensor in final.items():
            self.ledger.add(keys.FINAL, name, tensor)
        if self._refutes:
            ending.add_variables(self.ledger, self._reached(), final.values())

    def close(self) -> None:
        is_worker = multiprocessing.parent_process() is not None
        if self._ledger is None and is_worker:
            return
        if not is_worker or self.ledger.outcome.extent.backwards:
            self.add_state()
        self._has_ended = self._draws.paused = True
        # A module of one rank may wait for the others, and a worker may share its parameters with them.
        if self._refutes and not is_worker and self.ledger.outcome.process.rank is None:
            self._call_in_other_modes()
        self.ledger.close()

    def _call_in_other_modes(self) -> None:
        ledger, modules = self.ledger, self.identities.modules
        reached_lines = copy.copy(ledger.outcome.extent.in_place_lines)
        if self._plan.record:
            other_modes.record(
                ledger, self._first_calls.around(ledger.outcome.trace.faults, modules), modules
            )
        else:
            other_modes.repeat(ledger, modules)
        ledger.outcome.extent.in_place_lines.update(reached_lines)  # an inference checks no write
