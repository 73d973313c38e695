"""Finds where an update and the backward pass that it spoils stand in one block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import libcst as cst

from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Statement

RECOMPUTE_NOTE = (
    "The textbook alternative is to run the forward pass again after the update. That changes the numbers: "
    "the gradients would then come from the updated weights."
)
_BACKWARDS = {"backward", "manual_backward"}


@dataclass(frozen=True)
class Meeting:
    source: Source
    block: Sequence[Statement]
    write: int  # indices into the block
    backward: int


def meeting(fault: Fault, project: Project) -> Meeting | None:
    if fault.backward is None:
        return None
    pairs = zip(reversed(fault.written), reversed(fault.backward.stack), strict=False)
    parting = next(((w.site, b.site) for w, b in pairs if w.site.span != b.site.span), None)
    if parting is None or parting[0].unit != parting[1].unit:
        return None
    source = project[parting[0].unit]
    writes, backwards = (
        [s for node in source.nodes_at(site)[:1] for s in source.statements_around(node)] for site in parting
    )
    for write in writes:
        block = source.block_of(write)
        backward = next((statement for statement in backwards if source.block_of(statement) is block), None)
        if backward is not None and backward is not write:
            return Meeting(source, block, block.index(write), block.index(backward))
    return None


def backward_call(fault: Fault, project: Project) -> tuple[Source, cst.Call] | None:
    for frame in fault.backward.stack[:1] if fault.backward else ():
        source = project[frame.site.unit]
        call = source.node_at(frame.site, cst.Call)
        if call is not None and syntax.callee(call) in _BACKWARDS:
            return source, call
    return None


def loss_of(call: cst.Call) -> cst.BaseExpression | None:
    """`loss` in `loss.backward()`, `self.manual_backward(loss)` and `torch.autograd.backward(loss)`."""
    owner = call.func.value if isinstance(call.func, cst.Attribute) else None
    if (
        call.args
        and not call.args[0].keyword
        and syntax.dotted(owner) in ("self", "torch.autograd", "accelerator", "fabric")
    ):
        return call.args[0].value
    return owner


def feeds_unreached_step(fault: Fault, project: Project) -> bool:
    """Whether a step that the run skipped may use this backward's gradients, which nothing has compared then."""
    backward = fault.backward
    for frame in backward.stack if backward else ():
        source = project[frame.site.unit]
        around = [s for node in source.nodes_at(frame.site)[:1] for s in source.statements_around(node)]
        later = (s for own in around for s in source.block_of(own)[source.block_of(own).index(own) + 1 :])
        for statement in takewhile(lambda s: not calls_in(source, s) & _BACKWARDS, later):  # noqa: B023
            calls = (node for node in source.walk(statement) if isinstance(node, cst.Call))
            steps = (
                call for call in calls if isinstance(statement, cst.If) and _looks_like_step(source, call)
            )
            if backward and any(
                (source.unit, source.start(call)[0]) not in backward.training.steps_run for call in steps
            ):
                return True
    return False


def _looks_like_step(source: Source, call: cst.Call) -> bool:
    spelling = source.code(call).lower()
    is_scheduler = any(word in spelling for word in ("sched", "decay", "warmup", "lr"))
    return syntax.callee(call) == "step" and not is_scheduler and (not call.args or "opt" in spelling)


def calls_in(source: Source, statement: cst.CSTNode) -> set[str]:
    return {syntax.callee(node) for node in source.walk(statement) if isinstance(node, cst.Call)}


def block_start(found: Meeting, index: int, floor: int) -> int:
    """Extends a backward statement upward over the `zero_grad` calls that go with it."""
    while index - 1 > floor and "zero_grad" in calls_in(found.source, found.block[index - 1]):
        index -= 1
    return index


def update_start(found: Meeting) -> int:
    """Where the zero_grad, backward and step that end in the write begin."""
    earlier = (i for i in range(found.write, -1, -1) if calls_in(found.source, found.block[i]) & _BACKWARDS)
    return block_start(found, next(earlier, found.write), -1)


def update_end(found: Meeting) -> int:
    """The step that follows the backward, past any clipping."""
    for index in range(found.backward, len(found.block)):
        calls = calls_in(found.source, found.block[index])
        if "step" in calls:
            return index
        if index > found.backward and not any("clip" in name or "unscale" in name for name in calls):
            break
    return found.backward
