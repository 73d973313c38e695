"""What statements do to variables, parameters and gradients, and whether two may change places."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import libcst as cst

from depinplace_codemods.analysis.training.holdings import (
    Holding,
    overlap,
)
from depinplace_codemods.facts.training import Parameters

BACKWARDS = ("backward", "manual_backward")


class Action(Enum):
    """What is done to gradients."""

    CLEAR = auto()
    ADD = auto()  # by a backward pass
    USE = auto()  # by a step, or by code that reads `.grad`
    EXPOSE = auto()  # to installed code
    QUERY = auto()  # by `autograd.grad`, which needs the graph and leaves `.grad` alone


@dataclass(frozen=True)
class Event:
    action: Action
    target: Holding
    node: cst.CSTNode
    branches: frozenset[cst.CSTNode]  # those that have to be taken for it to happen
    calls: tuple[cst.Call, ...] = ()  # that lead from the statement to the node
    optimizer: cst.BaseExpression | None = None  # of a step
    spelling: str = ""
    is_in_later_round: bool = False  # of a loop, or in a later call, than the code in question

    def clears_for(self, use: Event) -> bool:
        """Whether this is sure to have cleared all that a later event uses."""
        if self.action is not Action.CLEAR or not self.branches <= use.branches:
            return False
        is_same = bool(self.spelling) and self.spelling == use.spelling
        return is_same or (self.target.is_whole and use.target.at_most <= self.target.parameters)


@dataclass
class Effects:
    reads: set[int] = field(default_factory=set)  # the values of parameters
    writes: set[int] = field(default_factory=set)
    loads: set[str] = field(default_factory=set)  # variables, and attributes as `.name`
    stores: set[str] = field(default_factory=set)
    events: list[Event] = field(default_factory=list)
    draws: bool = False  # random numbers, or any other state that no name shows
    jumps: bool = False

    def __or__(self, other: Effects) -> Effects:
        return Effects(
            self.reads | other.reads,
            self.writes | other.writes,
            self.loads | other.loads,
            self.stores | other.stores,
            self.events + other.events,
            self.draws or other.draws,
            self.jumps or other.jumps,
        )

    def does(self, action: Action) -> list[Event]:
        return [event for event in self.events if event.action is action]

    @property
    def passes(self) -> list[Event]:
        return [*self.does(Action.ADD), *self.does(Action.QUERY)]

    def limited_to(self, parameters: Parameters) -> Effects:
        """As they are once the backward pass has `inputs=`."""
        limit = Holding(parameters=parameters)
        events = [
            replace(event, target=limit) if event.action is Action.ADD else event for event in self.events
        ]
        return replace(self, events=events)

    def commutes_with(self, other: Effects) -> bool:
        return self.commutes_but_for_gradients(other) and not self._shares_gradients(other)

    def commutes_but_for_gradients(self, other: Effects) -> bool:
        if self.jumps or other.jumps or (self.draws and other.draws):
            return False
        # A pass may free a graph that another one needs. The run shows that only for passes on one path.
        if any(own.branches != others.branches for own in self.passes for others in other.passes):
            return False
        return not self._disturbs(other) and not other._disturbs(self)

    def _disturbs(self, other: Effects) -> bool:
        if overlap(self.writes, other.reads | other.writes):
            return True
        return any(
            _is_same_place(stored, used) for stored in self.stores for used in other.loads | other.stores
        )

    def _shares_gradients(self, other: Effects) -> bool:
        for own in self.events:
            for others in other.events:
                is_order_free = own.action is others.action and own.action in (Action.ADD, Action.CLEAR)
                if not is_order_free and overlap(own.target.at_most, others.target.at_most):
                    return True
        return False


def _is_same_place(first: str, second: str) -> bool:
    return first == second or first.startswith(f"{second}[") or second.startswith(f"{first}[")


def total(effects: Iterable[Effects]) -> Effects:
    result = Effects()
    for each in effects:
        result |= each
    return result
