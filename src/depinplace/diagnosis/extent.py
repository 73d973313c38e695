"""Says what a run that was cut short has left unchecked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from depinplace.diagnosis.subject import Subject
from depinplace.report.wording import CUT_SHORT, listed
from depinplace.sources.documents import display
from depinplace.targets.result import Run
from depinplace.targets.runs import Runner
from depinplace.targets.target import Target
from depinplace_codemods.facts.places import Line


def again_without_cuts(runner: Runner, target: Target, run: Run) -> Run:
    """A program that a cut breaks in the middle of its training gets half as long again, undisturbed."""
    budget = run.plan.budget
    broke = any(outcome.extent.failed_in_cut_loop for outcome in run.outcomes)
    if not (budget and broke and run.failed_after_cut) or run.faults:
        return run
    runner.note(
        f"{target.name} failed after one of its loops was cut short ({run.last_error}), so it was run again "
        "with whole loops. Later epochs may not have been reached."
    )
    return runner.run(target, replace(run.plan, survives_cuts=False, budget=budget.halved()))


def note_unchecked(runner: Runner, subject: Subject) -> None:
    """With the user's own `--steps`, the run went as far as was asked."""
    run = subject.run
    if run is None or subject.error:
        return
    if run.failed_after_cut:
        runner.note(
            f"{subject.target.name} failed after depinplace had cut a loop short, which may be the cause: "
            f"{run.last_error}"
        )
    training, suspects = _left_by_cuts(run)
    parts = []
    if training:
        parts.append(f"the training at {_places(training)}")
    if suspects and not subject.faults:
        parts.append(f"a backward pass that may need what is overwritten at {_places(suspects)}")
    if run.failed_after_cut and run.has_stopped_a_process:
        parts.append("the rest of the program, which fails without the end of the training")
    if not parts:
        return
    sentence = f"{CUT_SHORT} before {' and '.join(parts)}. --steps all runs it to its end"
    if subject.target.plan.steps:
        runner.note(f"{sentence}.")
    else:
        subject.unchecked = f"{sentence}, and --steps N accepts a shorter run."


def _left_by_cuts(run: Run) -> tuple[set[Line], set[Line]]:
    training: set[Line] = set()
    suspects: set[Line] = set()
    for outcome in run.outcomes:
        extent = outcome.extent
        if extent.stops:
            training |= extent.awaited
            suspects.update((site.unit, site.line) for site in outcome.trace.suspects)
        if extent.was_stopped or run.failed_after_cut:
            training |= extent.calls_ahead
    for outcome in run.outcomes:  # another process may have run it
        training = {line for line in training if not outcome.extent.in_place_lines.get(line)}
    return training, suspects


def _places(lines: Iterable[Line]) -> str:
    names = []
    for unit, number in sorted(lines, key=source_order):
        cell = f":cell {unit.cell}" if unit.cell else ""
        names.append(f"{display(unit.path)}{cell}:{number}")
    return listed(names)


def source_order(line: Line) -> tuple[str, int, int]:
    unit, number = line
    return unit.path, unit.cell or 0, number
