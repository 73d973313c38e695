"""`F.relu(x, inplace=True)` gets `inplace=False`, whether the flag is a keyword or positional."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import out_of_place
from depinplace_codemods.analysis.out_of_place import Spelling
from depinplace_codemods.edits import Edit, Obstacle
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project


def functional_flag(fault: Fault, project: Project) -> Iterator[Edit]:
    if not fault.written:
        return
    site = fault.written[0].site
    source = project[site.unit]
    for call in source.nodes_at(site):
        if not isinstance(call, cst.Call):
            continue
        flag = syntax.inplace_flag(call)
        target = syntax.argument(call, "input", 0)
        if flag is None or target is None or not source.is_one_line(flag.value):
            continue
        rank = Rank.OUT_OF_PLACE if syntax.dotted(flag.value) == "True" else Rank.PASSED_FLAG
        obstacle = None
        if rank is Rank.PASSED_FLAG and isinstance(source.parent(call), cst.Expr):
            obstacle = Obstacle("with the flag off, this call has no effect today", source.site_of(call))
        spelling = Spelling((source.replace(flag.value, "False"),), rank, obstacle)
        yield from out_of_place.using_result(
            fault, project, call, target.value, spelling, "switch `inplace` off"
        )
