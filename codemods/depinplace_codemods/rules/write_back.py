"""`x.tanh_()` becomes `x.copy_(x.clone().tanh_())`, where other names show `x` and it is written again.

The call saves its own result. It now saves the copy, and everybody still sees every write.
"""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis.memory import hooks
from depinplace_codemods.analysis.memory.behaviour import is_tensor_method
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names.values import values
from depinplace_codemods.edits import Edit, Obstacle
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project

_HOLDS = "the call writes to its operand on every path, and the result is written back to the same tensor"


def write_back(fault: Fault, project: Project) -> Iterator[Edit]:
    if not fault.saved or not fault.saved_result:
        return
    frame = fault.saved[0]
    source = project[frame.site.unit]
    call = source.node_at(frame.site, cst.Call)
    operand = _written_operand(project, call) if call else None
    if call is None or operand is None or source.find(operand, cst.Call) or not source.is_one_line(operand):
        return
    if syntax.base_name(operand) not in frame.names:
        return
    name = source.code(operand)
    changes = (
        source.prefix(call, f"{name}.copy_("),
        source.suffix(operand, ".clone()"),
        source.suffix(call, ")"),
    )
    obstacle = None
    if hook := hooks.hook_that_keeps(project, call):
        obstacle = Obstacle(
            "a forward hook would keep the copy, and miss later writes", project.site_of(hook)
        )
    description = f"compute on a copy of `{name}`, and write the result back"
    yield Edit(changes, description, Rank.WRITE_BACK, _HOLDS, obstacle)


def _written_operand(project: Project, call: cst.Call) -> cst.BaseExpression | None:
    """Where a variable decides on the flag, another configuration would gain a write."""
    if syntax.is_in_place(call):
        return syntax.subject(call)
    flag = syntax.inplace_flag(call)
    if flag is not None:
        always_writes = syntax.dotted(flag.value) == "True"
    elif is_tensor_method(project, call):
        always_writes = False
    else:
        always_writes = all(_is_in_place_layer(project, layer) for layer in values(project, call.func))
    return call.args[0].value if always_writes and call.args else None


def _is_in_place_layer(project: Project, layer: defined.Value) -> bool:
    if not isinstance(layer, cst.Call) or not defined.installed_name(project, layer.func).startswith(
        "torch.nn."
    ):
        return False
    flag = syntax.argument(layer, "inplace", operations.LAYER_FLAG_POSITION.get(syntax.callee(layer)))
    return flag is not None and syntax.dotted(flag.value) == "True"
