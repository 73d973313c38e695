"""Tells the report of each line of a notebook that did not run."""

from __future__ import annotations

import os
import textwrap
from pathlib import Path

from depinplace.runtime.python.sites import Sites
from depinplace_codemods.facts.places import Unit


class Skips:
    def __init__(self, sites: Sites, notes: list[str]) -> None:
        self._sites, self._notes = sites, notes
        self._start = os.path.realpath(os.getcwd())

    def here(self, text: str, reason: str) -> None:
        """`text` is part of the user's line that is running."""
        self._at_running_line(f"Skipped `{_shortened(text)}`: {reason}.")

    def failed(self, command: str, status: int) -> None:
        self._at_running_line(f"`{_shortened(command)}` failed, with exit status {status}.")

    def _at_running_line(self, note: str) -> None:
        if frames := self._sites.frames():
            site = self._sites.site(frames[0])
            self.at(site.unit, site.line, note)
        elif note not in self._notes:
            self._notes.append(note)

    def at(self, unit: Unit, line: int, sentence: str) -> None:
        place = Path(os.path.relpath(unit.path, self._start)).as_posix()
        if unit.cell is not None:
            place += f":cell {unit.cell}"
        note = f"{place}:{line}: {sentence}"
        if note not in self._notes:
            self._notes.append(note)


def _shortened(text: str) -> str:
    return textwrap.shorten(text, 100, placeholder=" ...")
