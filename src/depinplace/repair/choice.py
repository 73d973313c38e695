"""Picks the best edits for a set of faults that have not failed yet and do not collide."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from depinplace_codemods import rules
from depinplace_codemods.edits import Change, Edit, Move, clash
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source.project import Project

Batch = dict[Edit, list[Fault]]  # each edit with the faults that it is meant to repair


def identity(fault: Fault) -> Hashable:
    """What stays the same about a fault from run to run."""
    backward = fault.backward.stack if fault.backward and fault.write and fault.write.is_update else ()
    writes = tuple((frame.site.unit, frame.site.end_line) for frame in (*fault.written, *backward))
    return writes, saved_sites(fault)


def saved_sites(fault: Fault) -> Hashable:
    return tuple(frame.site.span for frame in fault.saved)


def choose(
    faults: Sequence[Fault], project: Project, kept: Sequence[Edit], usable: Callable[[Fault, Edit], bool]
) -> Batch:
    project.faults = faults
    options = [[edit for edit in rules.candidates(fault, project) if usable(fault, edit)] for fault in faults]
    same_tensor = defaultdict(list)
    for index, fault in enumerate(faults):
        same_tensor[saved_sites(fault)].append(index)
    covers: dict[Edit, set[int]] = defaultdict(set)
    for index, edits in enumerate(options):
        for edit in edits:
            later = same_tensor[saved_sites(faults[index])] if _shields(edit, faults[index]) else ()
            covers[edit] |= {index, *(other for other in later if _is_shielded(faults[other], edit))}

    fixed, taken = _Taken(kept), _Taken(kept)
    chosen: list[Edit] = []
    covered: set[int] = set()
    for index in sorted(
        range(len(faults)), key=lambda i: [frame.site.line for frame in faults[i].written[::-1]]
    ):
        possible = [
            edit
            for edit in options[index]
            if index not in covered and edit not in kept and fixed.admits(edit)
        ]
        # If the good edits collide with this batch, the fault waits for the next: it may be gone by then.
        free = [edit for edit in possible if int(edit.rank) == int(possible[0].rank) and taken.admits(edit)]
        if free:
            # Within a rank, an edit that repairs several faults saves lines.
            best = min(free, key=lambda e: (int(e.rank), e.rank - _bonus(e, len(covers[e] - covered))))
            chosen.append(best)
            taken.add(best)
            covered |= covers[best]
    times_covered = defaultdict[int, int](int)
    for edit in chosen:
        for index in covers[edit]:
            times_covered[index] += 1
    batch: Batch = {}
    for edit in chosen:
        if all(times_covered[index] > 1 for index in covers[edit]):
            for index in covers[edit]:
                times_covered[index] -= 1
        else:
            batch[edit] = [faults[index] for index in sorted(covers[edit])]
    return batch


def _bonus(edit: Edit, faults: int) -> float:
    return 0.15 * math.log2(min(faults, 4)) if edit.rank < 2.6 else 0.0


def _shields(edit: Edit, fault: Fault) -> bool:
    """A copy protects only what was saved before it. In a loop, the save may stand below."""
    if edit.shields is None or not fault.saved:
        return False
    unit, lines = edit.shields
    written = (
        frame.site.end_line for frame in fault.written if frame.site.unit == unit and frame.site.line in lines
    )
    below = range(min(written, default=lines.start) + 1, lines.stop)
    return not any(frame.site.unit == unit and frame.site.line in below for frame in fault.saved)


def _is_shielded(fault: Fault, edit: Edit) -> bool:
    assert edit.shields is not None
    unit, lines = edit.shields
    return any(frame.site.unit == unit and frame.site.line in lines for frame in fault.written)


class _Taken:
    """The changes made so far, by line, so that many edits are checked in linear time."""

    def __init__(self, edits: Sequence[Edit]) -> None:
        self._changes: dict[Hashable, list[Change]] = defaultdict(list)
        for edit in edits:
            self.add(edit)

    @staticmethod
    def _place(change: Change) -> Hashable:
        return change.unit, None if isinstance(change, Move) else change.line

    def add(self, edit: Edit) -> None:
        for change in edit.changes:
            self._changes[self._place(change)].append(change)

    def admits(self, edit: Edit) -> bool:
        return not any(clash(new, old) for new in edit.changes for old in self._changes[self._place(new)])
