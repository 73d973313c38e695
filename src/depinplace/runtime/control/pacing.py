"""Decides, after each backward pass of a run that looks for faults, whether to go on, cut a loop or stop.

Until a fault is found the run has its plan's budget. From then on a few more iterations do, as every trial of a
repair has to repeat them. A loop whose path may change gets more, and an update that has yet to run gets a small
budget of its own.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from depinplace.protocol.control import Action, BackwardCall, Budget, Extent, Order
from depinplace.protocol.run import Plan
from depinplace.runtime.control.breadth import Breadth, Round, Situation
from depinplace.runtime.control.iterations import LEAST_ITERATIONS, Iterations

_AFTER_A_FAULT = Budget(seconds=10.0, passes=4000)


class Outlook(NamedTuple):
    is_incomplete: bool  # a stop would leave some training unchecked
    rewards_waiting: bool  # the present loops hold an update that has yet to run, or a threshold
    may_train_later: bool  # after them
    may_change_path: bool  # in a later iteration


class Moment(NamedTuple):
    """The end of a backward pass. What is slow to find out is only asked for when it is needed."""

    call: BackwardCall
    loops: Sequence[Hashable]  # from the innermost
    has_fault: bool
    is_distributed: bool
    others_follow: bool  # a stop ends only this test or cell
    iterations: Callable[[], list[int | None]]
    outlook: Callable[[], Outlook]


class _Start(NamedTuple):
    time: float
    passes: int


class Pacing:
    def __init__(self, plan: Plan, extent: Extent, iterations: Iterations) -> None:
        self._plan, self._extent, self._iterations = plan, extent, iterations
        self._breadth = Breadth()
        self._budget = plan.budget
        self._began: _Start | None = None  # of the present budget
        self._knows_fault = False

    def decide(self, moment: Moment) -> list[Order]:
        iterations, call = self._iterations, moment.call
        if iterations.is_auxiliary(call):
            return []
        loop = 0
        if iterations.agents(call) > 1:  # the innermost loop is the one over the agents
            loop = 1
        stop = [Order(Action.STOP, loop)]
        if self._plan.steps:
            return stop if iterations.has_made(call, self._plan.steps) else []
        if self._budget is None:
            return []
        if moment.has_fault and not self._knows_fault:
            self._knows_fault = True
            self._budget, self._began = _AFTER_A_FAULT, None
            self._breadth.restart()
        spent = self._spent()
        if self._is_over(moment, spent) and self._has_had_enough(moment):
            return stop
        if moment.loops and self._breadth.is_due_soon(moment.loops, spent):
            return self._spread(moment, spent)
        return []

    def note_cut(self, loops: Sequence[Hashable], index: int) -> None:
        self._breadth.note_cut(loops, index, self._spent(), self._extent.steps)

    def _spent(self) -> float:
        assert self._budget
        if self._began is None:
            self._began = _Start(time.monotonic(), self._extent.backwards - 1)
        seconds = time.monotonic() - self._began.time
        passes = self._extent.backwards - self._began.passes
        return min(max(seconds / self._budget.seconds, passes / self._budget.passes), 1.0)

    def _has_had_enough(self, moment: Moment) -> bool:
        if not self._iterations.has_had_least(moment.call, moment.is_distributed):
            return False
        if moment.is_distributed or self._iterations.has_had_ample(moment.call):
            return True
        return len(moment.loops) == 1 and not moment.outlook().may_change_path

    def _is_over(self, moment: Moment, spent: float) -> bool:
        if not self._knows_fault:
            return spent >= 1
        assert self._began
        passes_since_fault = self._extent.backwards - self._began.passes
        if passes_since_fault < LEAST_ITERATIONS:  # a late fault gets to recur as well
            return False
        return spent >= 1 or not moment.outlook().is_incomplete

    def _spread(self, moment: Moment, spent: float) -> list[Order]:
        outlook = moment.outlook()
        if self._knows_fault and not outlook.is_incomplete:
            return []  # the stop is near
        situation = Situation(
            spent,
            self._iterations.passes[moment.call],
            self._extent.steps if self._iterations.has_optimizer else None,
            outlook.rewards_waiting,
            outlook.may_train_later,
            moment.others_follow,
        )
        return self._breadth.decide(list(map(Round, moment.loops, moment.iterations())), situation)
