"""`x.clamp_(0)` becomes `x = x.clamp(0)`, or just loses its underscore where its result is used."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.sharing import Sharing, can_rebind, rest_of_block, sharing
from depinplace_codemods.edits import Change, Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source

_NO_TWIN = {
    *("copy_", "fill_", "zero_", "fill_diagonal_", "resize_", "resize_as_", "set_", "apply_", "map_"),
    *("normal_", "uniform_", "random_", "bernoulli_", "exponential_", "geometric_", "cauchy_", "log_normal_"),
}
_MAKE_BOOL = {
    *("lt_", "le_", "gt_", "ge_", "eq_", "ne_"),
    *("logical_not_", "logical_and_", "logical_or_", "logical_xor_"),
}


def underscore_method(fault: Fault, project: Project) -> Iterator[Edit]:
    if not fault.written:
        return
    source = project[fault.written[0].site.unit]
    calls = (node for node in source.nodes_at(fault.written[0].site) if isinstance(node, cst.Call))
    call = next(filter(syntax.is_in_place, calls), None)
    if call is None:
        return
    link = first_link(call)
    target, twin = syntax.subject(link), without_underscore(fault, source, link)
    if target is not None and twin:
        yield from using_result(
            fault, project, link, target, twin, f"call `{syntax.callee(link)[:-1]}` out of place"
        )


def first_link(call: cst.Call) -> cst.Call:
    """In `x.mul_(2).add_(1)` only the first call touches `x`."""
    while isinstance(inner := syntax.subject(call), cst.Call) and syntax.is_in_place(inner):
        if syntax.callee(inner) == "requires_grad_":
            break
        call = inner
    return call


def without_underscore(fault: Fault, source: Source, call: cst.Call) -> tuple[Change, ...]:
    name, target = syntax.callee(call), syntax.subject(call)
    if (
        name in _NO_TWIN
        or not isinstance(call.func, cst.Attribute)
        or ".init." in f".{syntax.dotted(call.func)}"
    ):
        return ()
    renamed = source.replace(call.func.attr, name[:-1])
    if name not in _MAKE_BOOL and not (fault.write and fault.write.promotes_dtype):
        return (renamed,)
    path = syntax.dotted(syntax.base(target)) if target else None
    return (renamed, source.suffix(call, f".to({path}.dtype)")) if path else ()


def using_result(
    fault: Fault,
    project: Project,
    call: cst.Call,
    target: cst.BaseExpression,
    changes: tuple[Change, ...],
    what: str,
) -> Iterator[Edit]:
    """Completes an edit that makes a call return a new tensor: a result that was dropped is assigned."""
    source = project[fault.written[0].site.unit]
    chain: cst.CSTNode = call
    while isinstance(method := source.parent(chain), cst.Attribute):
        outer = source.parent(method)
        if not (isinstance(outer, cst.Call) and syntax.is_in_place(outer)):
            break
        chain = outer
    statement = source.parent(chain)
    rebinds = isinstance(statement, cst.Expr)
    if isinstance(statement, cst.Expr):
        if not can_rebind(source, call, target):
            return
        changes = (source.prefix(statement, f"{source.code(target)} = ", outermost=True), *changes)
    elif any(flow.binds(around, syntax.dotted(target) or "") for around in [statement] if around):
        rebinds = True
    shared = sharing(fault, project, chain, target, rebinds)
    if shared is not Sharing.SHARED:
        yield Edit(changes, what, shared.rank(1), shields=(source.unit, rest_of_block(source, call)))
