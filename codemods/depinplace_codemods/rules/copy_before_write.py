"""`x = x.clone()` goes in front of a write that has no out-of-place form, where nothing else can see it.

A layer or a helper that writes to its argument is given `x.clone()`.
"""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.sharing import Sharing, can_rebind, rest_of_block, sharing
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault, Frame
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project


def copy_before_write(fault: Fault, project: Project) -> Iterator[Edit]:
    for depth, frame in enumerate(fault.written[:3]):
        source = project[frame.site.unit]
        node = source.node_at(frame.site, (cst.Assign, cst.AugAssign, cst.Subscript, cst.Call))
        statement = source.enclosing(node, cst.BaseSmallStatement) if node else None
        if node is None or statement is None:
            return
        rank = 2.05 + min(len(source.loops_around(node)), 3) / 10 + depth / 5
        for target in _written(node, frame):
            passed = isinstance(node, cst.Call) and not isinstance(statement, cst.Expr)
            if (
                passed
                and (shared := sharing(fault, project, node, target, False, depth)) is not Sharing.SHARED
            ):
                description = f"write to a copy of `{source.brief(target)}`"
                yield Edit(source.call_method(target, "clone()"), description, shared.rank(rank - 0.1))
            yield from _rebinding(fault, project, depth, statement, syntax.base(target), rank)


def _written(node: cst.CSTNode, frame: Frame) -> list[cst.BaseExpression]:
    match node:
        case cst.Assign():
            return [target for target, _ in syntax.bindings(node) if isinstance(target, cst.Subscript)]
        case cst.AugAssign():
            return [node.target]
        case cst.Call() if syntax.is_in_place(node):
            return [subject] if (subject := syntax.subject(node)) else []
        case cst.Call():
            arguments = [argument.value for argument in node.args if not argument.star]
            named = [a for a in arguments if syntax.dotted(syntax.base(a)) in (frame.holders or ())]
            return named or [a for a in arguments[:1] if isinstance(a, cst.Call) and not frame.holders]
    return [node] if isinstance(node, cst.BaseExpression) else []


def _rebinding(
    fault: Fault,
    project: Project,
    depth: int,
    statement: cst.BaseSmallStatement,
    base: cst.BaseExpression,
    rank: float,
) -> Iterator[Edit]:
    frame = fault.written[depth]
    source, name = project[frame.site.unit], syntax.dotted(base)
    if not can_rebind(source, statement, base) or (frame.holders is not None and name not in frame.holders):
        return
    own_lines = range(source.start(statement)[0], source.end(statement)[0] + 1)
    if any(saving.site.unit == source.unit and saving.site.line in own_lines for saving in fault.saved):
        return  # the statement would save the copy
    shared = sharing(fault, project, statement, base, rebinds=True, depth=depth)
    # Other names that the statement itself reads would no longer see what it writes.
    others = frame.names - {name}
    simple = isinstance(statement, cst.AugAssign | cst.Assign)
    if shared is not Sharing.SHARED and (simple or not others & flow.reads(source, statement)):
        copy = source.insert_before(statement, f"{name} = {name}.clone()")
        shields = source.unit, rest_of_block(source, statement)
        yield Edit((copy,), f"write to a copy of `{name}`", shared.rank(rank), shields=shields)
