"""`torch.inference_mode()` becomes `torch.no_grad()` where it makes a tensor that training needs later."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source.project import Project

_HOLDS = "`no_grad` computes the same values, and its tensors are ordinary ones"


def inference_mode(fault: Fault, project: Project) -> Iterator[Edit]:
    for frame in fault.origin:
        source = project[frame.site.unit]
        node = source.first_node_at(frame.site)
        if node is None:
            continue
        for around in source.ancestors(node):
            for context in _contexts(around):
                if switch := _switch(project, context):
                    change = source.replace(switch.attr, "no_grad")
                    yield Edit((change,), "make the tensor under `no_grad`", Rank.INFERENCE_MODE, _HOLDS)


def _contexts(node: cst.CSTNode) -> list[cst.BaseExpression]:
    if isinstance(node, cst.With):
        return [item.item for item in node.items]
    if isinstance(node, cst.FunctionDef):
        return [decorator.decorator for decorator in node.decorators]
    return []


def _switch(project: Project, context: cst.BaseExpression) -> cst.Attribute | None:
    """With an argument, it may be off in another configuration."""
    if isinstance(context, cst.Call) and not context.args:
        context = context.func
    if (
        isinstance(context, cst.Attribute)
        and defined.installed_name(project, context) == "torch.inference_mode"
    ):
        return context
    return None
