"""Spells the out-of-place form of a write, and finds what stands in its way. Several rules share this."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import libcst as cst

from depinplace_codemods.analysis import dtypes, flow
from depinplace_codemods.analysis.memory import sharing
from depinplace_codemods.edits import Change, Edit, Obstacle
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source

_BY_PRECEDENCE = ("|", "^", "&", "<< >>", "+ -", "* / // % @", "**")
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_BY_PRECEDENCE) for symbol in symbols.split()}
_LOOSER_THAN_ANY = (
    cst.IfExp | cst.Lambda | cst.BooleanOperation | cst.Comparison | cst.Tuple | cst.NamedExpr | cst.Yield
)


class Spelling(NamedTuple):
    changes: tuple[Change, ...]
    rank: Rank
    obstacle: Obstacle | None = None


def _cast_rank(
    fault: Fault, project: Project, target: cst.BaseExpression, operands: Sequence[cst.BaseExpression]
) -> Rank | None:
    """None if the result needs no cast back to the target's dtype."""
    if fault.write and fault.write.promotes_dtype:
        return Rank.OUT_OF_PLACE
    return None if dtypes.keeps_dtype(project, target, operands) else Rank.OUT_OF_PLACE_WITH_CAST


def binary_operation(fault: Fault, project: Project, statement: cst.AugAssign, lead: str) -> Spelling:
    """Replaces `+=` by `lead` and `x +`, keeping precedence and dtype."""
    source = project.source_of(statement)
    name = source.code(statement.target)
    operator: Any = statement.operator
    symbol = source.code(operator).strip().strip("\\").strip().removesuffix("=")
    opening, closing = "", ""
    changes: list[Change] = []
    if _needs_parentheses(source, statement.value, symbol):
        changes.append(source.prefix(statement.value, "(", outermost=True))
        closing = ")"
    cast_rank = _cast_rank(fault, project, statement.target, [statement.value])
    if cast_rank:
        opening = "("
        closing += f").to({name}.dtype)"
    before = " " if operator.whitespace_before.empty else ""
    after = " " if operator.whitespace_after.empty else ""
    changes.append(source.replace(operator, f"{before}{lead}{opening}{name} {symbol}{after}"))
    if closing:
        changes.append(source.suffix(statement.value, closing, outermost=True))
    obstacle = None
    if cast_rank and dtypes.starts_as_number(project, statement.target):
        obstacle = Obstacle(f"`{name}` may be a number, which has no dtype", source.site_of(statement))
    return Spelling(tuple(changes), cast_rank or Rank.OUT_OF_PLACE, obstacle)


def _needs_parentheses(source: Source, value: cst.BaseExpression, symbol: str) -> bool:
    if value.lpar:
        return False
    if isinstance(value, cst.BinaryOperation):  # equal precedence too: floats do not associate
        return _PRECEDENCE.get(source.code(value.operator).strip(), 0) <= _PRECEDENCE[symbol]
    if isinstance(value, cst.UnaryOperation):
        return isinstance(value.operator, cst.Not)
    return isinstance(value, _LOOSER_THAN_ANY)


def first_link(call: cst.Call) -> cst.Call:
    """In `x.mul_(2).add_(1)` only the first call touches `x`."""
    while isinstance(inner := syntax.subject(call), cst.Call) and syntax.is_in_place(inner):
        if syntax.callee(inner) == "requires_grad_":
            break
        call = inner
    return call


def last_link(source: Source, call: cst.Call) -> cst.Call:
    while isinstance(method := source.parent(call), cst.Attribute):
        outer = source.parent(method)
        if not isinstance(outer, cst.Call) or not syntax.is_in_place(outer):
            break
        call = outer
    return call


def _layout_obstacle(fault: Fault, project: Project, call: cst.Call) -> Obstacle | None:
    """A write keeps the strides, which `view` and dropout's mask depend on. `masked_fill` returns contiguous ones."""
    source, twin = project.source_of(call), syntax.callee(call)[:-1]
    if twin in operations.POINTWISE | operations.VIEWS:
        return None
    if project.units_with("channels_last"):
        return Obstacle(f"`{twin}` may not keep the channels_last layout", source.site_of(call))
    if fault.write and not fault.write.is_contiguous:
        return Obstacle(f"`{twin}` may not keep the tensor's strides", source.site_of(call))
    for statement in flow.earlier_statements(source, call):
        for method in source.find(statement, cst.Attribute):
            is_optional = bool(source.branches_around(method) - source.branches_around(call))
            if is_optional and method.attr.value in operations.TRANSPOSES:
                return Obstacle(f"`{twin}` may not keep the strides that this gives", source.site_of(method))
    return None


def without_underscore(fault: Fault, project: Project, call: cst.Call) -> Spelling | None:
    """None unless the call has a twin that is known to compute the same."""
    source = project.source_of(call)
    twin, target = syntax.callee(call)[:-1], syntax.subject(call)
    if twin not in operations.TWINS or target is None or not isinstance(call.func, cst.Attribute):
        return None
    renamed = source.replace(call.func.attr, twin)
    obstacle = _layout_obstacle(fault, project, call)
    operands = [argument.value for argument in call.args if argument.value is not target]
    if twin in operations.COMPARISONS:
        cast_rank: Rank | None = Rank.OUT_OF_PLACE
    elif twin in operations.NEVER_PROMOTE | operations.VIEWS:
        cast_rank = None
    else:
        cast_rank = _cast_rank(fault, project, target, operands)
    if cast_rank is None:
        return Spelling((renamed,), Rank.OUT_OF_PLACE, obstacle)
    name = syntax.base_name(target)
    if name is None:
        return None
    return Spelling((renamed, source.suffix(call, f".to({name}.dtype)")), cast_rank, obstacle)


def using_result(
    fault: Fault,
    project: Project,
    call: cst.Call,
    target: cst.BaseExpression,
    spelling: Spelling,
    description: str,
) -> Iterator[Edit]:
    """Completes an edit that makes a call return a new tensor: a result that was dropped is assigned."""
    source = project.source_of(call)
    chain = last_link(source, call)
    statement = source.parents[chain]
    changes = spelling.changes
    if isinstance(statement, cst.Expr):
        if not sharing.can_rebind(source, call, target):
            return
        changes = (source.prefix(statement, f"{source.code(target)} = ", outermost=True), *changes)
    rebinds = isinstance(statement, cst.Expr) or flow.binds(statement, syntax.dotted(target) or "")
    yield Edit(
        changes,
        description,
        spelling.rank,
        holds=sharing.HOLDS,
        obstacle=sharing.Sharing(fault, project).of_write(chain, target, rebinds) or spelling.obstacle,
        shields=(source.unit, flow.rest_of_block(source, call)),
    )
