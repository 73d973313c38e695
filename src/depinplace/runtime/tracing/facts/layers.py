"""Notes which kind of layer each attribute of a module was given, and which calls built one with weights."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch.nn.modules import module

from depinplace.runtime.python.sites import Sites
from depinplace_codemods.facts.layers import BuiltLayer, BuiltLayers


def noting(layers: BuiltLayers, sites: Sites) -> ExitStack:
    def note_layer(owner: torch.nn.Module, attribute: str, layer: torch.nn.Module | None) -> None:
        if not isinstance(layer, torch.nn.Module) or isinstance(layer, torch.jit.ScriptModule):
            return
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        has_weights = next(iter(layer.parameters()), None) is not None
        layers.attributes.add(BuiltLayer(type(owner).__name__, attribute, kind, has_weights))

    def note_weight(owner: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        layers.calls_with_weights.update(sites.innermost().sites)

    stack = ExitStack()
    stack.enter_context(module.register_module_module_registration_hook(note_layer))
    stack.enter_context(module.register_module_parameter_registration_hook(note_weight))
    return stack
