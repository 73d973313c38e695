"""Finds the line that changes a saved tensor through numpy, by comparing the tensor line by line.

It starts once a write of unknown origin has been met, so it finds the line when the fault recurs.
"""

from __future__ import annotations

import weakref
from types import FrameType

from depinplace.runtime.control.lines import LineWatcher
from depinplace.runtime.python.sites import CallPath
from depinplace.runtime.tracing.saved import Saved, Writer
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
        """Runs before each line, so a change that it sees comes from the previous one."""
        for saved in list(self._tracer.copied):
            is_watched = saved.path in self._paths and saved.is_shared and saved not in self._changed
            if is_watched and saved.differs():
                self._changed.add(saved)
                self._blame_previous_line(saved)
        sites = self._tracer.sites
        inner, *outer = map(sites.site, sites.frames(frame))
        line = frame.f_lineno or inner.line
        self._previous = Site(inner.unit, line, line, function=inner.function), *outer

    def _blame_previous_line(self, saved: Saved) -> None:
        if saved.writers() or not self._previous:
            return
        tracer = self._tracer
        tracer.tick += 1
        log = tracer.storages.start_log(saved)
        log.ticks[self._writer()] = tracer.tick

    def _writer(self) -> Writer:
        path = self._tracer.sites.intern(self._previous)
        facts = Write(tuple(map(Frame, path.sites)), "numpy")
        return self._writers.setdefault(path, Writer(facts, path, None))
