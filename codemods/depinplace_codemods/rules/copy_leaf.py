"""A leaf that is written through a view is copied where it becomes a leaf, before any view is taken."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.memory.behaviour import behaviour
from depinplace_codemods.edits import Change, Edit, Obstacle
from depinplace_codemods.facts.faults import Fault, Frame
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Statement

_HOLDS = "PyTorch refuses a write to the leaf on every path, and the copy is made before any view of it"


def copy_leaf(fault: Fault, project: Project) -> Iterator[Edit]:
    for frame in fault.written:
        source = project[frame.site.unit]
        write = source.first_node_at(frame.site)
        if write is None:
            continue
        for name in sorted(frame.holders or ()):
            if changes := _copy(source, write, name, frame):
                description = f"write to a differentiable copy of `{name}`"
                yield Edit(changes, description, Rank.COPY, _HOLDS, _needs_leaf(project, write, name))


def _needs_leaf(project: Project, write: cst.CSTNode, name: str) -> Obstacle | None:
    """On a path without the write the program works today, and may read `.grad` or step the leaf."""
    source = project.source_of(write)
    if not source.branches_around(write):
        return None
    for mention in source.occurrences(name):
        parent = source.parent(mention)
        call = source.enclosing(mention, cst.Call)
        reads_grad = isinstance(parent, cst.Attribute) and parent.attr.value == "grad"
        is_kept = call is not None and any(
            kept in source.ancestors(mention) for kept in behaviour(project, call).keeps
        )
        if source.scope(mention) is source.scope(write) and (reads_grad or is_kept):
            return Obstacle(f"this may need `{name}` to stay a leaf", source.site_of(mention))
    return None


def _copy(source: Source, write: cst.CSTNode, name: str, frame: Frame) -> tuple[Change, ...]:
    copy = f"{name} = {name}.clone()"
    first_view = None
    for statement in flow.earlier_statements(source, write):
        if not isinstance(statement, cst.SimpleStatementLine):
            continue
        bound = {syntax.dotted(target): value for target, value in syntax.bindings(statement)}
        mentioned = {*bound, *flow.reads(source, statement)}
        is_about_name = name in mentioned or f"{name}.requires_grad" in mentioned
        if is_about_name and _switches_gradient_on(source, statement):
            if name in bound:
                return source.call_method(bound[name], "clone()")
            return (source.lines_after(statement, copy),)
        if name in bound:
            break
        if any(view in frame.names and syntax.base_name(value) == name for view, value in bound.items()):
            first_view = statement
    if first_view is not None and name in flow.own_names(source, source.scope(write)):
        return (source.lines_before(first_view, copy),)
    return ()


def _switches_gradient_on(source: Source, statement: Statement) -> bool:
    return any(name.value in operations.GRADIENT_SWITCHES for name in source.find(statement, cst.Name))
