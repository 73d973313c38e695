"""Switches on what a plan asks for in a process that has imported torch."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from depinplace.runtime.autograd import events, modes
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.control import ranks, seeding
from depinplace.runtime.control.devices import Devices
from depinplace.runtime.control.stopper import Stopper
from depinplace.runtime.participant import Participant
from depinplace.runtime.python import line_events
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.syntax import error_is_expected
from depinplace.runtime.reference.comparer import Comparer
from depinplace.runtime.reference.ledger import Ledger, Reference
from depinplace.runtime.reference.recorder import Recorder
from depinplace.runtime.tracing.assembly import Tracing

IN_PLACE_ERROR = "has been modified by an inplace operation"
_TEST_RUNNERS = re.compile(r"py\.?test|unittest")


class Observer:
    def __init__(self, process: Participant) -> None:
        self._process, self._plan, self._outcome = process, process.plan, process.outcome
        plan = process.plan
        self.tracing: Tracing | None = None
        if plan.trace:
            self.tracing = Tracing(process.sites, process.outcome, True, process.publish)
        self.recorder: Recorder | None = None
        if plan.record or (plan.replay and plan.replay.comparison):
            self.recorder = Recorder(plan, process.sites, self._open_ledger)
        self.stop: Callable[[], None] = self._stop_process
        self._stopper = Stopper(process, lambda: self.stop())
        if self.tracing:
            self.tracing.lines.extent = self._outcome.extent
            self.tracing.lines.on_reached = self._publish_from_worker

    def watching(self) -> ExitStack:
        plan, stack = self._plan, ExitStack()
        enter = stack.enter_context
        enter(seeding.seeded(plan))
        enter(Devices(plan, self._outcome, self._process.sites, self._before_gpu_saves).configured())
        enter(wrapped(torch, "compile", self._compile))
        enter(events.on_backward(self._backward))
        if self.tracing and plan.trace:
            enter(self.tracing.active(plan.trace))
        if self.recorder:
            enter(self.recorder.recording())
        enter(self._stopper.counting())
        return stack

    def _before_gpu_saves(self) -> None:
        if self.tracing:
            self.tracing.inspect_next_saves()

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """The tracer cannot see into a compiled graph, and compiled dropout draws other random numbers."""
        if not self._outcome.process.used_compile and not self._plan.compiled:
            modes.force_eager()
        self._outcome.process.used_compile = True
        return original(*args, **kwargs)

    @contextmanager
    def _backward(self, this: Pass) -> Iterator[None]:
        outcome = self._outcome
        if not outcome.process.label:
            self._process.label()
            self._process.publish()  # so that a process that dies later is missed
        if outcome.process.rank is None and ranks.world_size() > 1:
            outcome.process.rank = torch.distributed.get_rank()
        try:
            yield
        except RuntimeError as error:
            if IN_PLACE_ERROR in str(error) and not error_is_expected(this.frame):
                outcome.trace.raised = str(error).partition(" Hint:")[0]
                outcome.trace.raised_at = next(iter(self._process.sites.current().sites), None)
            raise

    def _open_ledger(self) -> Ledger:
        self._process.label()
        if self._plan.record:
            return Reference(self._outcome, self._plan)
        assert self._plan.replay
        return Comparer(self._outcome, self._plan.replay, self._on_mismatch)

    def _on_mismatch(self) -> None:
        if self._outcome.extent.backwards and not self._outcome.process.finished:
            self.recorder = None
            self._outcome.values.left_early = True
            self._process.leave(1)

    def _publish_from_worker(self) -> None:
        """A DataLoader's workers may be killed at the end, with no time to tell which lines they ran."""
        if torch.utils.data.get_worker_info():
            self._process.publish()

    def _stop_process(self) -> None:
        if os.environ.get("PYTEST_CURRENT_TEST") and "pytest" in sys.modules:
            sys.modules["pytest"].skip("depinplace stopped a long training loop")
        self._process.leave_with_peers(ranks.on_this_machine())

    def forked(self) -> None:
        self._stopper.start_afresh()
        if self.tracing and line_events.is_free():
            self.tracing.lines.resume()
        if self.recorder:
            self.recorder.forked()

    def fill_in(self) -> None:
        program = next(iter(sys.argv), "")
        self._outcome.process.ran_tests = bool(_TEST_RUNNERS.search(program))
        if self.tracing:
            self.tracing.fill_in()

    def close(self) -> None:
        if self.tracing:  # the recorder chooses by the faults what else to record
            self.tracing.fill_in()
        if self.recorder:
            self.recorder.close()
        self._stopper.close()
