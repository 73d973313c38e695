"""`x.clamp_(0)` becomes `x = x.clamp(0)`, or just loses its underscore where its result is used."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import out_of_place
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project


def underscore_method(fault: Fault, project: Project) -> Iterator[Edit]:
    if not fault.written:
        return
    site = fault.written[0].site
    calls = [node for node in project[site.unit].nodes_at(site) if isinstance(node, cst.Call)]
    call = next(filter(syntax.is_in_place, calls), None)
    if call is None:
        return
    first = out_of_place.first_link(call)
    link = _link_after_save(fault, project, call) or first
    target = syntax.subject(first)
    spelling = out_of_place.without_underscore(fault, project, link)
    if target is not None and spelling is not None:
        description = f"call `{syntax.callee(link)[:-1]}` out of place"
        yield from out_of_place.using_result(fault, project, link, target, spelling, description)


def _link_after_save(fault: Fault, project: Project, call: cst.Call) -> cst.Call | None:
    """In `x.sqrt_().mul_(3)` the first call saves its result, and the second has to leave that alone."""
    if not fault.saved or not fault.saved_result:
        return None
    site = fault.saved[0].site
    saving = project[site.unit].node_at(site, cst.Call)
    while isinstance(inner := syntax.subject(call), cst.Call) and syntax.is_in_place(inner):
        if inner is saving:
            return call
        call = inner
    return None
