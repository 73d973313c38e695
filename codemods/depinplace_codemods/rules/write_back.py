"""`x.tanh_()` becomes `x.copy_(x.clone().tanh_())`, where other names show `x` and it is written again.

The call saves its own result. It now saves the copy, and everybody still sees every write.
"""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis.sharing import saves_shared_operand
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project


def write_back(fault: Fault, project: Project) -> Iterator[Edit]:
    for frame in fault.saved[:1]:
        source = project[frame.site.unit]
        call = source.node_at(frame.site, cst.Call)
        if call is None or not _always_writes(call) or not saves_shared_operand(fault, project, call, 0):
            return
        operand = syntax.subject(call)
        if operand is not None and (name := syntax.dotted(operand)) in (frame.holders or ()):
            changes = (
                source.prefix(call, f"{name}.copy_("),
                source.suffix(operand, ".clone()"),
                source.suffix(call, ")"),
            )
            yield Edit(changes, f"compute on a copy of `{name}`, and write the result back", 2.95)


def _always_writes(call: cst.Call) -> bool:
    """Where a layer or a variable decides, another configuration would gain a write."""
    flag = syntax.inplace_flag(call)
    return syntax.is_in_place(call) or (flag is not None and syntax.dotted(flag.value) == "True")
