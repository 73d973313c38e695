"""Tells from the source whether a call of `step` may be an optimizer's, where the run has not seen it."""

from __future__ import annotations

import libcst as cst

from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names.values import values
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project


def stepped_by(project: Project, call: cst.Call) -> cst.BaseExpression | None:
    """The optimizer, if the source leaves open that a call is an optimizer's step."""
    owner = syntax.receiver(call)
    if owner is None or syntax.callee(call) != "step":
        return None
    kinds = {_kind_built(project, value) for value in values(project, owner)} - {"None"}
    if call.args and any(kind.endswith("GradScaler") for kind in kinds):
        return call.args[0].value
    if kinds and all(".lr_scheduler." in kind or kind == "project" for kind in kinds):
        return None
    # Environments and schedulers take arguments. An optimizer takes none but a closure.
    return owner if is_optimizer(project, owner) or not call.args or syntax.keyword(call, "closure") else None


def is_optimizer(project: Project, expression: cst.BaseExpression) -> bool:
    """Whether it is one of torch's, in some configuration."""
    kinds = {_kind_built(project, value) for value in values(project, expression)}
    return any(kind.startswith("torch.optim.") and ".lr_scheduler." not in kind for kind in kinds)


def may_be_wrapper(project: Project, optimizer: cst.BaseExpression) -> bool:
    """Whether another configuration has an object of the project there, whose `step` may do anything."""
    built = [value for value in values(project, optimizer) if isinstance(value, cst.Call)]
    has_own_class = any(_kind_built(project, value) == "project" for value in built)
    return has_own_class and is_optimizer(project, optimizer)


def _kind_built(project: Project, value: defined.Value) -> str:
    """The installed class behind a value, or `project` for a class with no installed optimizer among its bases."""
    if not isinstance(value, cst.Call | defined.Instance):
        return "None" if isinstance(value, cst.Name) and value.value == "None" else ""
    classes = defined.classes_of(project, value)
    for own in classes:
        for base in defined.bases(project, own):
            if isinstance(base, defined.Installed) and base.name.startswith("torch.optim."):
                return base.name
    if classes or not isinstance(value, cst.Call):
        return "project"
    return defined.installed_name(project, value.func)
