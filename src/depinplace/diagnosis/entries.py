"""Turns a target into subjects: a file into its modules, and an entry into one with all its arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from depinplace.diagnosis.subject import Subject
from depinplace.diagnosis.traced_run import trace
from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.programs import Entry, Guess, ListModules, Script
from depinplace.protocol.tracing import TracePlan
from depinplace.targets.result import Run
from depinplace.targets.runs import Runner
from depinplace.targets.target import Target, entry_of


def diagnose(runner: Runner, target: Target, record: bool) -> Iterator[Subject]:
    """A script that defines modules and trains none of them has each checked as an entry."""
    program = target.plan.program
    if not isinstance(program, Script) or not target.defines_classes:
        yield _diagnose_one(runner, target, record)
        return
    as_script = None
    if not target.only_defines:
        as_script = _diagnose_one(runner, target, record)
        if as_script.run and (as_script.run.backwards or as_script.run.failure or as_script.faults):
            yield as_script
            return
    listing = runner.run(target, replace(target.plan, program=ListModules(program.path)))
    if names := _answer(listing):
        yield from _diagnose_modules(runner, target, names, record)
    else:
        yield as_script or _diagnose_one(runner, target, record)


def _diagnose_modules(
    runner: Runner, target: Target, names: Sequence[str], record: bool
) -> Iterator[Subject]:
    subjects = {}
    checked_classes: set[str] = set()
    for name in names:
        plan = replace(target.plan, program=entry_of(target.request, name))
        entry = replace(target, name=f"{target.name} --entry {name}", plan=plan)
        subject = subjects[name] = _diagnose_one(runner, entry, record)
        subject.is_expanded = True
        if not subject.error:
            for outcome in subject.outcomes:
                checked_classes.update(outcome.answer)
    for name, subject in subjects.items():
        if subject.error and name in checked_classes and not subject.faults:
            runner.note(f"{name} could not be run alone. It was checked as a part of another module.")
        else:
            yield subject


def _diagnose_one(runner: Runner, target: Target, record: bool) -> Subject:
    program = target.plan.program
    try:
        if isinstance(program, Entry) and (program.init is None or not program.inputs):
            plan = replace(target.plan, program=Guess(program), trace=TracePlan(thorough=True))
            guess = runner.run(target, plan)
            if guess.failure:
                return Subject(target, error=guess.failure, output=guess.output)
            target = replace(target, plan=replace(target.plan, program=_answer(guess)))
        return trace(runner, target, record)
    except CannotCheck as error:
        return Subject(target, error=str(error))


def _answer(run: Run) -> Any:
    """Of the process that was asked, and not of a child that it started."""
    return next((outcome.answer for outcome in run.outcomes if outcome.answer), None)
