"""`torch.sin(x, out=y)` becomes `y = torch.sin(x)`."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import dtypes, out_of_place
from depinplace_codemods.analysis.out_of_place import Spelling
from depinplace_codemods.edits import Edit, Obstacle
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project


def out_argument(fault: Fault, project: Project) -> Iterator[Edit]:
    if not fault.written:
        return
    site = fault.written[0].site
    source = project[site.unit]
    call = source.node_at(site, cst.Call)
    out = syntax.keyword(call, "out") if call else None
    if call is None or out is None or out is call.args[0] or not source.is_one_line(out.value):
        return
    previous = call.args[call.args.index(out) - 1]
    # A comment may stand between the arguments, so only a span within one line is cut.
    removed = source.replace_span(source.outer_end(previous.value), source.outer_end(out.value), "")
    operands = [argument.value for argument in call.args if argument is not out]
    obstacle = None
    if not dtypes.keeps_dtype(project, out.value, [out.value, *operands]):
        obstacle = Obstacle("the result may have another dtype than `out`", source.site_of(call))
    spelling = Spelling(removed or (source.replace(out.value, "None"),), Rank.OUT_OF_PLACE, obstacle)
    yield from out_of_place.using_result(fault, project, call, out.value, spelling, "drop `out=`")
