"""Says what a run that was stopped early has left unchecked."""

from __future__ import annotations

from depinplace.diagnosis.subject import Subject
from depinplace.sources.documents import display
from depinplace.targets.runs import Runner


def note_unchecked(runner: Runner, subject: Subject) -> None:
    for unit, line in sorted(
        {line for outcome in subject.outcomes for line in outcome.extent.skipped_backwards}
    ):
        place = display(unit.path) + f":cell {unit.cell}" * bool(unit.cell)
        note = f"Not checked, as the run was stopped before it: the backward pass at {place}:{line}. Raise --steps."
        runner.notes[note] = None
