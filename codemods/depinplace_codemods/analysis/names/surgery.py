"""Finds the layers that the project puts into a finished network, at places that the source does not name.

`setattr(module, name, nn.Identity())` in a loop over the children may replace any layer of any network. Python
and `nn.Module` have only a few ways to store a layer, and those with a name are followed by `definitions`.
"""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names.values import is_container, is_layer
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.tree import Function

_STORING_CALLS = ("setattr", "add_module", "register_module", "set_submodule")
_STORES_NEW_ITEM = r"\]\s*=\s*[\w.]*[A-Z]\w*\(|_modules\["


def replacements(project: Project) -> list[defined.Value]:
    """Layers, and functions that take the place of a `forward`."""
    found: list[defined.Value] = []
    for stored in (*_by_call(project), *_as_item(project)):
        for value in defined.definitions(project, stored):
            if isinstance(value, cst.Call) and is_layer(project, value):
                found.append(value)
    for stored in _as_forward(project):
        found += [value for value in defined.definitions(project, stored) if isinstance(value, Function)]
    return found


def _by_call(project: Project) -> Iterator[cst.BaseExpression]:
    for function in _STORING_CALLS:
        for source in project.mentioning(function, rf"(?<!\bself\.)\b{function}\((?!self,)"):
            for name in source.occurrences(function):
                call = source.enclosing(name, cst.Call)
                if call is None or syntax.callee(call) != function or len(call.args) < 2:
                    continue
                if _is_finished(project, syntax.receiver(call) or call.args[0].value):
                    yield call.args[-1].value


def _as_item(project: Project) -> Iterator[cst.BaseExpression]:
    for source in project.mentioning("nn", _STORES_NEW_ITEM):
        for assignment in source.find(source.module, cst.Assign):
            for target, value in syntax.bindings(assignment):
                if isinstance(target, cst.Subscript) and _is_finished(project, target.value):
                    yield value


def _as_forward(project: Project) -> Iterator[cst.BaseExpression]:
    for source in project.mentioning("forward", r"(?<!\bself)\.forward\s*=(?!=)"):
        for attribute in source.attributes("forward"):
            assignment = source.enclosing(attribute, cst.Assign)
            if assignment and defined.is_target(source, attribute):
                yield assignment.value


def _is_finished(project: Project, owner: cst.BaseExpression) -> bool:
    """False for `self`, and for a container that the same class or function is still building."""
    if defined.self_class(project, owner):
        return False
    source = project.source_of(owner)
    is_own = isinstance(owner, cst.Attribute) and defined.self_class(project, owner.value) is not None
    for value in defined.definitions(project, owner):
        if not isinstance(value, cst.CSTNode) or not is_container(project, value):
            return True
        if not is_own and project.source_of(value).scope(value) is not source.scope(owner):
            return True
    return False
