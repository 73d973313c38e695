"""Whether another configuration may freeze parameters that the run trained.

`inputs=` refuses a frozen parameter, and an empty list too. A loss whose network is frozen has no graph left
once its other operands are detached.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import libcst as cst

from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import uses
from depinplace_codemods.analysis.training.tying import parameters_under
from depinplace_codemods.edits import Obstacle
from depinplace_codemods.facts.training import Names, Parameters
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source

# Any value but True: in `requires_grad_(...)`, in `.requires_grad = ...`, or as a keyword of `Parameter(...)`.
_FREEZES = r"requires_grad_\((?!True\)|\))|(\.|Parameter\((?s:.){0,300}?)requires_grad\s*=(?!=|\s*True\b)"
_THAW = cst.Name("True")


class _Switch(NamedTuple):
    """`network.requires_grad_(flag)`, in any of its spellings."""

    owner: cst.BaseExpression
    flag: cst.BaseExpression

    @property
    def thaws(self) -> bool:
        return syntax.dotted(self.flag) == "True"


def may_freeze(project: Project) -> bool:
    return any(project.has_text(word, _FREEZES) for word in operations.GRADIENT_SWITCHES)


def may_freeze_all(project: Project, names: Names, parameters: Parameters) -> Obstacle | None:
    left = parameters
    for switch in _optional_freezes(project):
        frozen = _parameters_in(project, names, switch.owner)
        if frozen is None or left <= frozen:
            return Obstacle(
                "this may freeze all that the backward pass is for", project.site_of(switch.owner)
            )
        left -= frozen
    return None


def may_freeze_some(project: Project, names: Names, parameters: Parameters) -> Obstacle | None:
    for switch in _optional_freezes(project):
        frozen = _parameters_in(project, names, switch.owner)
        if frozen is None or frozen & parameters:
            return Obstacle("this may freeze what the loss trains", project.site_of(switch.owner))
    return None


def _optional_freezes(project: Project) -> list[_Switch]:
    switches = []
    for word in operations.GRADIENT_SWITCHES:
        for source in project.mentioning(word, _FREEZES):
            for switch in _switches(source, word):
                switches += _at_callers(project, _Switch(_network_of(project, switch.owner), switch.flag))
    thaws = [switch for switch in switches if switch.thaws]
    return [each for each in switches if not each.thaws and not _is_routine(project, each, thaws)]


def _switches(source: Source, word: str) -> Iterator[_Switch]:
    for attribute in source.attributes(word):
        parent = source.parent(attribute)
        if isinstance(parent, cst.Call):
            yield _Switch(attribute.value, parent.args[0].value if parent.args else _THAW)
        elif defined.is_target(source, attribute) and (assignment := source.enclosing(attribute, cst.Assign)):
            yield _Switch(attribute.value, assignment.value)
    for name in source.occurrences(word):  # `scale = Parameter(..., requires_grad=flag)`
        given = source.parent(name)
        if isinstance(given, cst.Arg) and given.keyword is name and not syntax.is_constant(given.value):
            for target, _ in syntax.bindings(source.enclosing(given, cst.Assign) or given):
                yield _Switch(target, given.value)


def _network_of(project: Project, node: cst.BaseExpression) -> cst.BaseExpression:
    """`net` for the `p` of `for p in net.parameters()`."""
    if isinstance(node, cst.Call) and not node.args and (owner := syntax.receiver(node)):
        return _network_of(project, owner)
    if isinstance(node, cst.Name):
        source = project.source_of(node)
        for loop in source.loops_around(node):
            if not isinstance(loop, cst.For) or node in source.walk(loop.iter):
                continue
            if node.value in map(syntax.dotted, syntax.targets(loop.target)):
                return _network_of(project, loop.iter)
    return node


def _at_callers(project: Project, switch: _Switch) -> list[_Switch]:
    """A function such as `set_requires_grad(network, flag)` is a switch at each of its calls."""
    function = project.source_of(switch.owner).scope(switch.owner)
    if not isinstance(function, cst.FunctionDef):
        return [switch]
    parameters = {each.name.value: each for each in syntax.parameter_nodes(function)}
    owner, flag = (parameters.get(syntax.dotted(node) or "") for node in switch)
    callers = uses.callers(project, function)
    if owner is None or callers.lost_at:
        return [switch]
    found = []
    for use in callers.calls:
        networks = [given.value for given in uses.arguments_for(project, owner, use)]
        if owner.name.value == "self":
            networks = [syntax.receiver(use.call) or switch.owner]
        flags = [switch.flag]
        if flag is not None:
            flags = [given.value for given in uses.arguments_for(project, flag, use)]
            flags = flags or [flag.default or switch.flag]
        found += [_Switch(network, value) for network in networks for value in flags]
    return found


def _is_routine(project: Project, freeze: _Switch, thaws: list[_Switch]) -> bool:
    """Whether every configuration does the same: in a constructor, or for a turn, as a GAN does to its critic."""
    source = project.source_of(freeze.owner)
    if source.unit not in project.loaded or not syntax.is_constant(freeze.flag):
        return False
    scope, branches = source.scope(freeze.owner), source.branches_around(freeze.owner)
    is_constructor = isinstance(scope, cst.FunctionDef) and scope.name.value == "__init__"
    is_own = syntax.root(syntax.dotted(freeze.owner) or "") == "self"
    if is_constructor and is_own and not branches:
        return True
    for thaw in thaws:
        is_beside = project.source_of(thaw.owner).scope(thaw.owner) is scope
        if (
            is_beside
            and thaw.owner.deep_equals(freeze.owner)
            and source.branches_around(thaw.owner) == branches
        ):
            return True
    return False


def _parameters_in(project: Project, names: Names, node: cst.BaseExpression) -> Parameters | None:
    """Those of the networks that an expression names. A single layer counts as none. None if it cannot be told."""
    if isinstance(node, cst.List | cst.Tuple):
        parts = [_parameters_in(project, names, element.value) for element in node.elements]
        return None if None in parts else frozenset().union(*filter(None, parts))
    path = project.source_of(node).code(node)
    if path in names:
        return names[path].parameters or None  # a list that was empty in the run may be filled
    if syntax.dotted(node) and (named := parameters_under(names, syntax.last_name(path))):
        return named
    if isinstance(node, cst.Attribute | cst.Subscript):
        is_layer = isinstance(node, cst.Attribute) or bool(syntax.constant_key(node))
        whole = _parameters_in(project, names, node.value)
        return frozenset() if whole is not None and is_layer else whole
    return None
