"""`y = sigmoid(z)` becomes `y = sigmoid(z).clone()`, so that the writes go to a copy of what it saved.

The same frees the result of `expand`, of a custom Function or of a hooked module, which may not be written.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import libcst as cst

from depinplace_codemods.analysis import tensors
from depinplace_codemods.analysis.memory.behaviour import behaviour
from depinplace_codemods.analysis.memory.sharing import Sharing
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.edits import Change, Edit, Obstacle
from depinplace_codemods.facts.faults import PIECE_MAKERS, Fault, Frame, Kind
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Function

_HOLDS = "the result is a new tensor on every path, and is copied before anything else holds it"
_HOLDS_FOR_EXPANDED = "PyTorch refuses the write to the expanded tensor, and the copy has the same values"


def copy_result(fault: Fault, project: Project) -> Iterator[Edit]:
    is_update = fault.write is not None and fault.write.is_update and fault.kind is not Kind.EXPANDED
    if is_update or fault.saver in PIECE_MAKERS:
        return
    write_sites = {frame.site.span for frame in fault.written}
    is_known = fault.saved_result or fault.kind in (Kind.VIEW, Kind.EXPANDED)
    if not is_known and not fault.saved_in_library and fault.saved and fault.saved[0].holders:
        return  # the run has seen that it was an operand
    rank = Rank.COPY if is_known else Rank.LIKELY_COPY
    for depth, frame in enumerate(fault.saved):
        source = project[frame.site.unit]
        node = source.node_at(frame.site, (cst.Call, cst.BinaryOperation))
        if node is None or (frame.site.span in write_sites and frame.site.column is not None):
            return
        assert isinstance(node, cst.BaseExpression)
        statement = source.parent(node)
        if isinstance(statement, cst.Expr):
            return
        edit = Edit((), "", rank, _HOLDS_FOR_EXPANDED, loops=len(source.loops_around(node)))
        if fault.kind is not Kind.EXPANDED:
            edit = replace(
                edit, holds=_HOLDS, obstacle=Sharing(fault, project).of_result(node, fault.saved[depth:])
            )
        if isinstance(statement, cst.Assign) and isinstance(statement.targets[0].target, cst.Tuple):
            yield from _unpacked(fault, project, frame, statement, edit)
        else:
            yield _whole(fault, project, node, edit)
        if not _is_returned(source, node):
            return


def _is_returned(source: Source, node: cst.CSTNode) -> bool:
    """Whether the caller gets the result, and so may copy it."""
    parent = source.parent(node)
    if isinstance(parent, cst.Return | cst.Lambda):
        return True
    names = {syntax.dotted(target) for target, _ in syntax.bindings(parent or node)}
    scope = source.scope(node)
    return isinstance(scope, Function) and any(
        syntax.dotted(result) in names for result in defined.results(source, scope)
    )


def _whole(fault: Fault, project: Project, node: cst.BaseExpression, edit: Edit) -> Edit:
    source = project.source_of(node)
    obstacle = edit.obstacle
    if obstacle is None and not tensors.is_tensor(project, node):
        obstacle = Obstacle("the result may be no tensor", source.site_of(node))
    description = f"copy the result of `{fault.saver}`" if fault.saver else "copy the result"
    return replace(
        edit, changes=source.call_method(node, "clone()"), description=description, obstacle=obstacle
    )


def _unpacked(
    fault: Fault, project: Project, saving: Frame, statement: cst.Assign, edit: Edit
) -> Iterator[Edit]:
    """`values, indices = x.max(1)`: one of the results is copied in the next statement."""
    source = project.source_of(statement)
    if not isinstance(statement.value, cst.Call) or not behaviour(project, statement.value).results_differ:
        return
    holders = None
    for frame in fault.written:
        if (frame.site.unit, frame.site.function) == (source.unit, saving.site.function):
            holders = frame.holders
    line = source.parent(statement)
    for target, _ in syntax.bindings(statement):
        name = syntax.dotted(target)
        if not name or (holders is not None and name not in holders):
            continue
        code = f"{name} = {name}.clone()"
        copy: Change = source.suffix(statement, f"; {code}", outermost=True)
        if isinstance(line, cst.SimpleStatementLine) and line.body[-1] is statement:
            copy = source.lines_after(line, code)
        yield replace(edit, changes=(copy,), description=f"copy `{name}`")
