"""Carries out the orders to cut a loop or to stop, always between two iterations.

Every run goes on to the end of the iteration, so a repair that reorders steps within it has done the same work.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

from depinplace.protocol.control import Action, BackwardCall, Order
from depinplace.runtime.control.batches import Batches
from depinplace.runtime.control.iterations import Iterations
from depinplace.runtime.control.loops import LiveLoop
from depinplace.runtime.participant import Participant
from depinplace.runtime.python import line_events
from depinplace.runtime.python.syntax import enclosing_statements

_PASSES_TO_END_ITERATION = 16


class Brake:
    def __init__(
        self, process: Participant, iterations: Iterations, batches: Batches, stop: Callable[[], None]
    ) -> None:
        self._sites, self._extent = process.sites, process.outcome.extent
        self._iterations, self._batches, self._stop = iterations, batches, stop
        self._stop_at_latest: tuple[BackwardCall, int] | None = None  # a pass, once a stop is ordered
        self.has_cut = False

    @property
    def is_stopping(self) -> bool:
        return self._stop_at_latest is not None

    def cuttable(self, loops: Sequence[LiveLoop], index: int) -> LiveLoop | Batches | None:
        """The innermost loop that has no counter is taken to be the one over the DataLoader."""
        if loops[index].iterations is not None:
            return loops[index]
        if all(inner.iterations is not None for inner in loops[:index]):
            return self._batches
        return None

    def apply(self, orders: Sequence[Order], call: BackwardCall, loops: Sequence[LiveLoop]) -> None:
        """`loops` are those around the call, from the innermost."""
        if not loops:
            self._end()
            return
        for action, wanted in orders:
            index = min(wanted, len(loops) - 1)
            if action is Action.STOP:
                self._stop_after_iteration(loops[index], call)
            elif action is Action.STOP_AFTER_LOOP:
                self._stop_after_loop(loops[index])
            elif cuttable := self.cuttable(loops, index):
                self.has_cut = True
                cuttable.end_after_this_iteration()

    def stop_if_overdue(self, call: BackwardCall) -> None:
        """The iteration may hold a loop that is no statement, such as a comprehension."""
        if self._stop_at_latest == (call, self._iterations.passes[call]):
            self._end()

    def _stop_after_iteration(self, loop: LiveLoop, call: BackwardCall) -> None:
        grace = _PASSES_TO_END_ITERATION * self._iterations.agents(call)
        self._stop_at_latest = call, self._iterations.passes[call] + grace
        line_events.on_leaving(loop.frame, loop.body_lines, self._end)

    def _stop_after_loop(self, loop: LiveLoop) -> None:
        """A library's loop ends with the user's statement that has called it, such as `trainer.fit(...)`."""
        if loop.frame.f_code.co_flags & inspect.CO_GENERATOR:  # each `yield` leaves the frame
            return
        if self._sites.units[loop.frame.f_code.co_filename]:
            line_events.on_leaving(loop.frame, loop.lines, self._end)
            return
        callers = self._sites.frames(loop.frame)
        if callers and (statements := enclosing_statements(callers[0])):
            lines = range(statements[0].lineno, (statements[0].end_lineno or 0) + 1)
            line_events.on_leaving(callers[0], lines, self._end)

    def _end(self, by_exception: bool = False) -> None:
        """An exception is left to run its course."""
        self._stop_at_latest = None
        if by_exception:
            self._extent.failed_in_cut_loop = self.has_cut
        else:
            self._extent.was_stopped = True
            self._stop()
