"""Shares a run's budget among its loops, so that later epochs, phases and calls get their turn.

Time is measured as the part of the budget that is spent, from 0 to 1. A loop first runs undisturbed for a share of
what is left when it starts, which finds what comes every nth step. Then it is cut, and each further round of it,
such as the next epoch, gets a few iterations. The loop around it then has a share of the rest, and so on outwards.
The outermost loop is only cut if more training may follow it.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from depinplace.protocol.control import Action, Order
from depinplace.runtime.control.iterations import LEAST_ITERATIONS

_SMALL_SHARE = 1 / 6  # for a loop that has made many passes, and in which waiting promises nothing new
_LARGE_SHARE = 1 / 2
_MANY_PASSES = 256
_ITERATIONS_AFTER_A_CUT = 3
_STEPS_AFTER_A_CUT = 2
_MOST_ACCUMULATED = 64  # iterations to wait for those steps


class Situation(NamedTuple):
    """After one backward pass."""

    spent: float
    passes: int  # of this call
    steps: int | None  # of all optimizers, if there is one
    rewards_waiting: bool  # the loops may reach other code if they go on
    may_train_later: bool  # after the outermost loop
    others_follow: bool  # a stop ends only this test or cell


class Round(NamedTuple):
    """A loop that is running."""

    loop: Hashable  # the same in each of its rounds
    iterations: int | None  # None if it cannot be cut


class Breadth:
    def __init__(self) -> None:
        self._began: dict[Hashable, float] = {}
        self._was_cut: set[Hashable] = set()
        self._due_since: dict[Hashable, int] = {}  # an iteration
        self._steps_at_cut = 0

    def restart(self) -> None:
        """For a new budget."""
        self._began.clear()
        self._due_since.clear()

    def is_due_soon(self, loops: Sequence[Hashable], spent: float) -> bool:
        """Cheap enough for every pass. Also starts the time of the loops that are new."""
        due = False
        for loop in loops:
            self._began.setdefault(loop, spent)
            due = due or loop in self._was_cut or self._has_used(loop, _SMALL_SHARE, spent)
        return due

    def decide(self, rounds: Sequence[Round], situation: Situation) -> list[Order]:
        """`rounds` go from the innermost loop outwards."""
        orders = []
        for index, this in enumerate(rounds):
            is_worth_cutting = index < len(rounds) - 1 or situation.may_train_later
            if is_worth_cutting and self._is_long(this, rounds[:index], situation):
                orders.append(Order(Action.CUT, index))
                if this.loop not in self._was_cut:  # the loops around it get their share from now
                    break
        is_last_training = not situation.may_train_later and not situation.others_follow
        if orders and is_last_training and self._is_first_cut(rounds):
            # What follows the training may be slow, or may upload a model that has hardly been trained.
            orders.append(Order(Action.STOP_AFTER_LOOP, len(rounds) - 1))
        if not orders and situation.others_follow and self._has_had_share(rounds[-1], rounds[:-1], situation):
            orders.append(Order(Action.STOP, 0))
        return orders

    def note_cut(self, loops: Sequence[Hashable], index: int, spent: float, steps: int) -> None:
        self._steps_at_cut = steps
        if loops[index] not in self._was_cut:
            self._was_cut.add(loops[index])
            self._began.update(dict.fromkeys(loops[index + 1 :], spent))
            self._due_since.clear()

    def _is_first_cut(self, rounds: Sequence[Round]) -> bool:
        return not any(this.loop in self._was_cut for this in rounds)

    def _is_long(self, this: Round, inner: Sequence[Round], situation: Situation) -> bool:
        if this.iterations is None:
            return False
        if this.loop in self._was_cut:
            return this.iterations >= self._iterations_after_a_cut(situation.steps)
        # A loop over a few networks or micro-batches is never the one that takes the time.
        least = LEAST_ITERATIONS if self._is_first_cut(inner) else _ITERATIONS_AFTER_A_CUT
        return this.iterations >= least and self._has_had_share(this, inner, situation)

    def _iterations_after_a_cut(self, steps: int | None) -> int:
        if steps is not None and steps < self._steps_at_cut + _STEPS_AFTER_A_CUT:
            return _MOST_ACCUMULATED
        return _ITERATIONS_AFTER_A_CUT

    def _has_had_share(self, this: Round, inner: Sequence[Round], situation: Situation) -> bool:
        is_explored = situation.passes >= _MANY_PASSES and not situation.rewards_waiting
        share = _SMALL_SHARE if is_explored and self._is_first_cut(inner) else _LARGE_SHARE
        if not self._has_used(this.loop, share, situation.spent):
            return False
        if this.iterations is None or not inner:
            return True
        # One more whole iteration, in which an inner loop may yet turn out to be the long one.
        return this.iterations > self._due_since.setdefault(this.loop, this.iterations) + 1

    def _has_used(self, loop: Hashable, share: float, spent: float) -> bool:
        began = self._began[loop]
        return spent >= began + share * (1 - began)
