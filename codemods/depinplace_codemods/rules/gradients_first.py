"""Where optimizers share parameters, the second loss has its gradients taken before the first step."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis.training import cutting, limiting, ordering
from depinplace_codemods.analysis.training.effects import Action, total
from depinplace_codemods.analysis.training.holdings import overlap
from depinplace_codemods.analysis.training.limiting import Limit
from depinplace_codemods.analysis.training.ordering import Block
from depinplace_codemods.edits import Change, Edit, Obstacle
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project

_LONGEST_REPEATED = 40  # characters of a list that is spelled twice
_HOLDS = f"the loss is complete before the update, its gradients arrive where they did, and {cutting.HOLDS}"


def gradients_first(fault: Fault, project: Project) -> Iterator[Edit]:
    block, call = ordering.block_of(fault, project), ordering.backward_call(fault, project)
    loss = ordering.plain_loss(project, call) if call else None
    if block is None or call is None or loss is None or block.write > block.backward:
        return
    source, line = block.source, block.statements[block.backward]
    if project.source_of(call).statement_of(call) is not line or not ordering.is_update(fault, project):
        return
    limit = limiting.limit(project, block.facts, block.names, call, block.training.wanted)
    start = _earliest_place(block, fault, loss)
    if limit is None or start is None:
        return
    stem = syntax.last_name(syntax.dotted(loss) or "").replace("loss", "").strip("_")
    gradients = source.unused_name(f"{stem}_grads".lstrip("_"))
    parameter, gradient = source.unused_name("param"), source.unused_name("grad")
    listed, naming = limit.listed, []
    if len(listed) > _LONGEST_REPEATED:
        listed = source.unused_name(f"{stem}_params".lstrip("_"))
        naming = [f"{listed} = {limit.listed}"]
    arguments = f"{source.code(loss)}, {listed}, retain_graph=True, allow_unused=True"
    taking = f"{gradients} = torch.autograd.grad({arguments})"
    iterable = limit.iterable if not naming else listed
    indent = source.module.default_indent
    # `autograd.grad` may return one tensor for two parameters, or an expanded one, and clipping writes to `.grad`.
    copied = f"{gradient}.clone()"
    body = [f"{indent}{parameter}.grad = None if {gradient} is None else {copied}"]
    if not _is_cleared(block, limit):
        added = f"{copied} if {parameter}.grad is None else {parameter}.grad + {gradient}"
        body = [f"{indent}if {gradient} is not None:", f"{indent * 2}{parameter}.grad = {added}"]
    changes: tuple[Change, ...] = (
        *source.import_torch(),
        source.lines_before(block.statements[start], *naming, taking, origin=source.start(call)[0]),
        source.replace(call, f"for {parameter}, {gradient} in zip({iterable}, {gradients}):"),
        source.lines_after(line, *body),
    )
    description = f"take the gradients of `{source.brief(loss)}` before the update"
    obstacle = limit.obstacle or cutting.gradient_hook(project)
    obstacle = obstacle or _may_freeze(block, start, limit) or limit.may_be_empty
    yield Edit(changes, description, Rank.GRADIENTS_FIRST, _HOLDS, obstacle, limits_backward=True)


def _earliest_place(block: Block, fault: Fault, loss: cst.BaseExpression) -> int | None:
    """Above the backward pass of the first update, which may free the graph. None if the loss is not ready."""
    alike = ordering.blocks_alike(block, block.project).values()
    write = min([block.write, *(other.write for other in alike if other.backward == block.backward)])
    reading = block.effects_of(loss)
    start = block.backward
    while start > block.update_start(write) and block.effects[start - 1].commutes_with(reading):
        start -= 1
    return start if start <= write else None


def _may_freeze(block: Block, start: int, limit: Limit) -> Obstacle | None:
    """A backward pass leaves out what is frozen when it runs, and the gradients are now taken before that."""
    line = block.statements[block.backward]
    for event in total(block.effects[start : block.backward]).does(Action.EXPOSE):
        has_run = cutting.always_accompanies(block.project, event, line, block.source.branches_around(line))
        if not has_run and overlap(event.target.at_most, limit.parameters):
            return Obstacle(
                "this may freeze a parameter before the backward pass", block.project.site_of(event.node)
            )
    return None


def _is_cleared(block: Block, limit: Limit) -> bool:
    """Whether the gradients are sure to be None where the backward call stood, so that they may be assigned."""
    own_branches = block.source.branches_around(block.statements[block.backward])
    for event in reversed(total(block.effects[: block.backward]).events):
        covers_all = event.target.is_whole and limit.parameters <= event.target.parameters
        if event.action is Action.CLEAR and covers_all:
            return event.branches <= own_branches and isinstance(event.node, cst.Call) and not event.node.args
        if overlap(event.target.at_most, limit.parameters) and event.action is not Action.CLEAR:
            return False
    return False
