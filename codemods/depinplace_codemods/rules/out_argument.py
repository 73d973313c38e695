"""`torch.sin(x, out=y)` becomes `y = torch.sin(x)`."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.rules.underscore_method import using_result
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project


def out_argument(fault: Fault, project: Project) -> Iterator[Edit]:
    for frame in fault.written[:1]:
        source = project[frame.site.unit]
        call = source.node_at(frame.site, cst.Call)
        out = syntax.keyword(call, "out") if call else None
        if call is None or out is None or (index := call.args.index(out)) == 0:
            continue
        # A comment may stand between the arguments, so only a span within one line is cut.
        removed = source.replace_span(
            source.outer_end(call.args[index - 1].value), source.outer_end(out.value), ""
        )
        changes = removed or (source.replace(out.value, "None"),)
        if source.is_one_line(out.value):
            yield from using_result(fault, project, call, out.value, changes, "drop `out=`")
