"""Finds where an update and the backward pass that it spoils stand in one block, and rearranges that block."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import libcst as cst

from depinplace_codemods.analysis.training.effect_reader import effects_of
from depinplace_codemods.analysis.training.effects import BACKWARDS, Action, Effects, Event
from depinplace_codemods.analysis.training.holdings import overlap
from depinplace_codemods.edits import Change, Insert, Move
from depinplace_codemods.facts.faults import Backward, Fault
from depinplace_codemods.facts.places import Site
from depinplace_codemods.facts.training import Names, Training
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Statement


@dataclass(frozen=True)
class Block:
    """The statements among which one holds the write and another the backward pass."""

    project: Project
    source: Source
    statements: Sequence[Statement]
    write: int  # indices into the statements
    backward: int
    facts: Backward
    names: Names

    @property
    def training(self) -> Training:
        return self.facts.training

    def effects_of(self, node: cst.CSTNode) -> Effects:
        return effects_of(self.project, self.names, node)

    @cached_property
    def effects(self) -> list[Effects]:
        return [self.effects_of(statement) for statement in self.statements]

    def update_start(self, write: int) -> int:
        """Where the gradients are cleared that the statement at `write` uses. Else its own backward pass."""
        uses = self.effects[write].does(Action.USE)
        start = write
        for index in range(write, -1, -1):
            events = self.effects[index].events
            if any(clear.clears_for(use) for clear in events for use in uses):
                return index
            if start == write and self.effects[index].does(Action.ADD):
                start = index
        return start

    def update_end(self) -> int:
        """The last statement that uses the gradients of the backward pass."""
        end = self.backward
        for index in range(self.backward + 1, len(self.statements)):
            effects = self.effects[index]
            if effects.does(Action.ADD):
                break
            if any(overlap(use.target.at_most, self.training.wanted) for use in effects.does(Action.USE)):
                end = index
        return end


def block_of(fault: Fault, project: Project) -> Block | None:
    if fault.backward is None or not fault.backward.training.names:
        return None
    stack = fault.backward.stack
    for outward, (write, backward) in enumerate(
        zip(reversed(fault.written), reversed(stack), strict=False), 1
    ):
        if write.site.span != backward.site.span:
            training = fault.backward.training
            names = training.names[-outward] if outward <= len(training.names) else {}
            return _common_block(project, write.site, backward.site, fault.backward, names)
    return None


def _common_block(
    project: Project, write: Site, backward: Site, facts: Backward, names: Names
) -> Block | None:
    source = project[write.unit]
    write_node, backward_node = source.first_node_at(write), source.first_node_at(backward)
    if write.unit != backward.unit or write_node is None or backward_node is None:
        return None
    for writing in source.statements_around(write_node):
        statements = source.block_of(writing)
        for passing in source.statements_around(backward_node):
            if source.block_of(passing) is statements and passing is not writing:
                indices = statements.index(writing), statements.index(passing)
                return Block(project, source, statements, *indices, facts, names)
    return None


def blocks_alike(block: Block, project: Project) -> dict[Fault, Block]:
    """All the faults whose update comes before their backward pass in this block."""
    found = {}
    for fault in project.faults:
        other = block_of(fault, project) if is_update(fault, project) else None
        if other and other.statements is block.statements and other.write < other.backward:
            found[fault] = other
    return found


def is_update(fault: Fault, project: Project) -> bool:
    """A forward pass that holds both the save and the write is none: it cannot follow its own backward."""
    block = block_of(fault, project)
    if block is None or fault.write is None or fault.write.operation == "backward":
        return False
    lines = block.source.line_range(block.statements[block.write])
    here = [frame.site for frame in fault.written if frame.site.unit == block.source.unit]
    calls = {site.span for site in here if site.line in lines}
    return calls.isdisjoint(frame.site.span for frame in fault.saved)


def backward_call(fault: Fault, project: Project) -> cst.Call | None:
    return call_at(project, fault.backward.stack[0].site) if fault.backward and fault.backward.stack else None


def call_at(project: Project, site: Site) -> cst.Call | None:
    call = project[site.unit].node_at(site, cst.Call)
    return call if call is not None and syntax.callee(call) in BACKWARDS else None


def plain_loss(project: Project, call: cst.Call) -> cst.BaseExpression | None:
    """`loss`, if the statement is `loss.backward()` on a line of its own."""
    source = project.source_of(call)
    line = source.statement_of(call)
    is_alone = isinstance(line, cst.SimpleStatementLine) and list(line.body) == [source.parent(call)]
    has_only_flags = all(syntax.dotted(argument.keyword) == "retain_graph" for argument in call.args)
    if is_alone and has_only_flags and source.is_one_line(call) and syntax.callee(call) == "backward":
        return syntax.receiver(call)
    return None


def keeping_graph(project: Project, call: cst.Call) -> Change | None:
    """Gives a backward call `retain_graph=True`. None if it has that, or leaves it to a variable."""
    source = project.source_of(call)
    flag = syntax.keyword(call, "retain_graph")
    if flag is None:
        return source.add_argument(call, "retain_graph=True")
    return source.replace(flag.value, "True") if syntax.dotted(flag.value) in ("False", "None") else None


def uncleared_use(events: Sequence[Event]) -> Event | None:
    """The first use of gradients that may have been there before these events."""
    for index, use in enumerate(events):
        if use.action in (Action.USE, Action.EXPOSE) and not any(
            each.clears_for(use) for each in events[:index]
        ):
            return use
    return None


def brought_up(
    source: Source, statements: Sequence[Statement], moved: Collection[int], start: int
) -> tuple[Change, ...]:
    """Puts the statements at `moved` before the one at `start`. Or, if that is shorter, the others after them."""
    end = max(moved)
    runs: dict[bool, list[list[Statement]]] = {True: [], False: []}
    for is_moved, indices in groupby(range(start, end + 1), key=moved.__contains__):
        runs[is_moved].append([statements[index] for index in indices])
    up = [source.move(run, statements[start], before=True) for run in runs[True]]
    down = [source.move(run, statements[end], before=False) for run in runs[False]]
    moves = up if _length(up) < _length(down) else down
    if len(up) == len(down) == 1 and min(moved) + len(moved) == end + 1:
        return *moves, *_blank_line_between(source, statements[start], runs[True][0])
    return tuple(moves)


def _length(moves: Sequence[Move]) -> int:
    return sum(move.last - move.first + 1 for move in moves)


def _blank_line_between(source: Source, first: Statement, second: Sequence[Statement]) -> tuple[Change, ...]:
    """Where two paragraphs change places, the blank line stays between them."""
    blank = source.first_line(second[0]) - 1
    above = source.first_line(first) - 1
    is_paragraph = above == 0 or not source.lines[above - 1].strip() or source.block_of(first)[0] is first
    if source.lines[blank - 1].strip() or not is_paragraph:
        return ()
    return Move(source.unit, blank, blank, 0), Insert(source.unit, source.last_line(second[-1]), False, ("",))
