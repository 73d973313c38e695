"""The sources that rules may read, and all the faults that were found in them."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import libcst as cst

from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.places import Unit
from depinplace_codemods.source.spelling import Source

_RECURSION = 20_000


@contextmanager
def deep_recursion() -> Iterator[None]:
    """To libcst, a string of 400 joined pieces is a tree of 400 levels."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


class Project:
    def __init__(self, read: Callable[[Unit], str]) -> None:
        self._read = read
        self._sources: dict[Unit, Source] = {}
        self.faults: Sequence[Fault] = ()
        self.loaded: Sequence[Unit] = ()  # all that the program imported or ran
        self.unparsed: set[Unit] = set()

    def __getitem__(self, unit: Unit) -> Source:
        if unit not in self._sources:
            try:
                with deep_recursion():
                    self._sources[unit] = Source(unit, self._read(unit))
            except (cst.ParserSyntaxError, cst.CSTValidationError, RecursionError):
                self._sources[unit] = Source(unit, "")  # no rule finds a node in it
                self.unparsed.add(unit)
        return self._sources[unit]

    def calling(self, name: str) -> list[Source]:
        """Parsing is slow, so the text says first which sources may call a function."""
        call = re.compile(rf"(?<!def )\b{re.escape(name)}\s*\(")
        return [self[unit] for unit in self.loaded if call.search(self._read(unit))]
