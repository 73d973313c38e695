"""A forward hook that ends in `output += v` returns `output + v`, which replaces the output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from depinplace_codemods.analysis import flow, out_of_place
from depinplace_codemods.analysis.memory import hooks
from depinplace_codemods.analysis.memory.behaviour import of_callable
from depinplace_codemods.analysis.names import uses
from depinplace_codemods.analysis.names.values import values
from depinplace_codemods.analysis.out_of_place import Spelling
from depinplace_codemods.edits import Edit, Obstacle
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project

_HOLDS = "the hooked layer makes a new tensor, and the hook's result takes its place"


def hook_return(fault: Fault, project: Project) -> Iterator[Edit]:
    if not fault.written:
        return
    frame = fault.written[0]
    source = project[frame.site.unit]
    write = source.node_at(frame.site, (cst.AugAssign, cst.Call))
    hook = source.scope(write) if write else None
    if write is None or not isinstance(hook, cst.FunctionDef) or len(syntax.parameters(hook)) < 3:
        return
    registrations = [
        call
        for call in hooks.registrations(project, "register_forward_hook")
        if hook in values(project, call.args[0].value)
    ]
    last = hook.body.body[-1]
    statement = last.body[-1] if isinstance(last, cst.SimpleStatementLine) else last
    output = syntax.parameters(hook)[-1]
    if not registrations or statement not in source.ancestors(write) or flow.assigns(source, hook, output):
        return
    spelling = _returning(fault, project, statement, write, output)
    if spelling is not None:
        obstacle = spelling.obstacle or _other_holder(project, registrations)
        yield Edit(spelling.changes, "return the new output from the hook", spelling.rank, _HOLDS, obstacle)


def _returning(
    fault: Fault, project: Project, statement: cst.CSTNode, write: cst.CSTNode, output: str
) -> Spelling | None:
    source = project.source_of(statement)
    if isinstance(statement, cst.AugAssign) and syntax.dotted(statement.target) == output:
        spelling = out_of_place.binary_operation(fault, project, statement, "")
        return spelling._replace(changes=(source.replace(statement.target, "return"), *spelling.changes))
    if isinstance(statement, cst.Expr) and isinstance(write, cst.Call) and syntax.is_in_place(write):
        link = out_of_place.first_link(write)
        twin = out_of_place.without_underscore(fault, project, link)
        if twin and syntax.dotted(syntax.subject(link)) == output:
            return twin._replace(changes=(source.prefix(statement, "return ", outermost=True), *twin.changes))
    return None


def _other_holder(project: Project, registrations: Sequence[cst.Call]) -> Obstacle | None:
    for registration in registrations:
        site = project.site_of(registration)
        if hooks.any_keeps(project):
            return Obstacle("a forward hook may keep the output", site)
        layer = syntax.receiver(registration)
        assert layer is not None
        does = of_callable(project, layer, uses.Use(registration, (cst.Arg(cst.Name("input")),)))
        if does.returns or does.returns_held:
            return Obstacle("the hooked layer may return a tensor that others hold", site)
    return None
