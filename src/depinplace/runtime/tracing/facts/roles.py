"""Tells what each name in the user's frames is to the training loop: a network, an optimizer, a scheduler."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from depinplace.runtime.autograd import events
from depinplace.runtime.autograd.tensors import is_tensor
from depinplace.runtime.tracing import names
from depinplace_codemods.facts.places import Site
from depinplace_codemods.facts.training import Named, Parameters, Role

_DEEPEST = 4  # attributes and items below a variable
_MOST_ITEMS = 32
_MOST_NAMES = 3000


class Roles:
    def __init__(self, built_at: Mapping[Parameters, Site]) -> None:
        self._built_at = built_at
        self._seen: dict[int, torch.Tensor] = {}  # kept, so that their ids stay theirs

    @property
    def frozen(self) -> Parameters:
        return frozenset(key for key, parameter in self._seen.items() if not parameter.requires_grad)

    def in_frame(self, frame: FrameType) -> dict[str, Named]:
        """Shortest paths first. Globals are among them, as the functions that the frame calls may use any."""
        variables = {**frame.f_globals, **frame.f_locals}
        pending: deque[tuple[str, Any, tuple[str, ...]]] = deque()
        pending += ((name, value, ()) for name, value in variables.items() if not names.is_hidden(name))
        found: dict[str, Named] = {}
        while pending and len(found) < _MOST_NAMES:
            path, value, owners = pending.popleft()
            if value is None:
                continue
            found[path] = named = self._named(value)
            for owner in owners:
                if not named.parameters <= found[owner].parameters and found[owner].role is Role.OTHER:
                    found[owner] = Named(Role.OTHER, found[owner].parameters | named.parameters)
            if len(owners) < _DEEPEST and named.role in (Role.OTHER, Role.NETWORK):
                pending += ((path + step, part, (*owners, path)) for step, part in _parts(value))
        return found

    def _named(self, value: Any) -> Named:
        kind = type(value)
        if issubclass(kind, torch.nn.Module):
            return Named(Role.NETWORK, self._ids(value.parameters()))
        if issubclass(kind, Optimizer):
            parameters = self._ids(events.parameters_of(value))
            return Named(Role.OPTIMIZER, parameters, self._built_at.get(parameters))
        if issubclass(
            kind, torch.optim.lr_scheduler.LRScheduler | torch.optim.lr_scheduler.ReduceLROnPlateau
        ):
            return Named(Role.SCHEDULER, self._ids(events.parameters_of(value.optimizer)))
        if issubclass(kind, torch.amp.GradScaler):
            return Named(Role.SCALER, frozenset([id(value)]))
        if _is_parameter(value):
            return Named(Role.PARAMETER, self._ids([value]))
        if kind in (list, tuple) and value and all(map(_is_parameter, value)):
            return Named(Role.PARAMETER_LIST, self._ids(value))
        return Named(Role.OTHER)

    def _ids(self, parameters: Iterable[torch.Tensor]) -> Parameters:
        by_id = {id(parameter): parameter for parameter in parameters}
        self._seen.update(by_id)
        return frozenset(by_id)


def _is_parameter(value: Any) -> bool:
    return (
        is_tensor(value) and value.is_leaf and (value.requires_grad or isinstance(value, torch.nn.Parameter))
    )


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Attributes and items, each with the text that leads to it."""
    if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str | int):
                yield f"[{key!r}]", item
    for name, attribute in names.attributes(value).items():
        if not names.is_hidden(name):
            yield f".{name}", attribute
        elif isinstance(name, str) and name.isdigit():  # a layer of a Sequential or a ModuleList
            yield f"[{name}]", attribute
