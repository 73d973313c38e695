"""Ends a long training loop between two iterations.

The reference run chooses the backward call after which to stop. Later runs follow that choice, and all run on
to the end of the iteration, so a repair that reorders steps within it has done the same work.
"""

from __future__ import annotations

import ast
import functools
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from depinplace.protocol.run import Outcome, Plan
from depinplace.runtime.autograd import events
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.overlay.origins import original_lines
from depinplace.runtime.python import line_events
from depinplace.runtime.python.sites import Sites, enclosing_statements, is_machinery, outward, syntax_of
from depinplace_codemods.facts.places import Line

LEAST_STEPS = 12  # reaches a fault that comes every fifth iteration twice
MOST_STEPS = 200
SECONDS = 4.0
SECONDS_FOR_A_LATER_PHASE = 10.0
DISTRIBUTED_STEPS = 24  # ranks have to agree, so the clock has no say
_PATIENCE = 20  # times the steps, for programs that accumulate gradients or only call autograd.grad

_Call = tuple[str, tuple[Line, ...]]  # the current test, and the stack


class Stopper:
    def __init__(
        self,
        plan: Plan,
        sites: Sites,
        outcome: Outcome,
        stop: Callable[[], None],
        follow: Callable[[], Any],
        limit: bool,
    ) -> None:
        self._plan, self._sites, self._outcome, self._stop, self._follow = plan, sites, outcome, stop, follow
        self._counts: Counter[_Call] = Counter()
        self._started: dict[_Call, float] = {}
        self._followers: dict[_Call, list[int]] = {}  # the optimizers that stepped right after a call
        self._last: _Call | None = None
        self._steps: Counter[int] = Counter()
        self._accumulates = self._has_optimizer = False
        self._stopping = not limit

    def counting(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(events.on_backward(self._backward))
        stack.enter_context(events.on_step(lambda optimizer: None, self._stepped))
        stack.enter_context(events.on_new_parameters(self._made_optimizer))
        return stack

    def _made_optimizer(self, parameters: object) -> None:
        self._has_optimizer = True

    def _stepped(self, optimizer: Optimizer) -> None:
        self._steps[id(optimizer)] += 1
        self._outcome.extent.steps += 1
        if self._last is not None:
            self._followers.setdefault(self._last, []).append(id(optimizer))
            self._last = None

    @contextmanager
    def _backward(self, this: Pass) -> Iterator[None]:
        lines = original_lines(self._plan, self._sites)
        call = self._last = os.environ.get("PYTEST_CURRENT_TEST", ""), lines
        self._counts[call] += 1
        self._started.setdefault(call, time.monotonic())
        self._accumulates |= this.accumulates
        self._outcome.extent.backwards += 1
        if this.roots and not self._outcome.process.device.startswith("cuda"):
            self._outcome.process.device = str(this.roots[0].device)
        yield
        if not self._stopping and (loops_out := self._due(call, this.accumulates)) is not None:
            self._outcome.extent.stops.append((call, self._counts[call], loops_out))
            self._outcome.extent.skipped_backwards |= self._later_phases(this.frame)
            self._stop_after_iteration(this.frame, loops_out)

    def _later_phases(self, start: FrameType) -> set[Line]:
        """The backward calls of loops and functions that have not trained yet. A stop would skip them."""
        if os.environ.get("PYTEST_CURRENT_TEST"):  # the other tests still run
            return set()
        reached = {line for _, lines in self._counts for line in lines}
        return {
            (unit, line)
            for filename in {frame.f_code.co_filename for frame in outward(start)}
            if (unit := self._sites.units[filename])
            for line, around in _backward_calls(syntax_of(filename)).items()
            if not any(where == unit and number in around for where, number in reached)
        }

    def _due(self, call: _Call, accumulates: bool) -> int | None:
        """If it is time to stop: how many loops out from the call the training loop is."""
        count = self._counts[call]
        if self._plan.replay:
            chosen = (out for stop, at, out in self._follow() if (stop, at) == (call, count))
            # An edit that removed the chosen call must not run for ever.
            return next(chosen, 0 if count > _PATIENCE * max(self._plan.steps or 0, MOST_STEPS) else None)
        followers = self._followers.get(call, [])
        agents = max(len(set(followers)), 1) if len(set(followers)) < len(followers) else 1
        least = self._plan.steps or LEAST_STEPS
        if not accumulates and self._accumulates:
            return None
        awaits_steps = (
            self._plan.steps is None and self._has_optimizer and max(self._steps.values(), default=0) < 2
        )
        if count < least * agents * (_PATIENCE if awaits_steps or not accumulates else 1):
            return None
        if self._plan.steps is None and not self._is_enough(call, count // agents):
            return None
        return int(agents > 1)

    def _is_enough(self, call: _Call, iterations: int) -> bool:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return iterations >= DISTRIBUTED_STEPS
        seconds = time.monotonic() - self._started[call]
        if iterations < MOST_STEPS and seconds <= SECONDS:
            return False
        is_patient = self._counts[call] < _PATIENCE * MOST_STEPS and seconds <= SECONDS_FOR_A_LATER_PHASE
        return not (is_patient and self._later_phases(sys._getframe()))

    def _stop_after_iteration(self, start: FrameType, loops_out: int) -> None:
        loops = [
            (frame, statement)
            for frame in outward(start)
            if not is_machinery(frame.f_code.co_filename)
            for statement in enclosing_statements(frame)
            if isinstance(statement, ast.For | ast.While)
        ]
        if not loops:
            self._stop()
            return
        self._stopping = True
        frame, loop = loops[min(loops_out, len(loops) - 1)]
        body = range(max(loop.body[0].lineno, loop.lineno + 1), (loop.end_lineno or 0) + 1)

        def on_line(frame: FrameType, event: str, arg: Any) -> Any:
            if event == "return" or (event == "line" and frame.f_lineno not in body):
                self._stopping, frame.f_trace = False, None
                self._stop()
                return None
            return on_line

        line_events.follow(frame, on_line)


@functools.lru_cache(maxsize=64)
def _backward_calls(tree: ast.Module) -> dict[int, range]:
    """The line of each, with the lines of the innermost loop or function around it."""
    found = {}
    for block in ast.walk(tree):  # from the outside in
        if (
            isinstance(block, ast.For | ast.While | ast.FunctionDef)
            and getattr(block, "name", "") != "backward"
        ):
            for call in ast.walk(block):
                if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "backward":
                    found[call.lineno] = range(block.lineno, (block.end_lineno or 0) + 1)
    return found
