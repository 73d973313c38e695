"""Counts a program's backward passes, and after each one says whether to cut a loop or to stop.

A run that looks for faults decides as it goes, and writes down after which backward pass it gave what order. Later
runs follow that list.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType

from torch.optim import Optimizer

from depinplace.protocol import folder as run_folder
from depinplace.protocol.control import Action, BackwardCall, Extent, Order
from depinplace.protocol.programs import Entry, Guess, Notebook
from depinplace.runtime.autograd import events
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.control import ranks
from depinplace.runtime.control.batches import Batches
from depinplace.runtime.control.brake import Brake
from depinplace.runtime.control.iterations import Iterations
from depinplace.runtime.control.lookout import Lookout
from depinplace.runtime.control.loops import LiveLoop, LoopFinder
from depinplace.runtime.control.pacing import Moment, Pacing
from depinplace.runtime.overlay.origins import original_lines
from depinplace.runtime.participant import Participant

_PUBLISH_SECONDS = 1.0  # for the progress line, and for Ctrl-C
_IDLE_BATCHES, _IDLE_SECONDS = 3, 1.0  # what a validation loop gets once training is being cut
_OVERRUN = 4000  # passes after which a replay is stopped, if an edit has removed the call to stop at


class Stopper:
    def __init__(self, process: Participant, stop: Callable[[], None]) -> None:
        self._process, self._plan, self._stop = process, process.plan, stop
        self._loops = LoopFinder()
        self._batches = Batches(self._ends_idle_epoch)
        self.start_afresh()

    def start_afresh(self) -> None:
        """Also in a forked child, which has an outcome of its own."""
        self._extent = self._process.outcome.extent
        self._iterations = Iterations()
        self._pacing = Pacing(self._plan, self._extent, self._iterations)
        self._lookout = Lookout(self._process.sites, self._extent)
        self._loop_names: dict[BackwardCall, list[Hashable]] = {}
        self._reference: Extent | None = None
        self._agreement: ranks.Agreement | None = None
        self._brake = Brake(self._process, self._iterations, self._batches, self._stop)
        self._published = time.monotonic()

    def counting(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(events.on_backward(self._backward))
        stack.enter_context(events.on_step(self._stepping, self._stepped))
        stack.enter_context(events.on_new_parameters(self._made_optimizer))
        if self._plan.cuts_loops:
            stack.enter_context(self._batches.watching())
        return stack

    def close(self) -> None:
        if self._extent.stops and not self._plan.replay:
            self._lookout.fill_in()
            run_folder.store(self._extent, Path(self._plan.folder, f"{self._process.label()}.stops"))

    def _made_optimizer(self, parameters: object) -> None:
        self._iterations.has_optimizer = True

    def _stepping(self, optimizer: Optimizer) -> None:
        if not self._plan.replay:
            self._lookout.note_update()

    def _stepped(self, optimizer: Optimizer) -> None:
        self._iterations.note_step(id(optimizer))
        self._extent.steps += 1

    @contextmanager
    def _backward(self, this: Pass) -> Iterator[None]:
        stack = original_lines(self._plan, self._process.sites)
        call = BackwardCall(os.environ.get("PYTEST_CURRENT_TEST", ""), stack)
        self._iterations.note_backward(call, this.accumulates)
        self._extent.backwards += 1
        process = self._process.outcome.process
        if this.roots and not process.device.startswith("cuda"):
            process.device = str(this.roots[0].device)
        if not self._plan.replay:
            self._lookout.note_update()
        yield
        self._batches.note_training()
        if isinstance(self._plan.program, Entry | Guess):  # these end by themselves
            return
        if self._brake.is_stopping:
            self._brake.stop_if_overdue(call)
            return
        if self._plan.replay:
            orders = self._follow(call)
        else:
            orders = self._decide(call, this.frame)
            self._publish_now_and_then()
        if orders:
            self._extent.stops[call, self._iterations.passes[call]] = orders
            self._brake.apply(orders, call, self._loops.around(this.frame))

    def _publish_now_and_then(self) -> None:
        if time.monotonic() - self._published > _PUBLISH_SECONDS:
            self._process.publish()
            self._published = time.monotonic()

    def _followed(self) -> Extent:
        """How far the matching process of the reference run got."""
        if self._reference is None:
            assert self._plan.replay
            path = Path(self._plan.replay.folder, f"{self._process.label()}.stops")
            self._reference = Extent()
            if path.exists():
                self._reference = run_folder.load(path)
        return self._reference

    def _follow(self, call: BackwardCall) -> list[Order]:
        reference, passes = self._followed(), self._iterations.passes[call]
        if reference.stops and passes > 2 * reference.backwards + _OVERRUN:
            return [Order(Action.STOP, 0)]
        return reference.stops.get((call, passes), [])

    def _decide(self, call: BackwardCall, frame: FrameType) -> list[Order]:
        if call not in self._loop_names:
            self._loop_names[call] = [(call.test, loop.name()) for loop in self._loops.around(frame)]
        names = self._loop_names[call]
        has_fault = bool(self._process.outcome.trace.faults)
        if agreement := self._agreement_of_ranks():
            has_fault = agreement.any_has_fault(has_fault)
        if ranks.on_this_machine() < ranks.world_size() and self._plan.budget and not self._plan.steps:
            # Ranks on several machines share no folder, so only a count can stop them together.
            is_over = self._iterations.has_had_least(call, is_distributed=True)
            return [Order(Action.STOP, 0)] if is_over else []
        moment = Moment(
            call,
            names,
            has_fault,
            is_distributed=agreement is not None,
            others_follow=bool(call.test) or isinstance(self._plan.program, Notebook),
            iterations=lambda: self._iterations_of(self._loops.around(frame), call),
            outlook=self._lookout.outlook,
        )
        orders = self._pacing.decide(moment)
        if agreement:
            orders = agreement.settle(self._extent.backwards, orders)
        for action, index in orders:
            if action is Action.CUT and index < len(names):
                self._pacing.note_cut(names, index)
        if orders and not call.test:  # the other tests still run
            self._lookout.note_stop()
        return orders

    def _agreement_of_ranks(self) -> ranks.Agreement | None:
        if ranks.world_size() == 1:
            return None
        if self._agreement is None:
            self._agreement = ranks.Agreement(self._plan.folder, self._process.label())
        return self._agreement

    def _iterations_of(self, loops: Sequence[LiveLoop], call: BackwardCall) -> list[int | None]:
        """A test is never cut, as it may assert what training achieves."""
        counts: list[int | None] = [None] * len(loops)
        if self._plan.cuts_loops and not call.test:
            for index in range(len(loops)):
                if cuttable := self._brake.cuttable(loops, index):
                    counts[index] = cuttable.iterations
        return counts

    def _ends_idle_epoch(self, request: int, batches: int, seconds: float) -> bool:
        if not self._brake.has_cut:
            return False
        if self._plan.replay:
            return request in self._followed().loader_cuts
        if batches < _IDLE_BATCHES or seconds < _IDLE_SECONDS or ranks.world_size() > 1:
            return False
        self._extent.loader_cuts.add(request)
        return True
