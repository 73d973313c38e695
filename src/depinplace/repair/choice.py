"""Picks the best edits for a set of faults, so that they do not collide and none is spare."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from depinplace.repair.offers import Options
from depinplace_codemods.edits import Change, Edit, Move, clash
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Tier

Batch = dict[Edit, list[Fault]]  # each edit with the faults that it is meant to repair


def identity(fault: Fault) -> Hashable:
    """What stays the same about a fault from run to run."""
    frames = fault.written
    if fault.backward and fault.write and fault.write.is_update:
        frames += fault.backward.stack
    lines = tuple((frame.site.unit, frame.site.end_line) for frame in frames)
    return lines, saved_sites(fault)


def saved_sites(fault: Fault) -> Hashable:
    return tuple(frame.site.span for frame in fault.saved)


def choose(options: Options, kept: Sequence[Edit]) -> Batch:
    repairs = _faults_repaired(options)
    fixed, taken = _Taken(kept), _Taken(kept)
    chosen: list[Edit] = []
    covered: set[Fault] = set()
    for fault in sorted(options, key=_place_in_program):
        if fault in covered:
            continue
        possible = [edit for edit in options[fault] if edit not in kept and fixed.admits(edit)]
        # If the good edits collide with this batch, the fault waits for the next: it may be gone by then.
        free = [edit for edit in possible if edit.rank.tier is possible[0].rank.tier and taken.admits(edit)]
        if not free:
            continue
        best = min(free, key=lambda edit: _cost(edit, len(repairs[edit] - covered)))
        chosen.append(best)
        taken.add(best)
        covered |= repairs[best]
    position = {fault: index for index, fault in enumerate(options)}
    return {edit: sorted(repairs[edit], key=position.__getitem__) for edit in _needed(chosen, repairs)}


def _place_in_program(fault: Fault) -> list[int]:
    return [frame.site.line for frame in reversed(fault.written)]


def _cost(edit: Edit, faults: int) -> tuple[int, ...]:
    """Among equals, a copy that repairs several faults saves lines."""
    if edit.rank.tier > Tier.COPY:
        return (edit.rank,)
    return edit.rank, edit.loops, -faults


def _faults_repaired(options: Options) -> dict[Edit, set[Fault]]:
    with_same_save = defaultdict(list)
    for fault in options:
        with_same_save[saved_sites(fault)].append(fault)
    repairs: dict[Edit, set[Fault]] = defaultdict(set)
    for fault, edits in options.items():
        for edit in edits:
            repairs[edit].add(fault)
            if _shields(edit, fault):
                others = with_same_save[saved_sites(fault)]
                repairs[edit].update(other for other in others if _is_shielded(other, edit))
    return repairs


def _needed(chosen: Iterable[Edit], repairs: Mapping[Edit, set[Fault]]) -> list[Edit]:
    """An edit is spare if later choices repair all its faults too."""
    times_repaired = Counter(fault for edit in chosen for fault in repairs[edit])
    needed = []
    for edit in chosen:
        if all(times_repaired[fault] > 1 for fault in repairs[edit]):
            times_repaired.subtract(repairs[edit])
        else:
            needed.append(edit)
    return needed


def _shields(edit: Edit, fault: Fault) -> bool:
    """A copy protects only what was saved before it. In a loop, the save may stand below."""
    if edit.shields is None or not fault.saved:
        return False
    unit, lines = edit.shields
    writes = [frame.site for frame in fault.written if frame.site.unit == unit]
    first_write = min((site.end_line for site in writes if site.line in lines), default=lines.start)
    below = range(first_write + 1, lines.stop)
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
        for change in edit.changes:
            if any(clash(change, earlier) for earlier in self._changes[self._place(change)]):
                return False
        return True
