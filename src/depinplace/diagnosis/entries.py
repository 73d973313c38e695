"""Turns a target into subjects: a file into its modules, and an entry into one with all its arguments."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from depinplace.diagnosis.subject import Subject
from depinplace.diagnosis.traced_run import trace
from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.programs import Entry, Guess, ListModules, Script
from depinplace.protocol.tracing import TracePlan
from depinplace.targets.runs import Runner
from depinplace.targets.target import Target, entry_of


def diagnose(runner: Runner, target: Target, record: bool) -> Iterator[Subject]:
    program = target.plan.program
    if not isinstance(program, Script) or not target.defines_classes:
        yield _diagnose_one(runner, target, record)
        return
    subject = None if target.only_defines else _diagnose_one(runner, target, record)
    if subject and subject.run and (subject.run.backwards or subject.run.failure or subject.faults):
        yield subject
        return
    listing = runner.run(target, replace(target.plan, program=ListModules(program.path)))
    names = next((outcome.answer for outcome in listing.outcomes if outcome.answer), ())
    if not names:
        yield subject or _diagnose_one(runner, target, record)
    subjects = []
    for name in names:
        plan = replace(target.plan, program=entry_of(target.request, name))
        subjects.append(
            _diagnose_one(runner, replace(target, name=f"{target.name} --entry {name}", plan=plan), record)
        )
        subjects[-1].is_expanded = True
    checked = (o for s in subjects if not s.error for o in s.outcomes)
    covered = {name for outcome in checked for name in outcome.answer}
    for name, subject in zip(names, subjects, strict=True):
        if subject.error and name in covered and not subject.faults:
            runner.notes[f"{name} could not be run alone. It was checked as a part of another module."] = None
        else:
            yield subject


def _diagnose_one(runner: Runner, target: Target, record: bool) -> Subject:
    program = target.plan.program
    try:
        if isinstance(program, Entry) and (program.init is None or not program.inputs):
            guess = runner.run(
                target, replace(target.plan, program=Guess(program), trace=TracePlan(thorough=True))
            )
            if guess.failure:
                return Subject(target, error=guess.failure, output=guess.output)
            entry = next(outcome.answer for outcome in guess.outcomes if outcome.answer)
            target = replace(target, plan=replace(target.plan, program=entry))
        return trace(runner, target, record)
    except CannotCheck as error:
        return Subject(target, error=str(error))
