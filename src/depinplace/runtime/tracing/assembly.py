"""Puts the parts of the tracer together."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from depinplace.protocol.run import Outcome
from depinplace.protocol.tracing import TracePlan
from depinplace.runtime.autograd import events, kernels, torchscript
from depinplace.runtime.control.lines import LineWatcher
from depinplace.runtime.python.sites import CallPath, Sites
from depinplace.runtime.tracing import unversioned
from depinplace.runtime.tracing.bridges.inference import InferenceBridges
from depinplace.runtime.tracing.bridges.refusals import Refusals
from depinplace.runtime.tracing.bridges.view_bridges import ViewBridges
from depinplace.runtime.tracing.custom_functions import CustomFunctions
from depinplace.runtime.tracing.facts import layers
from depinplace.runtime.tracing.hooks import Hooks
from depinplace.runtime.tracing.passes import Passes
from depinplace.runtime.tracing.polling import Poller
from depinplace.runtime.tracing.shortcuts import Shortcuts
from depinplace.runtime.tracing.tracer import Tracer
from depinplace.runtime.tracing.writers import Writers
from depinplace.runtime.tracing.written_lines import WrittenLines
from depinplace_codemods.facts.places import Site


class Tracing:
    """The one tracer of the command line, `trace()` and the pytest plugin.

    `for_repair` also gathers what only the rules need, which takes Python's trace function. Without it the
    process is the user's own, so a fault that cannot be bridged raises as it does in PyTorch.
    """

    def __init__(
        self, sites: Sites, outcome: Outcome, for_repair: bool, on_new: Callable[[], None] = lambda: None
    ) -> None:
        self._sites = sites
        self._outcome = outcome
        self._for_repair = for_repair
        self._inspected_again: set[CallPath] = set()
        self.writers = Writers(sites)
        self.lines = LineWatcher(sites, outcome.extent.in_place_lines)
        self._tracer = Tracer(sites, self.writers, for_repair)
        self._passes = Passes(self._tracer, on_new, is_live=not for_repair)
        self._hooks = Hooks(self._tracer)
        self._shortcuts = Shortcuts(self._tracer)
        self._written_lines = WrittenLines(self._tracer, self._hooks, outcome)

    @contextmanager
    def active(self, plan: TracePlan) -> Iterator[None]:
        tracer = self._tracer
        refusals = Refusals(tracer, self._outcome, self._passes.faults.report_refused, not self._for_repair)
        self._passes.on_error = refusals.backward_failed
        with ExitStack() as stack:
            enter = stack.enter_context
            enter(refusals.handling_writes())
            enter(unversioned.watching(tracer))
            enter(self._passes.following(plan.keep_graphs))
            enter(self._hooks.installed(plan.inside_transforms))
            enter(CustomFunctions(tracer).installed())
            enter(torchscript.before_compiling(self._expect_torchscript))
            if plan.thorough:
                self._passes.updates.limits_snapshots = False
                refusals.views = ViewBridges(tracer, plan.bridge_expands)
                enter(refusals.views.installed())
                enter(kernels.for_reshaping())
            else:
                enter(self._shortcuts.installed())
            if plan.bridge_inference:
                refusals.inference = InferenceBridges(tracer, refusals.report_write, refusals.report)
                enter(refusals.inference.installed())
            if self._for_repair:
                refusals.on_write = self._written_lines.note
                enter(events.on_backward(self._written_lines.before_backward))
                self._passes.faults.on_unknown_write = Poller(tracer, self.lines).watch
                enter(self.writers.noting_constructors())
                enter(layers.noting(self._outcome.trace.layers, tracer.sites))
                enter(self.lines.watching())
            yield

    def inspect_next_saves(self) -> None:
        """For those that follow the hundreds of a recurrent layer, which have used up their path's inspections."""
        path = self._tracer.current_path()
        if path not in self._inspected_again:
            self._inspected_again.add(path)
            path.inspections = 0

    def fill_in(self) -> None:
        """Puts what has been found so far into the outcome."""
        self._outcome.trace.faults = self._passes.faults.found()
        self._outcome.trace.suspects = self._written_lines.suspects()

    def _expect_torchscript(self) -> None:
        self._shortcuts.layers.close()
        self._tracer.current_path = self._tracer.saving_path = self._path_with_script_frames

    def _path_with_script_frames(self) -> CallPath:
        path = self._sites.current()
        scripted = []
        for frame in torchscript.running_frames():
            filename = frame["filename"]
            if os.path.isfile(filename.partition(":cell ")[0]) and (unit := self._sites.units[filename]):
                scripted.append(Site(unit, frame["line"], frame["line"], function=frame["name"]))
        return self._sites.intern((*scripted, *path.sites)) if scripted else path
