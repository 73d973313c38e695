"""`x = x.clone()` goes in front of a write that has no out-of-place form, where nothing else can see it.

A layer or a helper that writes to its argument is given `x.clone()`.
"""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import flow, tensors
from depinplace_codemods.analysis.memory import sharing
from depinplace_codemods.analysis.memory.sharing import Sharing, can_rebind
from depinplace_codemods.edits import Edit, Obstacle
from depinplace_codemods.facts.faults import Fault, Frame
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project

_MOST_FRAMES = 3


def copy_before_write(fault: Fault, project: Project) -> Iterator[Edit]:
    for depth, frame in enumerate(fault.written[:_MOST_FRAMES]):
        source = project[frame.site.unit]
        node = source.node_at(frame.site, (cst.Assign, cst.AugAssign, cst.Subscript, cst.Call))
        statement = source.enclosing(node, cst.BaseSmallStatement) if node else None
        if node is None or statement is None:
            return
        for target in _written(node, frame, depth):
            if isinstance(node, cst.Call) and not isinstance(statement, cst.Expr):
                yield _copied_argument(fault, project, depth, node, target)
            yield from _rebinding(fault, project, depth, statement, syntax.base(target))


def _written(node: cst.CSTNode, frame: Frame, depth: int) -> list[cst.BaseExpression]:
    match node:
        case cst.Assign():
            return [target for target, _ in syntax.bindings(node) if isinstance(target, cst.Subscript)]
        case cst.AugAssign():
            return [node.target]
        case cst.Call() if syntax.is_in_place(node):
            subject = syntax.subject(node)
            return [subject] if subject else []
        case cst.Call():
            arguments = [argument.value for argument in node.args if not argument.star]
            if frame.holders:
                return [argument for argument in arguments if syntax.base_name(argument) in frame.holders]
            is_unnamed = bool(arguments) and isinstance(arguments[0], cst.Call)
            return arguments[:1] if is_unnamed and depth == 0 else []
        case cst.Subscript():
            return [node]
    return []


def _unless_tensor(project: Project, target: cst.BaseExpression) -> Obstacle | None:
    if tensors.is_tensor(project, target):
        return None
    return Obstacle(f"`{project.source_of(target).brief(target)}` may be no tensor", project.site_of(target))


def _copied_argument(
    fault: Fault, project: Project, depth: int, call: cst.Call, target: cst.BaseExpression
) -> Edit:
    source = project.source_of(call)
    obstacle = Sharing(fault, project).of_write(call, target, rebinds=False, depth=depth)
    return Edit(
        source.call_method(target, "clone()"),
        f"write to a copy of `{source.brief(target)}`",
        Rank.COPY,
        holds=sharing.HOLDS,
        obstacle=obstacle or _unless_tensor(project, target),
        loops=len(source.loops_around(call)),
    )


def _rebinding(
    fault: Fault, project: Project, depth: int, statement: cst.BaseSmallStatement, base: cst.BaseExpression
) -> Iterator[Edit]:
    frame = fault.written[depth]
    source, name = project[frame.site.unit], syntax.dotted(base)
    if not can_rebind(source, statement, base) or (frame.holders is not None and name not in frame.holders):
        return
    own_lines = source.line_range(statement)
    if any(saving.site.unit == source.unit and saving.site.line in own_lines for saving in fault.saved):
        return  # the statement would save the copy
    # Other names that the statement itself reads would no longer see what it writes.
    is_simple = isinstance(statement, cst.AugAssign | cst.Assign) and depth == 0
    write = statement if is_simple else base
    obstacle = Sharing(fault, project).of_write(write, base, rebinds=True, depth=depth)
    is_conditional = source.branches_around(base) != source.branches_around(statement)
    if is_conditional or source.enclosing(base, cst.BaseComp):
        return  # the name may have no value where the copy would stand
    yield Edit(
        (source.insert_before(statement, f"{name} = {name}.clone()"),),
        f"write to a copy of `{name}`",
        Rank.COPY,
        holds=sharing.HOLDS,
        obstacle=obstacle or _unless_tensor(project, base),
        loops=len(source.loops_around(statement)),
        shields=(source.unit, flow.rest_of_block(source, statement)),
    )
