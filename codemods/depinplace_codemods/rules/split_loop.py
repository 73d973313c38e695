"""A loop that does backward and step for each of several agents becomes two: all backwards, then all steps."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import crossing, limiting, ordering
from depinplace_codemods.edits import Edit, Insert
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source.project import Project


def split_loop(fault: Fault, project: Project) -> Iterator[Edit]:
    found = ordering.meeting(fault, project)
    if found is None or found.write < found.backward:
        return
    source, step = found.source, found.block[found.write]
    loop = source.parent(source.parent(step) or step)
    if not isinstance(loop, cst.For) or loop.orelse:
        return
    first, second = found.block[: found.write], found.block[found.write :]
    if crossing.may_jump(source, found.block) or crossing.may_change(source, first, second):
        return
    header = source.lines[source.start(loop)[0] - 1 : source.outer_end(loop.iter)[0]]
    again = Insert(source.unit, source.first_line(step), True, tuple(header))
    what = "step in a second loop, after all the backward passes"
    for limit in limiting.limits(fault, project):
        yield Edit((again, limit), what, 3.4, note=ordering.RECOMPUTE_NOTE, limits_backward=True)
    yield Edit((again,), what, 3.45, note=ordering.RECOMPUTE_NOTE)
