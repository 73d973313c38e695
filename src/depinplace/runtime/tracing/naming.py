"""Names parameters, layers and losses as the user's code would: `agent.critic.layers[0].weight`.

It walks all that the user's frames can reach, so it is asked only once a fault is in hand.
"""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Sequence
from functools import cached_property
from types import FrameType
from typing import NamedTuple, TypeGuard

import torch
from torch.nn import Module

from depinplace.runtime.autograd.tensors import is_tensor
from depinplace.runtime.python.sites import outward
from depinplace.runtime.tracing import names

_DEPTH = 4  # of attributes and items, to reach a module


class RunningLayer(NamedTuple):
    layer: weakref.ref[Module]
    network: weakref.ref[Module]  # the outermost module that was running


def running_layer() -> RunningLayer | None:
    modules = []
    for frame in outward(sys._getframe()):
        if frame.f_code.co_name == "forward" and isinstance(module := frame.f_locals.get("self"), Module):
            modules.append(module)
    return RunningLayer(weakref.ref(modules[0]), weakref.ref(modules[-1])) if modules else None


class Naming:
    """The innermost frame that knows a thing names it."""

    def __init__(self, frames: Sequence[FrameType]) -> None:
        self._frames = frames

    @cached_property
    def visible(self) -> list[tuple[str, object]]:
        found: list[tuple[str, object]] = []
        for frame in self._frames:
            found += names.visible(frame, _DEPTH, with_items=True)
        return found

    @cached_property
    def _members(self) -> dict[int, tuple[str, object]]:
        """Modules and what they own come first, since a bare name is often a loop's variable."""
        members: dict[int, tuple[str, object]] = {}
        for name, value in self.visible:
            if _is_module(value) and id(value) not in members:
                _add_members(members, name, value)
        for name, value in self.visible:
            if is_tensor(value):
                members.setdefault(id(value), (name, value))
        return members

    def name_of(self, thing: object, running: RunningLayer | None = None) -> str:
        """Where no frame knows the network, as with `--entry`, its class stands for it."""
        network = running.network() if running else None
        if id(thing) not in self._members and network is not None and id(network) not in self._members:
            _add_members(self._members, type(network).__name__, network)
        return self._members.get(id(thing), ("", None))[0]

    def outermost_variable(self, thing: object) -> str:
        """A helper calls every loss `loss`. Its caller knows which one this is."""
        for frame in reversed(self._frames):
            for name, value in names.visible(frame, depth=0):
                if value is thing:
                    return name
        return ""

    def layer(self, running: RunningLayer | None) -> str:
        """Such as "`features[3]` (ReLU)"."""
        layer = running.layer() if running else None
        if running is None or layer is None:
            return ""
        name = self.name_of(layer, running)
        if name in ("", "self", type(layer).__name__):  # these tell nothing that the line does not
            return ""
        return f"`{name}` ({type(layer).__name__})"

    def owner_of(self, parameter: torch.Tensor) -> str:
        """The layer that a parameter belongs to, spelled like `layer`."""
        name = self.name_of(parameter).rpartition(".")[0]
        for known, value in self._members.values():
            if known == name and _is_module(value):
                return f"`{name}` ({type(value).__name__})"
        return ""

    def network_of(self, parameter: torch.Tensor, stepped: frozenset[int]) -> str:
        """The largest module around a parameter that an optimizer steps as a whole."""
        for name, value in self._members.values():  # each module comes before its parts
            if _is_module(value) and name != "self":
                trained = {id(p) for p in value.parameters() if p.requires_grad}
                if id(parameter) in trained and trained <= stepped:
                    return name
        return ""


def _is_module(value: object) -> TypeGuard[Module]:
    """Unlike isinstance, this does not ask lazy proxies for their class."""
    return issubclass(type(value), Module)


def _add_members(members: dict[int, tuple[str, object]], name: str, module: Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):  # it makes new objects for its members
        return
    for path, member in (*module.named_modules(), *module.named_parameters(), *module.named_buffers()):
        dotted = f"{name}.{path}".rstrip(".")
        members.setdefault(id(member), (re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", dotted), member))
