"""The other names under which a statement of a training loop may meet what another statement changes."""

from __future__ import annotations

import libcst as cst

from depinplace_codemods.analysis.memory import records
from depinplace_codemods.analysis.memory.behaviour import aliases_in
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names.values import is_container, values
from depinplace_codemods.analysis.training.tying import parameters_under
from depinplace_codemods.facts.training import Names
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project


def variables(project: Project, target: cst.BaseExpression) -> set[str]:
    """Those of a function that may show the same memory."""
    aliases = aliases_in(project, project.source_of(target).scope(target))
    if aliases is None or target not in aliases.at:
        return set()
    memories, state = aliases.at[target]
    return {
        name for name, held in state.names.items() if name.isidentifier() and records.overlap(held, memories)
    }


def containers(project: Project, node: cst.BaseExpression) -> set[str]:
    """The lists and dicts that an expression may be, each known by the place where it is made."""
    return {f"@{id(value)}" for value in values(project, node) if is_container(project, value)}


def items(project: Project, item: cst.Subscript) -> set[str]:
    """The same for one item. Without a constant key it may be any, and stands for the whole container."""
    return {container + syntax.constant_key(item) for container in containers(project, item.value)}


def viewed_parameters(project: Project, names: Names, node: cst.BaseExpression) -> set[int]:
    """Those that a variable may show without being one, as after `anchor = net.weight.detach()`."""
    found: set[int] = set()
    if syntax.dotted(node) is None:
        return found
    for value in defined.step(project, node) or ():
        if not isinstance(value, cst.BaseExpression):
            continue
        for choice in (value.body, value.orelse) if isinstance(value, cst.IfExp) else (value,):
            if syntax.viewed(choice) is not None and project.source_of(choice).branches_around(choice):
                found |= _parameters_along(names, syntax.base(choice))
    return found


def _parameters_along(names: Names, path: cst.BaseExpression) -> frozenset[int]:
    """Of the innermost network that the run knew in `self.critic[0].weight`."""
    while isinstance(path, cst.Attribute | cst.Subscript):
        is_tensor = isinstance(path, cst.Attribute) and path.attr.value in ("weight", "bias")
        if (
            isinstance(path, cst.Attribute)
            and not is_tensor
            and (found := parameters_under(names, path.attr.value))
        ):
            return found
        path = path.value
    return parameters_under(names, syntax.dotted(path) or "")
