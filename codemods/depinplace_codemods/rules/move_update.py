"""A backward pass comes up above the update that spoils it. The update keeps all that follows it.

The pass brings along the statements that it depends on. Where it would add to the gradients of the update, it
gets `inputs=`. Where that is not proved, the two whole updates change places.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeGuard

import libcst as cst

from depinplace_codemods.analysis.training import cutting, limiting, optimizers, ordering
from depinplace_codemods.analysis.training.effects import Action, Effects, total
from depinplace_codemods.analysis.training.holdings import overlap
from depinplace_codemods.analysis.training.limiting import Limit
from depinplace_codemods.analysis.training.ordering import Block
from depinplace_codemods.edits import Change, Edit, Insert, Obstacle
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.training import Parameters, Role
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Statement

_HOLDS = "the statements that change places share no variable, parameter or gradient on any path"
_HOLDS_LIMITED = f"{_HOLDS}, and {cutting.HOLDS}"
_HOLDS_SWAPPED = "each update clears its own gradients first, and reads nothing that the other one writes"


def move_update(fault: Fault, project: Project) -> Iterator[Edit]:
    block = ordering.block_of(fault, project)
    if block is None or block.write > block.backward or not ordering.is_update(fault, project):
        return
    alike = ordering.blocks_alike(block, project) | {fault: block}
    # One edit for all the faults of the block comes first, as separate moves would cross each other.
    same_pass = {other: each for other, each in alike.items() if each.backward == block.backward}
    for faults in (alike, same_pass):
        first_write = min(each.write for each in faults.values())
        passes = {each.backward: each.training.wanted for each in faults.values()}
        for is_limited in (False, True):
            yield from _BackwardFirst(replace(block, write=first_write), passes, is_limited).edits()
    yield from _swaps(replace(block, write=min(each.write for each in same_pass.values())))


class _BackwardFirst:
    def __init__(self, block: Block, passes: dict[int, Parameters], is_limited: bool) -> None:
        self._block, self._passes, self._is_limited = block, passes, is_limited
        self._source = block.source
        self._limits: dict[cst.Call, Limit] = {}
        self._obstacle = optimizers.may_share(block.project, block.training, block.names)

    def edits(self) -> Iterator[Edit]:
        block = self._block
        last = block.statements[max(self._passes)]
        changes = self._whole_statements()
        if changes is None and len(self._passes) == 1 and _is_plain_if(last):
            changes = self._out_of_branch(last)
        if changes is None or (self._is_limited and not self._limits):
            return
        description = "run the backward pass before the update"
        for call, limit in self._limits.items():
            changes += (limit.added_to(block.project, call),)
            self._obstacle = self._obstacle or limit.obstacle
        if self._limits:
            description += ", and limit it to the parameters it is for"
        holds = _HOLDS_LIMITED if self._limits else _HOLDS
        yield Edit(
            changes,
            description,
            Rank.BACKWARD_FIRST,
            holds,
            self._obstacle,
            limits_backward=bool(self._limits),
        )

    def _moving(self, statement: Statement, wanted: Parameters | None) -> Effects:
        """The effects of a statement that moves, with its backward pass limited."""
        block = self._block
        effects = block.effects_of(statement)
        passes = effects.does(Action.ADD)
        if not self._is_limited or len(passes) != 1:
            return effects
        call = passes[0].node
        if not isinstance(call, cst.Call) or statement not in block.project.source_of(call).ancestors(call):
            return effects
        limit = limiting.limit(block.project, block.facts, block.names, call, wanted)
        if limit is None:
            return effects
        self._limits[call] = limit
        return effects.limited_to(limit.parameters)

    def _slice(self, end: int, carried: Effects) -> tuple[list[int], Effects] | None:
        """The statements between the write and `end` that have to come along. None if an update is among them."""
        block = self._block
        moved: list[int] = []
        for index in range(end, block.write, -1):
            effects = block.effects[index]
            if index not in self._passes and effects.commutes_with(carried):
                continue
            if effects.writes or effects.jumps or effects.does(Action.USE):
                return None
            carried = self._moving(block.statements[index], self._passes.get(index)) | carried
            moved.append(index)
        return moved, carried

    def _whole_statements(self) -> tuple[Change, ...] | None:
        block = self._block
        found = self._slice(max(self._passes), Effects())
        if found is None:
            return None
        moved, carried = found
        crossed = total(block.effects[block.write : max(self._passes)])
        self._obstacle = self._obstacle or _optional_read(block, crossed, carried)
        write = block.statements[block.write]
        if block.effects[block.write].commutes_with(carried):
            return ordering.brought_up(self._source, block.statements, moved, block.write)
        if _is_plain_if(write) and len(moved) == max(moved) - block.write:
            return self._into_branch(write, carried, block.statements[max(moved)])
        return None

    def _into_branch(self, branch: cst.If, carried: Effects, last: Statement) -> tuple[Change, ...] | None:
        """The update is the end of an `if`. It goes down, under the same condition."""
        block, source = self._block, self._source
        body = source.block_of(branch.body.body[0])
        effects = [block.effects_of(statement) for statement in body]
        split = len(body)
        while split and effects[split - 1].commutes_with(carried):
            split -= 1
        updates = [index for index in range(split, len(body)) if effects[index].writes]
        if not updates or not _is_steady(block, branch, total(effects[: updates[0]]) | carried):
            return None
        header = Insert(source.unit, source.last_line(last), False, _header(source, branch))
        return header, source.move(body[updates[0] :], last, before=False)

    def _out_of_branch(self, branch: cst.If) -> tuple[Change, ...] | None:
        """The backward pass opens an `if`. It goes up, under the same condition."""
        block, source = self._block, self._source
        self._limits.clear()
        body = source.block_of(branch.body.body[0])
        passes = [
            index for index, statement in enumerate(body) if block.effects_of(statement).does(Action.ADD)
        ]
        if not passes or passes[0] == len(body) - 1:
            return None
        head = body[: passes[0] + 1]
        carried = total(self._moving(statement, block.training.wanted) for statement in head)
        crossed = total(block.effects[block.write : max(self._passes)])
        if not crossed.commutes_with(carried) or not _is_steady(block, branch, crossed | carried):
            return None
        self._obstacle = self._obstacle or _optional_read(block, crossed, carried)
        write = block.statements[block.write]
        header = Insert(source.unit, source.first_line(write), True, _header(source, branch))
        return header, source.move(head, write, before=True)


def _optional_read(block: Block, stepping: Effects, reading: Effects) -> Obstacle | None:
    """Where an option makes a step write more than it did in the run, and the statements that cross it read that."""
    read_names = {syntax.last_name(place.partition("[")[0]) for place in reading.loads}
    for optimizer in block.names.values():
        if optimizer.role is not Role.OPTIMIZER or not overlap(optimizer.parameters, stepping.writes):
            continue
        for part, parameters in optimizers.optional_parts(
            block.project, block.training, block.names, optimizer
        ):
            name = syntax.last_name(syntax.dotted(part) or "")
            if name in read_names or overlap(parameters, reading.reads):
                reason = f"an option may have `{name}` stepped before it is read"
                return Obstacle(reason, block.project.site_of(part))
    return None


def _is_plain_if(statement: Statement) -> TypeGuard[cst.If]:
    if not isinstance(statement, cst.If):
        return False
    return not statement.orelse and isinstance(statement.body, cst.IndentedBlock)


def _header(source: Source, branch: cst.If) -> tuple[str, ...]:
    return tuple(source.lines[source.start(branch)[0] - 1 : source.outer_end(branch.test)[0]])


def _is_steady(block: Block, branch: cst.If, between: Effects) -> bool:
    """Whether a condition has the same value when it is asked again."""
    test = block.effects_of(branch.test)
    return not (test.draws or test.stores or test.writes) and test.commutes_with(between)


def _swaps(block: Block) -> Iterator[Edit]:
    start, end = block.update_start(block.write), block.update_end()
    moved = list(range(block.backward, end + 1))
    later = total(block.effects[block.backward : end + 1])
    earlier = Effects()
    for index in range(block.backward - 1, start - 1, -1):
        effects = block.effects[index]
        prepares = any(clear.clears_for(use) for clear in effects.events for use in later.events)
        is_own = prepares and not effects.does(Action.USE) and not effects.does(Action.ADD)
        if effects.commutes_but_for_gradients(later) and not is_own:
            earlier = effects | earlier
        elif effects.writes or effects.jumps or index == block.write:
            return
        else:
            moved.append(index)
            later = effects | later
    if (start in moved and not earlier.events) or not later.does(Action.USE):
        return
    while start in moved:
        moved.remove(start)
        start += 1
    changes = ordering.brought_up(block.source, block.statements, moved, start)
    obstacle = optimizers.may_share(block.project, block.training, block.names)
    obstacle = obstacle or _optional_read(block, earlier, later) or _optional_read(block, later, earlier)
    obstacle = obstacle or _swap_obstacle(block, earlier, later)
    edit = Edit(
        changes,
        "update the other network first",
        Rank.SWAP_UPDATES,
        _HOLDS_SWAPPED,
        obstacle,
        limits_backward=True,
    )
    yield edit
    # The pass that used to come last may free a graph that the two losses share.
    call = later.does(Action.ADD)[-1].node if later.does(Action.ADD) else None
    if isinstance(call, cst.Call) and (keep := ordering.keeping_graph(block.project, call)):
        yield replace(edit, changes=(*changes, keep))


def _swap_obstacle(block: Block, earlier: Effects, later: Effects) -> Obstacle | None:
    """Each pass may leave gradients in the other's parameters. That is harmless if they are cleared before use."""
    for effects in (earlier, later):
        if use := ordering.uncleared_use(effects.events):
            return Obstacle("this may use gradients from the other loss", block.project.site_of(use.node))
    stepped = {key for use in (earlier | later).does(Action.USE) for key in use.target.at_most}
    for effects, other in ((earlier, later), (later, earlier)):
        for clear in effects.does(Action.CLEAR):
            if other.does(Action.ADD) and not clear.target.at_most <= stepped:
                reason = "this may clear gradients that another step wants"
                return Obstacle(reason, block.project.site_of(clear.node))
    last_use = later.does(Action.USE)[-1]
    end = last_use.calls[0] if last_use.calls else last_use.node
    for use in cutting.uses_of_leftovers(block.project, block.facts, block.names, end):
        if overlap(use.target.at_most, stepped):
            reason = "this may use the gradients that the updates leave behind"
            return Obstacle(reason, block.project.site_of(use.node))
    return None
