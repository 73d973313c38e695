"""An update and the backward pass that needs the old values change places, with their comments.

Moving a step down alone would add the later loss to its gradients, so that backward gets `inputs=`.
"""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import crossing, limiting, ordering
from depinplace_codemods.edits import Edit, Move
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project


def move_update(fault: Fault, project: Project) -> Iterator[Edit]:
    found = ordering.meeting(fault, project)
    if found is None or found.write > found.backward or not _is_an_update(fault, found):
        return
    source, block = found.source, found.block
    if crossing.may_jump(source, block[found.write : found.backward + 1]):
        return
    opening = ordering.block_start(found, found.backward, found.write)
    moves = _moves(fault, found, opening)
    calls = ordering.calls_in(source, block[found.write])
    uses_gradients = "step" in calls or ".grad" in source.code(block[found.write])
    does_everything = not uses_gradients and _is_one_helper(fault)
    what, note = "run the backward pass before the update", ordering.RECOMPUTE_NOTE
    limits = limiting.limits(fault, project)
    for order, move in enumerate(moves):
        rank = 3.2 + order / 100 + 0.3 * does_everything
        yield Edit((move,), what, rank + 0.15 * bool(uses_gradients and limits), note=note)
        for limit in limits:
            limited = f"{what}, and limit it to the parameters it is for"
            yield Edit(
                (move, limit), limited, rank + 0.1 * (not uses_gradients), note=note, limits_backward=True
            )
    start, end = ordering.update_start(found), ordering.update_end(found) + 1
    if not crossing.may_jump(source, block[start:end]) and _may_swap(fault, found, start, opening, end):
        whole = source.move(block[opening:end], block[start], before=True)
        yield Edit((whole,), "update the other network first", 3.3, note=note, limits_backward=True)


def _moves(fault: Fault, found: ordering.Meeting, opening: int) -> list[Move]:
    """The update goes down alone, or with all up to the backward pass, which may as well go up."""
    source, block, end = found.source, found.block, found.backward + 1
    own_end = _last_companion(found, opening) + 1
    moves = []
    if not crossing.may_use_update(fault, source, block[own_end:end]):
        moves.append(source.move(block[found.write : own_end], block[found.backward], before=False))
    if _may_swap(fault, found, found.write, opening, end):
        down = source.move(block[found.write : opening], block[found.backward], before=False)
        up = source.move(block[opening:end], block[found.write], before=True)
        is_shorter = opening == own_end and up.last - up.first < down.last - down.first
        moves = [up, *moves, down] if is_shorter else [*moves, down, up]
    return list(dict.fromkeys(moves))


def _may_swap(fault: Fault, found: ordering.Meeting, start: int, opening: int, end: int) -> bool:
    source, earlier, later = found.source, found.block[start:opening], found.block[opening:end]
    return not (
        crossing.may_use_update(fault, source, later)
        or crossing.may_touch_gradients(fault, source, found.block[found.write + 1 : opening])
        or crossing.may_change(source, earlier, later)
    )


def _is_an_update(fault: Fault, found: ordering.Meeting) -> bool:
    """The forward pass that holds both the save and the write cannot move below its own backward."""
    statement = found.block[found.write]
    lines = range(found.source.start(statement)[0], found.source.last_line(statement) + 1)
    return not any(frame.site.unit == found.source.unit and frame.site.line in lines for frame in fault.saved)


def _is_one_helper(fault: Fault) -> bool:
    """Whether the same helper does the backward and the step for both networks."""
    backward = fault.backward.stack if fault.backward else ()
    inner = [
        (stack[0].site.unit, stack[0].site.function) for stack in (fault.written, backward) if len(stack) > 1
    ]
    return len(inner) == 2 and inner[0] == inner[1] and fault.written[1].site.span != backward[1].site.span


def _last_companion(found: ordering.Meeting, limit: int) -> int:
    """A step takes along what follows it for the same optimizer: its scheduler, its zero_grad, a clip."""
    source, end = found.source, found.write
    mentioned = {
        syntax.dotted(node)
        for node in source.walk(found.block[end])
        if isinstance(node, cst.Attribute | cst.Name)
    }
    while end + 1 < found.backward:
        statement = found.block[end + 1]
        calls = [node for node in source.walk(statement) if isinstance(node, cst.Call)]
        owners = {syntax.dotted(syntax.subject(call)) for call in calls if syntax.callee(call) == "zero_grad"}
        is_scheduler = any("sched" in (syntax.dotted(call.func) or "").lower() for call in calls)
        writes = (
            end + 1 < limit
            and any(map(syntax.is_in_place, calls))
            and not isinstance(statement, cst.SimpleStatementLine)
        )
        if not (owners & (mentioned - {None}) or is_scheduler or writes):
            break
        end += 1
    return end
