"""Whether a forward hook, registered in this run or not, may keep or replace a tensor that passes through a layer."""

from __future__ import annotations

import libcst as cst

from depinplace_codemods.analysis.memory.aliases import Aliases
from depinplace_codemods.analysis.memory.behaviour import aliases_in, is_tensor_method
from depinplace_codemods.analysis.memory.records import Memories, Memory
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names.values import is_layer, is_partial, values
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
    if not any_keeps(project):
        return None
    for layer in _layers_passed(project, call):
        # The output of an inner layer may be the input of the whole.
        is_direct = layer is call.func and _is_single_layer(project, values(project, layer))
        if registration := _hook_around(project, layer, only_input and is_direct):
            return registration
    return None


def _layers_passed(project: Project, call: cst.Call) -> list[cst.BaseExpression]:
    """The layers that may be given or return a tensor of this call, through any number of functions."""
    layers = []
    followed: set[Function] = set()
    pending = [call]
    while pending:
        for called in _run_by(project, pending.pop()):
            found = values(project, called)
            functions = {value for value in found if isinstance(value, Function)}
            if found - functions:
                layers.append(called)
            for function in functions - followed:
                pending += _calls_at_boundary(project, function)
            followed |= functions
    return layers


def _run_by(project: Project, call: cst.Call) -> list[cst.BaseExpression]:
    """What is called. An installed function, such as `checkpoint`, may call the code that it is given."""
    if is_tensor_method(project, call):
        return []
    if not defined.installed_name(project, call.func):
        return [call.func]
    given = [argument.value for argument in call.args]
    return [each for each in given if any(_is_code(project, value) for value in values(project, each))]


def _is_code(project: Project, value: defined.Value) -> bool:
    if isinstance(value, cst.Call) and is_partial(project, value):
        return True
    return isinstance(value, Function) or is_layer(project, value)


def _calls_at_boundary(project: Project, function: Function) -> list[cst.Call]:
    """The calls in a function that one of its arguments or results passes through."""
    aliases = aliases_in(project, function)
    if aliases is None:
        return list(project.source_of(function).find(function, cst.Call))
    arguments = frozenset(Memory(parameter) for parameter in syntax.parameter_nodes(function))
    return calls_passed(aliases, arguments.union(*(result for _, result in aliases.results)))


def calls_passed(aliases: Aliases, tensor: Memories) -> list[cst.Call]:
    """The calls that may be given a tensor or return it, in any round of a loop."""
    origins = {memory.origin for memory in tensor}
    found = []
    for node, (result, _) in aliases.at.items():
        if isinstance(node, cst.Call):
            passing = result.union(*(aliases.at[argument.value][0] for argument in node.args))
            if any(memory.origin in origins for memory in passing):
                found.append(node)
    return found


def _hook_around(project: Project, layer: cst.BaseExpression, only_input: bool) -> cst.Call | None:
    for method in _REGISTERING:
        for registration in _keeping(project, method):
            if only_input and not _may_keep(project, registration.args[0].value, only_input):
                continue
            if _may_be_around(project, registration, layer):
                return registration
    return None


def _may_be_around(project: Project, registration: cst.Call, layer: cst.BaseExpression) -> bool:
    """Whether the hooked layer may be the one that is called, or inside it."""
    hooked = syntax.receiver(registration)
    if hooked is None or "module_forward" in syntax.callee(registration):
        return True
    layers = values(project, hooked)
    called = values(project, layer)
    if layers & called or not all(isinstance(each, cst.Call) for each in layers):
        return not _are_different_attributes(hooked, layer) or not _is_single_layer(project, called)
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
