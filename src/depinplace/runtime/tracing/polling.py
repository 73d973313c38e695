"""Finds the line that changes a saved tensor through numpy, by comparing the tensor line by line.

It starts once a write of unknown origin has been met, so it finds the line when the fault recurs.
"""

from __future__ import annotations

import weakref
from types import FrameType

from depinplace.runtime.control.lines import LineWatcher
from depinplace.runtime.python.sites import CallPath
from depinplace.runtime.tracing.saved import Saved, Writer, same_values
from depinplace.runtime.tracing.tracer import Tracer
from depinplace_codemods.facts.faults import Frame, Write
from depinplace_codemods.facts.places import Site


class Poller:
    def __init__(self, tracer: Tracer, lines: LineWatcher) -> None:
        self._tracer, self._lines = tracer, lines
        self._paths: set[CallPath] = set()
        self._changed: weakref.WeakSet[Saved] = weakref.WeakSet()
        self._writers: dict[CallPath, Writer] = {}
        self._previous: tuple[Site, ...] = ()

    def watch(self, path: CallPath) -> None:
        self._paths.add(path)
        self._lines.poll(self._poll)

    def _poll(self, frame: FrameType) -> None:
        tracer = self._tracer
        for saved in list(tracer.copied):
            watched = saved.path in self._paths and saved.is_shared and saved not in self._changed
            if watched and not same_values(saved.tensor, saved.original):
                self._changed.add(saved)
                if not saved.writers() and self._previous:
                    tracer.tick += 1
                    tracer.storages.start_log(saved).ticks[self._writer()] = tracer.tick
        inner, *outer = map(tracer.sites.site, tracer.sites.frames(frame))
        line = frame.f_lineno or inner.line
        self._previous = Site(inner.unit, line, line, function=inner.function), *outer

    def _writer(self) -> Writer:
        path = self._tracer.sites.intern(self._previous)
        facts = Write(tuple(map(Frame, path.sites)), "numpy")
        return self._writers.setdefault(path, Writer(facts, path, None))
