"""Traces code in the caller's own process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from depinplace.protocol.run import Outcome
from depinplace.protocol.tracing import TracePlan
from depinplace.runtime.autograd import events
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.python.sites import Sites
from depinplace.runtime.tracing.assembly import Tracing


@contextmanager
def traced(outcome: Outcome) -> Iterator[None]:
    @contextmanager
    def count(this: Pass) -> Iterator[None]:
        outcome.extent.backwards += 1
        if this.roots:
            outcome.process.device = str(this.roots[0].device)
        yield

    tracing = Tracing(Sites(), outcome, for_repair=False)
    try:
        with tracing.active(TracePlan()), events.on_backward(count):
            yield
    finally:
        tracing.fill_in()
