"""Notes which kind of layer each attribute of a module was given."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from depinplace_codemods.facts.layers import BuiltLayer


def noting(layers: set[BuiltLayer]) -> AbstractContextManager[Any]:
    def note(owner: torch.nn.Module, attribute: str, layer: torch.nn.Module | None) -> None:
        if not isinstance(layer, torch.nn.Module) or isinstance(layer, torch.jit.ScriptModule):
            return
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        has_weights = next(iter(layer.parameters()), None) is not None
        layers.add(BuiltLayer(type(owner).__name__, attribute, kind, has_weights))

    return register_module_module_registration_hook(note)
