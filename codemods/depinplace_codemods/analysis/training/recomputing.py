"""Finds the statements that made some tensors, so that they can be run again or later."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.training.effect_reader import effects_of
from depinplace_codemods.analysis.training.effects import Effects
from depinplace_codemods.edits import Change
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Statement


def place_of(name: str) -> str:
    """A dotted name as `Effects` lists it."""
    return f".{syntax.last_name(name)}" if "." in name else name


def effects(project: Project, statement: cst.CSTNode) -> Effects:
    """With no names from the run, as only variables matter here."""
    found = effects_of(project, {}, statement)
    found.loads = {place.partition("[")[0] for place in found.loads}
    found.stores = {place.partition("[")[0] for place in found.stores}
    return found


def trains(source: Source, statement: cst.CSTNode) -> bool:
    return any(
        syntax.callee(call) in ("backward", "manual_backward", "step")
        for call in source.find(statement, cst.Call)
    )


def draws(source: Source, statement: cst.CSTNode) -> bool:
    """Whether a statement asks for random numbers itself, and so gives other values each time."""
    return any(syntax.callee(call) in operations.RANDOM for call in source.find(statement, cst.Call))


def forward_pass(
    project: Project, before: Iterable[Statement], names: Collection[str], with_graph: Collection[str]
) -> list[Statement] | None:
    """Of the statements `before`, nearest first, those that make the tensors and all that has a graph behind them.

    None if running them again would not give the same: their inputs have changed, or come from an earlier round.
    """
    search = _Search(project, set(map(place_of, names)), set(map(place_of, with_graph)))
    if not search.through(before) or search.needed:
        return None
    return search.found[::-1]


class _Search:
    def __init__(self, project: Project, needed: set[str], with_graph: set[str]) -> None:
        self._project, self._with_graph = project, with_graph
        self._changed: set[str] = set()  # by the statements that are not repeated
        self.needed = needed
        self.found: list[Statement] = []

    def through(self, statements: Iterable[Statement]) -> bool:
        return all(not self.needed or self._take(statement) for statement in statements)

    def _take(self, statement: Statement) -> bool:
        source = self._project.source_of(statement)
        does = effects(self._project, statement)
        made = does.stores & self.needed
        if not made:
            self._changed |= does.stores
            return True
        if isinstance(statement, cst.For | cst.While | cst.With) and trains(source, statement):
            # What an earlier loop leaves behind is from its last round.
            return isinstance(statement.body, cst.IndentedBlock) and self.through(
                reversed(source.block_of(statement.body.body[0]))
            )
        if does.jumps or trains(source, statement) or (does.loads - self._with_graph) & self._changed:
            return False
        self.found.append(statement)
        self.needed -= {place for place in made if _binds(statement, place)}
        self.needed |= (does.loads & self._with_graph) - _made_within(source, statement, does.loads)
        return True


def _binds(statement: cst.CSTNode, place: str) -> bool:
    if isinstance(statement, cst.With):
        return any(_binds(inner, place) for inner in statement.body.body)
    if isinstance(statement, cst.If | cst.Else):
        in_body = any(_binds(inner, place) for inner in statement.body.body)
        return in_body and (
            isinstance(statement, cst.Else)
            or (statement.orelse is not None and _binds(statement.orelse, place))
        )
    return any(place_of(syntax.dotted(target) or "") == place for target, _ in syntax.bindings(statement))


def _made_within(source: Source, statement: Statement, places: set[str]) -> set[str]:
    """The variables that a compound statement binds before it reads them."""
    return {
        place for place in places if "." not in place and not flow.first_reader(source, [statement], place)
    }


def repeated(source: Source, statements: Sequence[Statement]) -> list[str]:
    return [line for statement in statements for line in source.lines_of(statement)]


def moved(
    source: Source, statements: Sequence[Statement], beside: Statement, before: bool
) -> tuple[Change, ...]:
    changes: list[Change] = []
    for statement in statements:
        changes.append(source.move([statement], beside, before))
        if source.indent_of(statement) != source.indent_of(beside):
            changes += source.reindent([statement], source.indent_of(statement), source.indent_of(beside))
    return tuple(changes)


def can_move(project: Project, statements: Sequence[Statement], crossed: Iterable[cst.CSTNode]) -> bool:
    """Whether none of the statements `crossed` reads what these make."""
    made = set().union(*(effects(project, statement).stores for statement in statements))
    others = [statement for statement in crossed if statement not in statements]
    return all(made.isdisjoint(effects(project, statement).loads) for statement in others)
