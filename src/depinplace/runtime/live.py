"""Traces code in the caller's own process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from depinplace._protocol import Outcome
from depinplace.runtime import events, kernels
from depinplace.runtime.events import Pass
from depinplace.runtime.sites import Sites
from depinplace.runtime.tracing import Tracing


def kept_ready() -> AbstractContextManager[None]:
    """Spares many short traces the registration of the kernels."""
    return kernels.installed


@contextmanager
def traced(outcome: Outcome) -> Iterator[None]:
    @contextmanager
    def count(this: Pass) -> Iterator[None]:
        outcome.backwards += 1
        outcome.device = str(this.roots[0].device) if this.roots else outcome.device
        yield

    tracing = Tracing(Sites(), outcome, for_repair=False)
    try:
        with tracing.active(), events.on_backward(count):
            yield
    finally:
        outcome.faults = tracing.faults.found()
