"""How long a run may last, where it was cut short, and how far a process got."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from depinplace_codemods.facts.places import Line, Unit


class Budget(NamedTuple):
    """It is spent when either limit is reached."""

    seconds: float
    passes: int  # backward passes

    def halved(self) -> Budget:
        return Budget(self.seconds / 2, self.passes // 2)


class BackwardCall(NamedTuple):
    test: str  # the current test of pytest
    stack: tuple[Line, ...]  # in the source before any edit


class Action(Enum):
    STOP = auto()  # at the end of the iteration: end the program, or only its test or its cell
    CUT = auto()  # at the end of the iteration: leave the loop, and go on
    STOP_AFTER_LOOP = auto()


class Order(NamedTuple):
    action: Action
    loop: int  # among the loops around the backward call, from the innermost


@dataclass
class Extent:
    backwards: int = 0
    steps: int = 0
    # What was ordered after the nth pass of a call. Later runs do the same, whatever their clock says.
    stops: dict[tuple[BackwardCall, int], list[Order]] = field(default_factory=dict)
    loader_cuts: set[int] = field(default_factory=set)  # the requests for a batch that ended an epoch early
    was_stopped: bool = False  # a cut alone lets the program reach its end
    failed_in_cut_loop: bool = False  # an exception ended the training that a cut had shortened
    # Whether each line ran. Updates are among them.
    in_place_lines: dict[Line, bool] = field(default_factory=dict)
    units: set[Unit] = field(default_factory=set)  # the user's files and cells that have run
    updates: set[Line] = field(default_factory=set)  # the backward passes and optimizer steps in the source
    awaited: set[Line] = field(default_factory=set)  # the updates that only a longer run may reach
    calls_ahead: set[Line] = field(default_factory=set)  # further calls of training code, after the last stop

    @property
    def was_cut(self) -> bool:
        return any(order.action is Action.CUT for orders in self.stops.values() for order in orders)
