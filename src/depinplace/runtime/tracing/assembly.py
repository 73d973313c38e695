"""Puts the parts of the tracer together."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from depinplace.protocol.run import Outcome
from depinplace.protocol.tracing import TracePlan
from depinplace.runtime.autograd import internals, kernels
from depinplace.runtime.control.lines import LineWatcher
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import CallPath, Sites
from depinplace.runtime.tracing import unversioned
from depinplace.runtime.tracing.bridges.refusals import Refusals
from depinplace.runtime.tracing.bridges.view_bridges import ViewBridges
from depinplace.runtime.tracing.custom_functions import CustomFunctions
from depinplace.runtime.tracing.facts import layers
from depinplace.runtime.tracing.faults import Faults
from depinplace.runtime.tracing.hooks import Hooks
from depinplace.runtime.tracing.polling import Poller
from depinplace.runtime.tracing.shortcuts import Shortcuts
from depinplace.runtime.tracing.tracer import Tracer
from depinplace.runtime.tracing.writers import Writers
from depinplace_codemods.facts.places import Site


class Tracing:
    """`for_repair` also gathers what only the rules need, which takes Python's trace function."""

    def __init__(
        self, sites: Sites, outcome: Outcome, for_repair: bool, on_new: Callable[[], None] = lambda: None
    ) -> None:
        self._sites, self._outcome, self._for_repair = sites, outcome, for_repair
        self.writers = Writers(sites)
        self._tracer = Tracer(sites, self.writers, inspect_names=for_repair)
        self.faults = Faults(self._tracer, on_new)
        self.lines = LineWatcher(sites, outcome.extent.in_place_lines)
        self._shortcuts = Shortcuts(self._tracer)

    @contextmanager
    def active(self, plan: TracePlan) -> Iterator[None]:
        tracer = self._tracer
        views = ViewBridges(tracer, plan.bridge_expands) if plan.thorough else None
        with ExitStack() as stack:
            enter = stack.enter_context
            enter(
                Refusals(
                    tracer, self._outcome, self.faults.report_refused, views, not self._for_repair
                ).handling_writes()
            )
            enter(unversioned.watching(tracer))
            enter(self.faults.collecting())
            enter(Hooks(tracer).installed())
            enter(CustomFunctions(tracer).installed())
            for name in ("script", "load"):
                if hasattr(torch.jit, name):
                    enter(wrapped(torch.jit, name, self._scripting))
            if views:
                enter(views.installed())
            if self._for_repair and not plan.thorough:
                enter(self._shortcuts.installed())
            else:
                enter(kernels.installed_for_reshaping)
            if self._for_repair:
                self.faults.on_unknown_write = Poller(tracer, self.lines).suspect
                enter(self.writers.noting_constructors())
                enter(layers.noting(self._outcome.trace.layers))
                enter(self.lines.watching())
            yield

    def fill_in(self) -> None:
        """Puts what has been found so far into the outcome."""
        self._outcome.trace.faults = self.faults.found()

    def _scripting(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._shortcuts.cells.close()
        self._tracer.current_path = self._path_with_script_frames
        if original.__name__ == "script" and len(args) < 3:
            # TorchScript resolves a class's names in its caller's frame, which is now two further up.
            kwargs["_frames_up"] = kwargs.get("_frames_up", 0) + 2
        return original(*args, **kwargs)

    def _path_with_script_frames(self) -> CallPath:
        path = self._sites.current()
        inner = [
            Site(unit, frame["line"], frame["line"], function=frame["name"])
            for frame in internals.script_frames()
            if os.path.isfile(frame["filename"].partition(":cell ")[0])
            and (unit := self._sites.units[frame["filename"]])
        ]
        return self._sites.intern((*inner, *path.sites)) if inner else path
