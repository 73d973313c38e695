"""`(a + b).backward()` becomes two calls, the first before the write that spoils `a`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

import libcst as cst

from depinplace_codemods.analysis import crossing, flow, ordering
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source


def split_backward(fault: Fault, project: Project) -> Iterator[Edit]:
    found, called = ordering.meeting(fault, project), ordering.backward_call(fault, project)
    if found is None or called is None or found.write > found.backward or called[0] is not found.source:
        return
    source, call = called
    total = ordering.loss_of(call)
    if total is None or call.args or not source.is_one_line(total):
        return
    summed = total
    if (name := syntax.dotted(total)) and (defined := flow.definition(source, call, name)):
        summed = defined[1]
    if not isinstance(summed, cst.BinaryOperation) or not isinstance(summed.operator, cst.Add):
        return
    later = found.block[found.write : found.backward]
    if crossing.may_jump(source, later) or crossing.may_touch_gradients(fault, source, later):
        return
    since = found.block[: found.backward]
    since = list(takewhile(lambda statement: not flow.binds(statement, name or ""), reversed(since)))
    if summed is not total and crossing.may_change(source, since, [total]):
        return  # another path has more terms
    zeroing = [s for s in later if "zero_grad" in ordering.calls_in(source, s)]
    for early, late in ((summed.left, summed.right), (summed.right, summed.left)):
        if crossing.may_change(source, later, [early]):
            continue
        rest = (
            source.replace_span(source.outer_start(total), source.outer_end(total), _operand(source, late))
            or ()
        )
        write = found.block[found.write]
        # Gradients have to be zeroed before the first of the two calls.
        moves = [source.move([statement], write, before=True) for statement in zeroing]
        for order, options in enumerate(("", "retain_graph=True")):
            code = f"{_operand(source, early)}.backward({options})"
            first = source.lines_after(zeroing[-1], code) if zeroing else source.lines_before(write, code)
            yield Edit(
                (*moves, first, *rest),
                f"backpropagate `{source.code(early)}` before the write",
                3.7 + order / 100,
                split_roots=((source.unit, source.start(call)[0]), (source.unit, 0)),
            )


def _operand(source: Source, node: cst.BaseExpression) -> str:
    code = source.code(node)
    return (
        code
        if node.lpar or isinstance(node, cst.Name | cst.Attribute | cst.Call | cst.Subscript)
        else f"({code})"
    )
