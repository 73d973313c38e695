"""Whether an argument that was a leaf in the run is one in every configuration.

PyTorch then refuses the write on every path through that call, so its caller cannot have relied on it.
"""

from __future__ import annotations

from collections.abc import Collection

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import uses
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Function


def is_always_leaf(
    project: Project, argument: cst.BaseExpression, call: cst.Call, ran: Collection[cst.CSTNode | None]
) -> bool:
    """`ran` are the calls through which the run passed the leaf."""
    source = project.source_of(call)
    if call not in ran or _has_choice(source, argument):
        return False
    if not isinstance(argument, cst.Name):
        return True
    if _is_switched_by_option(source, argument, call):
        return False
    if made := flow.definition(source, argument, argument.value):
        return not _has_choice(source, made[1])
    ways = defined.definitions(project, argument)
    if len(ways) != 1:
        return False
    (way,) = ways
    if isinstance(way, cst.Param):
        return _is_leaf_in_callers(project, way, set(ran) - {call})
    return not isinstance(way, cst.CSTNode) or not _has_choice(project.source_of(way), way)


def _is_leaf_in_callers(project: Project, parameter: cst.Param, ran: Collection[cst.CSTNode | None]) -> bool:
    function = project.source_of(parameter).scope(parameter)
    assert isinstance(function, Function)
    for use in uses.callers(project, function).calls:
        for argument in uses.arguments_for(project, parameter, use):
            if not is_always_leaf(project, argument.value, use.call, ran):
                return False
    return True


def _has_choice(source: Source, value: cst.CSTNode) -> bool:
    if source.find(value, (cst.IfExp, cst.BooleanOperation)):
        return True
    return any(_takes_variable(source, name) for name in source.find(value, cst.Name))


def _is_switched_by_option(source: Source, argument: cst.Name, call: cst.Call) -> bool:
    """`x.requires_grad_(flag)`, or `x.requires_grad_()` in a branch."""
    for word in operations.GRADIENT_SWITCHES:
        for switch in source.attributes(word):
            is_in_same_scope = source.scope(switch) is source.scope(call)
            if syntax.dotted(switch.value) != argument.value or not is_in_same_scope:
                continue
            is_in_branch = not source.branches_around(switch) <= source.branches_around(call)
            if is_in_branch or _takes_variable(source, switch.attr):
                return True
    return False


def _takes_variable(source: Source, name: cst.Name) -> bool:
    """Whether a name is one of the switches, and is set to anything but a constant."""
    if name.value not in operations.GRADIENT_SWITCHES:
        return False
    setting = source.enclosing(name, (cst.Arg, cst.Call, cst.Assign))
    if isinstance(setting, cst.Call):
        return not all(syntax.is_constant(given.value) for given in setting.args)
    return isinstance(setting, cst.Arg | cst.Assign) and not syntax.is_constant(setting.value)
