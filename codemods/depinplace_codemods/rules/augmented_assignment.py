"""`x += y` becomes `x = x + y`, where nothing else can see the write."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import flow, out_of_place
from depinplace_codemods.analysis.memory import sharing
from depinplace_codemods.analysis.memory.sharing import Sharing, can_rebind
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault, Frame
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source


def augmented_assignment(fault: Fault, project: Project) -> Iterator[Edit]:
    if not fault.written:
        return
    frame = fault.written[0]
    source = project[frame.site.unit]
    statement = source.node_at(frame.site, cst.AugAssign)
    if statement is None or not source.is_one_line(statement.target):
        return
    target = statement.target
    if not can_rebind(source, statement, target) and not _is_container_item(source, target, frame):
        return
    spelling = out_of_place.binary_operation(fault, project, statement, "= ")
    yield Edit(
        spelling.changes,
        f"compute `{source.code(target)}` out of place",
        spelling.rank,
        holds=sharing.HOLDS,
        obstacle=Sharing(fault, project).of_write(statement, target, rebinds=True) or spelling.obstacle,
        shields=(source.unit, flow.rest_of_block(source, statement)),
    )


def _is_container_item(source: Source, target: cst.BaseExpression, frame: Frame) -> bool:
    """An item of a tensor would still be written in place, and an index with a call would run twice."""
    if not isinstance(target, cst.Subscript) or source.find(target, (cst.Call, cst.Slice)):
        return False
    return f"{syntax.base_name(target)}[]" in (frame.holders or ())
