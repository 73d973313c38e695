"""A leaf that is written through a view is copied where it becomes a leaf, before any view is taken."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault, Frame
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source


def copy_leaf(fault: Fault, project: Project) -> Iterator[Edit]:
    for depth, frame in enumerate(fault.written):
        source = project[frame.site.unit]
        for node in source.nodes_at(frame.site)[:1]:
            for name in sorted(frame.holders or ()):
                if edit := _copy(source, node, name, frame, 2 + depth / 10):
                    yield edit


def _copy(source: Source, write: cst.CSTNode, name: str, frame: Frame, rank: float) -> Edit | None:
    description = f"write to a differentiable copy of `{name}`"
    first_view = None
    for statement in flow.earlier_statements(source, write):
        if not isinstance(statement, cst.SimpleStatementLine):
            continue
        pairs = [pair for small in statement.body for pair in syntax.bindings(small)]
        value = next((value for target, value in pairs if syntax.dotted(target) == name), None)
        if name in flow.reads(source, statement) | {name if value else ""} and "requires_grad" in source.code(
            statement
        ):
            if value is not None:
                return Edit(source.call_method(value, "clone()"), description, rank)
            return Edit((source.lines_after(statement, f"{name} = {name}.clone()"),), description, rank)
        if value is not None:
            break
        if any(
            syntax.dotted(t) in (frame.holders or ()) and syntax.dotted(syntax.base(v)) == name
            for t, v in pairs
        ):
            first_view = statement
    if first_view is not None and name.isidentifier() and name in flow.own_names(source, source.scope(write)):
        return Edit((source.lines_before(first_view, f"{name} = {name}.clone()"),), description, rank + 0.05)
    return None
