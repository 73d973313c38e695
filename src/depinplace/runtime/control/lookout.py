"""Keeps track of the updates that have run, and so of what a stop would leave unchecked."""

from __future__ import annotations

import ast
from collections.abc import Hashable

from depinplace.protocol.control import Extent
from depinplace.runtime.control.ahead import Ahead, Position
from depinplace.runtime.control.pacing import Outlook
from depinplace.runtime.python.sites import CallPath, Sites, cell_filename
from depinplace.runtime.python.syntax import syntax_of
from depinplace_codemods.facts.places import Line, Unit


class Lookout:
    def __init__(self, sites: Sites, extent: Extent) -> None:
        self._sites, self._extent = sites, extent
        self._paths: set[CallPath] = set()
        self._trained: set[Line] = set()  # the updates that have run, and the calls that led to them
        self._outlooks: dict[Hashable, Outlook] = {}
        self._last_stop: list[Position] = []

    def note_update(self) -> None:
        """A backward pass or an optimizer step is running."""
        path = self._sites.current()
        if path in self._paths:
            return
        self._paths.add(path)
        reached = self._extent.in_place_lines
        for site in path.sites:
            self._trained.add((site.unit, site.line))
            for number in range(site.line, site.end_line + 1):
                if (site.unit, number) in self._extent.updates:
                    reached[site.unit, number] = True

    def outlook(self) -> Outlook:
        key = (
            self._sites.current(),
            len(self._paths),
            len(self._extent.updates),
            len(self._updates_that_ran()),
        )
        if key not in self._outlooks:
            ahead = self._ahead(self._stack())
            awaits_update = bool(ahead.awaited_updates(only_in_present_loops=True))
            self._outlooks[key] = Outlook(
                is_incomplete=bool(ahead.awaited_updates() or ahead.repeated_calls()),
                rewards_waiting=awaits_update or ahead.may_pass_threshold(),
                may_train_later=ahead.may_train_later(),
                may_change_path=ahead.may_change_path(),
            )
        return self._outlooks[key]

    def note_stop(self) -> None:
        self._last_stop = self._stack()

    def fill_in(self) -> None:
        """As the process ends. Whatever it has passed, it has checked."""
        extent = self._extent
        at_stop = self._ahead(self._last_stop)
        at_end = at_stop
        if not extent.was_stopped:
            at_end = self._ahead([])
        extent.awaited = at_end.awaited_updates()
        extent.calls_ahead = at_stop.repeated_calls() - self._trained

    def _stack(self) -> list[Position]:
        return [Position(site.unit, site.line) for site in self._sites.current().sites]

    def _updates_that_ran(self) -> set[Line]:
        return {line for line in self._extent.updates if self._extent.in_place_lines.get(line)}

    def _ahead(self, stack: list[Position]) -> Ahead:
        ran = self._trained | self._updates_that_ran()
        units = self._extent.units.union(unit for unit, _ in self._trained)
        trees: dict[Unit, ast.AST] = {unit: syntax_of(cell_filename(unit)) for unit in units}
        return Ahead(trees, ran, stack)
