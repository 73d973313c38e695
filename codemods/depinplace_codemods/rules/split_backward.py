"""`(a + b).backward()` becomes two calls, the first before the write that spoils `a`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from depinplace_codemods.analysis.training import cutting, ordering
from depinplace_codemods.analysis.training.effects import Action, total
from depinplace_codemods.analysis.training.ordering import Block
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project

_HOLDS = "the loss is this sum on every path, and nothing between the two calls touches a gradient"


def split_backward(fault: Fault, project: Project) -> Iterator[Edit]:
    block, call = ordering.block_of(fault, project), ordering.backward_call(fault, project)
    loss = ordering.plain_loss(project, call) if call else None
    if block is None or call is None or loss is None or call.args or block.write > block.backward:
        return
    source = block.source
    if project.source_of(call).statement_of(call) is not block.statements[block.backward]:
        return
    found = _sum(block, loss)
    between = range(block.write, block.backward)
    clearing = [index for index in between if block.effects[index].events]
    if found is None or not _can_clear_first(block, clearing):
        return
    summed, summed_at = found
    for early, late in ((summed.left, summed.right), (summed.right, summed.left)):
        is_ready = block.effects_of(early).commutes_with(total(block.effects[block.write : block.backward]))
        is_steady = block.effects_of(late).commutes_with(total(block.effects[summed_at + 1 : block.backward]))
        if not is_ready or not is_steady or source.find(summed, cst.Call):
            continue
        rest = source.replace_span(source.outer_start(loss), source.outer_end(loss), source.operand(late))
        write = block.statements[block.write]
        moves = [source.move([block.statements[index]], write, before=True) for index in clearing]
        for options in ("", "retain_graph=True"):
            code = f"{source.operand(early)}.backward({options})"
            if clearing:
                first = source.lines_after(block.statements[clearing[-1]], code)
            else:
                first = source.lines_before(write, code)
            yield Edit(
                (*moves, first, *(rest or ())),
                f"backpropagate `{source.code(early)}` before the write",
                Rank.SPLIT_BACKWARD,
                _HOLDS,
                cutting.gradient_hook(project),
                split_roots=((source.unit, source.start(call)[0]), (source.unit, 0)),
            )


def _sum(block: Block, loss: cst.BaseExpression) -> tuple[cst.BinaryOperation, int] | None:
    """The sum that the loss is, and the statement in which it stands."""
    summed, index = loss, block.backward
    if isinstance(loss, cst.Name):
        storing = [each for each in range(block.backward) if loss.value in block.effects[each].stores]
        pairs = syntax.bindings(block.statements[storing[-1]]) if storing else []
        if len(pairs) != 1:
            return None
        summed, index = pairs[0][1], storing[-1]
    is_sum = isinstance(summed, cst.BinaryOperation) and isinstance(summed.operator, cst.Add)
    return (summed, index) if isinstance(summed, cst.BinaryOperation) and is_sum else None


def _can_clear_first(block: Block, clearing: Sequence[int]) -> bool:
    """Gradients have to be cleared before the first of the two calls, so those statements move up."""
    for index in clearing:
        effects = block.effects[index]
        crossed = total(block.effects[block.write : index])
        if len(effects.does(Action.CLEAR)) < len(effects.events) or not effects.commutes_with(crossed):
            return False
    return True
