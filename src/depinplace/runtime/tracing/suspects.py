"""The writes that have overwritten a saved tensor which no backward pass has used.

Its graph may be gone by the end of the run: a loss that only counts after a warm-up is computed and dropped
until then. So a write is noted as it happens, and is cleared once a pass has used what it overwrote.
"""

from __future__ import annotations

from depinplace.runtime.python.sites import CallPath
from depinplace.runtime.tracing.saved import Saved, Writer, writers_since

_Pair = tuple[CallPath, Writer]  # where a tensor was saved, and who wrote to it first


class Suspects:
    def __init__(self) -> None:
        self._overwritten: dict[_Pair, tuple[dict[Writer, int], int]] = {}  # a log's ticks, and the save's
        self._used: set[_Pair] = set()

    def note_overwritten(self, saved: Saved) -> None:
        writers = saved.writers()
        if writers and saved.log and saved.use is None and not saved.unused:
            self._overwritten[saved.path, writers[0]] = saved.log.ticks, saved.tick

    def note_used(self, saved: Saved) -> None:
        """The pass shows whether the write is a fault."""
        for writer in saved.writers():
            self._used.add((saved.path, writer))

    def writers(self) -> set[Writer]:
        found = set()
        for pair, (ticks, saved_at) in list(self._overwritten.items()):
            if pair not in self._used:
                found.update(writers_since(ticks, saved_at))
        return found
