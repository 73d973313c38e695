"""What another network made is detached in the loss that is not meant to train that network."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import flow, ordering
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source


def detach_foreign(fault: Fault, project: Project) -> Iterator[Edit]:
    backward = fault.backward
    if backward is None or backward.training.needs_saved:
        return
    meeting = ordering.meeting(fault, project)
    for frame, foreign in zip(backward.stack, backward.training.foreign, strict=False):
        source = project[frame.site.unit]
        call = source.node_at(frame.site, cst.Call)
        uses = list(_uses(source, call, foreign)) if call else []
        if not uses:
            continue
        # A loss that is computed after the update is this backward's alone.
        written = (
            meeting.source.last_line(meeting.block[meeting.write])
            if meeting and meeting.source is source
            else 0
        )
        is_own = all(source.start(use)[0] > written for use in uses)
        names = ", ".join(dict.fromkeys(f"`{source.code(use)}`" for use in uses))
        changes = tuple(source.suffix(use, ".detach()") for use in uses)
        yield Edit(changes, f"detach {names}", 3.0 if is_own else 3.15, limits_backward=True)


def _uses(source: Source, call: cst.Call, foreign: frozenset[str]) -> Iterator[cst.BaseExpression]:
    """Where the foreign tensors enter the statements that compute the loss."""
    needed = set(flow.reads(source, call))
    for statement in flow.earlier_statements(source, call):
        for small in reversed(
            [n for n in source.walk(statement) if isinstance(n, cst.Assign | cst.AugAssign)]
        ):
            pairs = (
                [(small.target, small.value)] if isinstance(small, cst.AugAssign) else syntax.bindings(small)
            )
            bound = {syntax.dotted(target) for target, _ in pairs}
            values = dict.fromkeys(
                value for target, value in pairs if syntax.dotted(target) in needed - foreign
            )
            if isinstance(small, cst.Assign) and isinstance(statement, cst.SimpleStatementLine):
                needed -= bound
            for value in values:
                needed |= flow.reads(source, value)
                for node in source.walk(value):
                    if isinstance(node, cst.Name | cst.Attribute) and _is_use(source, node, foreign):
                        yield node


def _is_use(source: Source, node: cst.BaseExpression, foreign: frozenset[str]) -> bool:
    parent = source.parent(node)
    if isinstance(parent, cst.Attribute):
        harmless = parent.attr is node or parent.attr.value in {"detach", "data", "item", *syntax.METADATA}
        return not harmless and syntax.dotted(node) in foreign
    if isinstance(parent, cst.Arg):
        call = source.parent(parent)
        if parent.keyword is node or (isinstance(call, cst.Call) and syntax.callee(call).endswith("_like")):
            return False
    return syntax.dotted(node) in foreign
