"""`x += y` becomes `x = x + y`, where nothing else can see the write."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import libcst as cst

from depinplace_codemods.analysis.sharing import Sharing, can_rebind, rest_of_block, sharing
from depinplace_codemods.edits import Change, Edit
from depinplace_codemods.facts.faults import Fault, Frame
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source

_PRECEDENCE = {"|": 1, "^": 2, "&": 3, "<<": 4, ">>": 4, "+": 5, "-": 5, "**": 8}
_PRODUCT = 6
_LOOSER_THAN_ANY = (
    cst.IfExp,
    cst.Lambda,
    cst.BooleanOperation,
    cst.Comparison,
    cst.Tuple,
    cst.NamedExpr,
    cst.Yield,
)


def augmented_assignment(fault: Fault, project: Project) -> Iterator[Edit]:
    if not fault.written:
        return
    frame = fault.written[0]
    source = project[frame.site.unit]
    statement = source.node_at(frame.site, cst.AugAssign)
    if statement is None or not source.is_one_line(statement.target):
        return
    target = statement.target
    if not (can_rebind(source, statement, target) or _is_container_item(source, target, frame)):
        return
    shared = sharing(fault, project, statement, target, rebinds=True)
    if shared is not Sharing.SHARED:
        changes = as_binary_operation(fault, source, statement, "= ")
        shields = source.unit, rest_of_block(source, statement)
        yield Edit(changes, f"compute `{source.code(target)}` out of place", shared.rank(1), shields=shields)


def as_binary_operation(
    fault: Fault, source: Source, statement: cst.AugAssign, lead: str
) -> tuple[Change, ...]:
    """Replaces `+=` by `lead` and `x +`, keeping precedence and dtype."""
    name, value = source.code(statement.target), statement.value
    symbol = source.code(statement.operator).strip().strip("\\").strip().removesuffix("=")
    operator: Any = statement.operator
    casts = bool(fault.write and fault.write.promotes_dtype)
    before, after = (" " * space.empty for space in (operator.whitespace_before, operator.whitespace_after))
    changes: list[Change] = [source.replace(operator, f"{before}{lead}{'(' * casts}{name} {symbol}{after}")]
    brackets = _needs_parentheses(source, value, symbol)
    if brackets:
        changes.append(source.prefix(value, "(", outermost=True))
    if closing := ")" * brackets + f").to({name}.dtype)" * casts:
        changes.append(source.suffix(value, closing, outermost=True))
    return tuple(changes)


def _needs_parentheses(source: Source, value: cst.BaseExpression, symbol: str) -> bool:
    if value.lpar:
        return False
    if isinstance(value, cst.BinaryOperation):  # equal precedence too: floats do not associate
        inner = source.code(value.operator).strip()
        return _PRECEDENCE.get(
            inner, _PRODUCT if inner in ("*", "/", "//", "%", "@") else 0
        ) <= _PRECEDENCE.get(symbol, _PRODUCT)
    return isinstance(value, _LOOSER_THAN_ANY) or (
        isinstance(value, cst.UnaryOperation) and isinstance(value.operator, cst.Not)
    )


def _is_container_item(source: Source, target: cst.BaseExpression, frame: Frame) -> bool:
    """An item of a tensor would still be written in place, and an index with a call would run twice."""
    if not isinstance(target, cst.Subscript) or any(
        isinstance(node, cst.Call) for node in source.walk(target)
    ):
        return False
    return f"{syntax.dotted(syntax.base(target))}[]" in (frame.holders or ()) and not any(
        isinstance(node, cst.Slice) for node in source.walk(target)
    )
