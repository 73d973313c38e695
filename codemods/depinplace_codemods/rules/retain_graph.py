"""The first of two backward passes through one graph gets `retain_graph=True`, within one iteration."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis.training import ordering
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project

_HOLDS = "the flag changes no value, only how long the saved tensors are kept"


def retain_graph(fault: Fault, project: Project) -> Iterator[Edit]:
    # Across iterations the graph would grow without end, and still be stale.
    if not fault.written or fault.backward is None or fault.backward.training.spans_iterations:
        return
    site = fault.written[0].site
    call = project[site.unit].node_at(site, cst.Call)
    if call is None or syntax.callee(call) not in ("backward", "manual_backward", "grad"):
        return
    if keep := ordering.keeping_graph(project, call):
        yield Edit((keep,), "keep the graph for the second backward pass", Rank.RETAIN_GRAPH, _HOLDS)
