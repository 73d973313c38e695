"""Whether an option decides if a piece of code runs, so that the run may not have seen what it does."""

from __future__ import annotations

import libcst as cst

from depinplace_codemods.analysis.names import uses
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Function, remembered_or


@remembered_or(True)
def is_optional(project: Project, node: cst.CSTNode) -> bool:
    """Code is sure to have run only if a straight line of calls leads to it."""
    source = project.source_of(node)
    if source.unit not in project.loaded or source.loops_around(node) or _follows_return(source, node):
        return True
    for branch in source.branches_around(node):
        condition = getattr(source.parent(branch), "test", None)
        if condition is None or "__name__" not in source.code(condition):
            return True
    scope = source.scope(node)
    if not isinstance(scope, Function):
        return False
    calls = [use.call for use in uses.callers(project, scope).calls]
    return not calls or any(is_optional(project, call) for call in calls)


def _follows_return(source: Source, node: cst.CSTNode) -> bool:
    scope = source.scope(node)
    returns = [each for each in source.find(scope, cst.Return) if source.scope(each) is scope]
    return any(source.end(each) <= source.start(node) for each in returns)
