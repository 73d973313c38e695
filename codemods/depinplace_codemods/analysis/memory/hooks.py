"""Whether a forward hook, registered in this run or not, may keep or replace a tensor that passes through a layer."""

from __future__ import annotations

import libcst as cst

from depinplace_codemods.analysis.memory.aliases import Aliases
from depinplace_codemods.analysis.memory.behaviour import aliases_in, calls_layer
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names.values import values
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.tree import Function, remembered

_REGISTERING = (
    "register_forward_hook",
    "register_forward_pre_hook",
    "register_module_forward_hook",
    "register_module_forward_pre_hook",
)


def registrations(project: Project, name: str) -> list[cst.Call]:
    calls = [call for source in project.mentioning(name) for call in source.method_calls(name)]
    return [call for call in calls if call.args]


@remembered
def _keeping(project: Project, method: str) -> list[cst.Call]:
    return [call for call in registrations(project, method) if _may_keep(project, call.args[0].value)]


def any_keeps(project: Project) -> bool:
    return any(_keeping(project, method) for method in _REGISTERING)


def _may_keep(project: Project, hook: cst.BaseExpression, only_input: bool = False) -> bool:
    for function in values(project, hook):
        aliases = aliases_in(project, function) if isinstance(function, Function) else None
        if aliases is None:
            return True
        assert isinstance(function, Function)
        parameters = syntax.parameter_nodes(function)
        tensors = parameters[1 + defined.is_method(project, function) :]  # the first is the module
        if only_input and len(tensors) == 2 and not any(parameter.star for parameter in tensors):
            tensors = tensors[:1]
        if any(memory.origin in tensors for memory in aliases.escaped):
            return True
        if not only_input and _may_replace(aliases, output=parameters[-1:]):
            return True
    return False


def _may_replace(aliases: Aliases, output: list[cst.Param]) -> bool:
    """What a hook returns takes the output's place, and may be the layer's input or a stored tensor."""
    for _, result in aliases.results:
        for memory in result:
            if memory.is_outside or (isinstance(memory.origin, cst.Param) and memory.origin not in output):
                return True
    return False


def hook_that_keeps(project: Project, call: cst.Call, only_input: bool = False) -> cst.Call | None:
    """The registration of a hook that may keep the input or the output of this call."""
    # The output of an inner layer may be the input of the whole.
    only_input = only_input and _is_single_layer(project, values(project, call.func))
    for method in _REGISTERING:
        for registration in _keeping(project, method):
            if only_input and not _may_keep(project, registration.args[0].value, only_input):
                continue
            if calls_layer(project, call) and _may_be_around(project, registration, call):
                return registration
    return None


def _may_be_around(project: Project, registration: cst.Call, call: cst.Call) -> bool:
    """Whether the hooked layer may be the one that is called, or inside it."""
    hooked = syntax.receiver(registration)
    if hooked is None or "module_forward" in syntax.callee(registration):
        return True
    layers = values(project, hooked)
    called = values(project, call.func)
    if layers & called or not all(isinstance(layer, cst.Call) for layer in layers):
        return not _are_different_attributes(hooked, call.func) or not _is_single_layer(project, called)
    return not _is_single_layer(project, called)


def _are_different_attributes(hooked: cst.BaseExpression, called: cst.BaseExpression) -> bool:
    if not isinstance(hooked, cst.Attribute) or not isinstance(called, cst.Attribute):
        return False
    return hooked.attr.value != called.attr.value


def _is_single_layer(project: Project, called: frozenset[defined.Value]) -> bool:
    """One of torch's own, which has none of the project's layers inside."""
    for layer in called:
        name = defined.installed_name(project, layer.func) if isinstance(layer, cst.Call) else ""
        if not name.startswith("torch.nn.") or name.endswith("Sequential"):
            return False
    return True
