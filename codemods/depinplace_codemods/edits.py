"""What a rule returns: an edit, made of changes to lines of text."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from depinplace_codemods.facts.places import Site, Unit
from depinplace_codemods.ranks import Rank


class Splice(NamedTuple):
    """Replaces characters within one line. `order` sorts the insertions at one column."""

    unit: Unit
    line: int
    start: int
    end: int
    text: str
    order: tuple[int, ...] = ()
    separator: str = ""  # goes in front of it, if another insertion at the same column comes first


class Insert(NamedTuple):
    """New lines beside an old one. They count as line `origin`, or as no line of the original."""

    unit: Unit
    line: int
    before: bool
    lines: tuple[str, ...]
    origin: int = 0


class Move(NamedTuple):
    """Puts lines `first` to `last` beside another line. With `line` 0, deletes them."""

    unit: Unit
    first: int
    last: int
    line: int
    before: bool = False


Change = Splice | Insert | Move


class Obstacle(NamedTuple):
    """Why an edit may be wrong on a path that the run did not take."""

    reason: str
    site: Site | None = None
    is_reader: bool = False  # the site reads what the write wrote


@dataclass(frozen=True)
class Edit:
    """One candidate repair. Edits are equal if they change the same text."""

    changes: tuple[Change, ...]
    description: str = field(compare=False)
    rank: Rank = field(compare=False)
    holds: str = field(default="", compare=False)  # the argument that carries it beyond the run
    obstacle: Obstacle | None = field(default=None, compare=False)  # where that argument fails
    loops: int = field(default=0, compare=False)  # around a copy: one outside a loop is made once
    rule: str = field(default="", compare=False)
    note: str = field(default="", compare=False)
    safe: bool = field(default=True, compare=False)
    keeps_first_step: bool = field(default=True, compare=False)  # of an unsafe edit
    keeps_first_loss: bool = field(default=True, compare=False)  # of an unsafe edit
    limits_backward: bool = field(default=False, compare=False)
    split_roots: tuple[tuple[Unit, int], ...] = field(default=(), compare=False)
    shields: tuple[Unit, range] | None = field(default=None, compare=False)  # later writes there hit the copy


def _lands_in(move: Move, other: Move) -> bool:
    return other.first <= move.line <= other.last


def clash(first: Change, second: Change) -> bool:
    if first.unit != second.unit or first == second:
        return False
    if isinstance(first, Splice) and isinstance(second, Splice):
        return first.line == second.line and first.start < second.end and second.start < first.end
    if isinstance(first, Move) and isinstance(second, Move):
        overlap = first.first <= second.last and second.first <= first.last
        return overlap or _lands_in(first, second) or _lands_in(second, first)
    return False
