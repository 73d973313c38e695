"""Recognises a loss that is a scaled sum of terms, which a loop collects one by one.

The gradient of such a loss is the same sum of the terms' gradients, so each can be taken as its term is made.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names.values import values
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Statement

_REDUCTIONS = ("sum", "mean")


class Sum(NamedTuple):
    start: Statement  # `total = 0` or `losses = []`
    terms: list[cst.BaseExpression]
    scaling: str  # what is done to the sum, as code that follows an operand: ` / tasks`


class _Scaled(NamedTuple):
    name: str
    scaling: str = ""
    is_list: bool = False


def sum_behind(project: Project, loss: cst.BaseExpression) -> Sum | None:
    """None unless every statement that can change the loss is one of the known forms."""
    source = project.source_of(loss)
    own = source.statement_of(loss)
    scaled = _scaled(project, loss)
    if own is None or scaled is None:
        return None
    block = source.block_of(own)
    terms: list[cst.BaseExpression] = []
    passed: list[Statement] = []
    for statement in reversed(block[: block.index(own)]):
        if scaled.name in flow.captured(source, source.scope(own)):
            return None
        if _starts(statement, scaled):
            return Sum(statement, terms, scaled.scaling) if terms else None
        if not terms and (inner := _rescaled(project, statement, scaled)):
            if any(_rebinds_a_factor(source, later, statement, scaled.name) for later in passed):
                return None
            scaled = inner._replace(scaling=inner.scaling + scaled.scaling)
        elif (added := _terms_in(source, statement, scaled)) is not None:
            terms = [*added, *terms]
        else:
            return None
        passed.append(statement)
    return None


def _rebinds_a_factor(source: Source, later: Statement, scaling: Statement, total: str) -> bool:
    """The scaling is repeated where the backward call stood, so its factors have to stay what they were."""
    stored = [node.value for node in source.find(later, cst.Name) if defined.is_target(source, node)]
    return not (flow.reads(source, scaling) - {total}).isdisjoint(stored)


def _starts(statement: Statement, scaled: _Scaled) -> bool:
    for target, value in syntax.bindings(statement):
        if syntax.dotted(target) == scaled.name:
            is_empty = isinstance(value, cst.List) and not value.elements
            return is_empty if scaled.is_list else _is_constant_tensor(value)
    return False


def _is_constant_tensor(value: cst.BaseExpression) -> bool:
    if isinstance(value, cst.Call) and syntax.dotted(value.func) in ("torch.zeros", "torch.tensor"):
        return syntax.keyword(value, "requires_grad") is None
    return isinstance(value, cst.BaseNumber)


def _rescaled(project: Project, statement: Statement, scaled: _Scaled) -> _Scaled | None:
    """`total /= tasks`, or `loss = torch.stack(losses).mean()`."""
    if scaled.is_list or not isinstance(statement, cst.SimpleStatementLine) or len(statement.body) != 1:
        return None
    match statement.body[0]:
        case cst.AugAssign(target=cst.Name(value=scaled.name)) as step if _is_number(project, step.value):
            return _times(project, _Scaled(scaled.name), step.operator, step.value)
        case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=scaled.name))], value=value):
            return _scaled(project, value)
    return None


def _scaled(project: Project, node: cst.BaseExpression) -> _Scaled | None:
    match node:
        case cst.Name(value=name):
            return _Scaled(name)
        case cst.BinaryOperation() if _is_number(project, node.right):
            return _times(project, _scaled(project, node.left), node.operator, node.right)
        case cst.BinaryOperation(operator=cst.Multiply()) if _is_number(project, node.left):
            return _times(project, _scaled(project, node.right), node.operator, node.left)
        case cst.Call(func=cst.Name(value="sum"), args=[cst.Arg(value=cst.Name(value=name), star="")]):
            return _Scaled(name, is_list=True)
        case cst.Call() if syntax.callee(node) in _REDUCTIONS and (name_ := _stacked(node)):
            return _Scaled(name_, f" / len({name_})" if syntax.callee(node) == "mean" else "", is_list=True)
    return None


def _stacked(reduction: cst.Call) -> str | None:
    """`losses` in `torch.stack(losses).mean()`."""
    stack = syntax.subject(reduction)
    if not isinstance(stack, cst.Call) or syntax.dotted(stack.func) != "torch.stack" or not stack.args:
        return None
    if any(argument.value is not stack for argument in reduction.args):
        return None
    listed = stack.args[0].value
    return listed.value if isinstance(listed, cst.Name) else None


def _times(
    project: Project, scaled: _Scaled | None, operator: cst.CSTNode, factor: cst.BaseExpression
) -> _Scaled | None:
    source = project.source_of(factor)
    symbol = source.code(operator).strip().removesuffix("=")
    if scaled is None or symbol not in ("*", "/") or not source.is_one_line(factor):
        return None
    spelled = source.code(factor) if isinstance(factor, cst.BaseNumber) else source.operand(factor)
    return scaled._replace(scaling=f"{scaled.scaling} {symbol} {spelled}")


def _is_number(project: Project, node: cst.BaseExpression) -> bool:
    """A literal, a length, or whatever the same function gives to `range`."""
    source = project.source_of(node)
    for call in source.find(source.scope(node), cst.Call):
        if syntax.dotted(call.func) == "range" and any(each.value.deep_equals(node) for each in call.args):
            return not source.find(node, cst.Call)
    for value in values(project, node):
        is_length = isinstance(value, cst.Call) and syntax.dotted(value.func) in ("len", "int", "float")
        if not is_length and not isinstance(value, cst.BaseNumber):
            return False
    return True


def _terms_in(source: Source, statement: Statement, scaled: _Scaled) -> Sequence[cst.BaseExpression] | None:
    """What a statement adds. None if it may do anything else to the sum than to look at its value."""
    terms = []
    accounted: set[cst.CSTNode] = set()
    for small in source.find(statement, cst.BaseSmallStatement):
        term = _term_of(small, scaled)
        if term is not None and scaled.name not in flow.reads(source, term):
            terms.append(term)
            accounted.update(source.walk(small))
    for name in source.find(statement, cst.Name):
        if name.value == scaled.name and name not in accounted and not _only_looks(source, name):
            return None
    return terms


def _term_of(statement: cst.BaseSmallStatement, scaled: _Scaled) -> cst.BaseExpression | None:
    match statement:
        case cst.Expr(value=cst.Call(args=[cst.Arg(value=term, star="")]) as call) if scaled.is_list:
            return term if syntax.dotted(call.func) == f"{scaled.name}.append" else None
        case cst.AugAssign(target=cst.Name(value=scaled.name), operator=cst.AddAssign()):
            return None if scaled.is_list else statement.value
        case cst.Assign(
            targets=[cst.AssignTarget(target=cst.Name(value=scaled.name))],
            value=cst.BinaryOperation(left=cst.Name(value=scaled.name), operator=cst.Add(), right=term),
        ):
            return None if scaled.is_list else term
    return None


def _only_looks(source: Source, name: cst.Name) -> bool:
    parent = source.parent(name)
    if isinstance(parent, cst.Attribute):
        return parent.attr is name or parent.attr.value == "item"
    call = source.parent(parent) if isinstance(parent, cst.Arg) else None
    is_inspected = isinstance(call, cst.Call) and syntax.dotted(call.func) in ("print", "len", "float")
    return is_inspected or isinstance(parent, cst.FormattedStringExpression)
