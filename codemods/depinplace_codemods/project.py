"""The sources that rules may read, and all the faults that were found in them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import libcst as cst

from depinplace_codemods.facts import Fault, Unit
from depinplace_codemods.source import Source


class Project:
    def __init__(self, read: Callable[[Unit], str]) -> None:
        self._read = read
        self._sources: dict[Unit, Source] = {}
        self.faults: Sequence[Fault] = ()

    def __getitem__(self, unit: Unit) -> Source:
        if unit not in self._sources:
            try:
                self._sources[unit] = Source(unit, self._read(unit))
            except (cst.ParserSyntaxError, cst.CSTValidationError, RecursionError):
                self._sources[unit] = Source(unit, "")  # no rule finds a node in it
        return self._sources[unit]
