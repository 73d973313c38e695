"""The traced run of a target: its faults, and the reference that repairs are held to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from depinplace._protocol import (
    CannotCheck,
    Comparison,
    Entry,
    Guess,
    ListModules,
    Notebook,
    Outcome,
    Script,
    as_flags,
)
from depinplace.findings import TargetResult
from depinplace.sources.documents import display
from depinplace.targets.runs import Run, Runner
from depinplace.targets.target import Target, entry_of
from depinplace_codemods.facts import Backward, Fault, Frame, Kind

_MOST_BRIDGING_RUNS = 8
# What PyTorch raises where a run with shortcuts has no kernel or no bridge.
_REFUSALS = (
    "has been modified inplace",
    "is being modified inplace",
    "is being used in an in-place operation",
)


@dataclass
class Subject:
    """A target and what its traced run showed."""

    target: Target
    run: Run | None = None
    error: str = ""
    output: str = ""
    faults: tuple[Fault, ...] = ()
    is_expanded: bool = False  # one of all the modules in a file

    @property
    def outcomes(self) -> tuple[Outcome, ...]:
        return self.run.outcomes if self.run else ()

    @cached_property
    def files(self) -> set[str]:
        """The user's files that it loads. pytest loads test files by itself, so they show by their lines."""
        outcomes = self.outcomes
        seen = {unit.path for outcome in outcomes for unit, _ in (*outcome.in_place_lines, *outcome.wrote)}
        saving = {frame.site.unit.path for fault in self.faults for frame in (*fault.written, *fault.saved)}
        return seen.union(saving, *(outcome.files for outcome in outcomes))

    @property
    def result(self) -> TargetResult:
        program = self.target.plan.program
        outcomes = self.outcomes
        return TargetResult(
            name=self.target.name,
            status="unchecked" if self.error else "faulty" if self.faults else "clean",
            error=self.error,
            output=self.output,
            flags=as_flags(program.init, program.inputs) if isinstance(program, Entry) else "",
            device=next((outcome.device for outcome in outcomes if outcome.device), ""),
            backwards=max((outcome.backwards for outcome in outcomes), default=0),
            steps=max((outcome.steps for outcome in outcomes), default=0),
            stopped=any(outcome.stops for outcome in outcomes),
        )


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
    covered = {name for outcome in checked for name in outcome.modules_run}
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
                target, replace(target.plan, program=Guess(program), trace=True, thorough=True)
            )
            if guess.failure:
                return Subject(target, error=guess.failure, output=guess.output)
            entry = next(outcome.answer for outcome in guess.outcomes if outcome.answer)
            target = replace(target, plan=replace(target.plan, program=entry))
        return _trace(runner, target, record)
    except CannotCheck as error:
        return Subject(target, error=str(error))


def _trace(runner: Runner, target: Target, record: bool) -> Subject:
    plan = replace(target.plan, trace=True, record=record)
    for _ in range(_MOST_BRIDGING_RUNS):
        run = runner.run(target, plan)
        asked = not all(fault.bridged for fault in run.faults)
        refused = asked or bool(run.status and any(text in run.output for text in _REFUSALS))
        expands = plan.bridge_expands.union(*(outcome.expands for outcome in run.outcomes))
        bridged = replace(plan, thorough=plan.thorough or refused, bridge_expands=expands)
        if bridged == plan:
            break
        plan = bridged
    subject = Subject(target, run, faults=tuple(run.faults))
    if raised := next((outcome for outcome in run.outcomes if outcome.raised), None):
        subject.error = (
            "PyTorch raised its in-place error where no saved-tensor hook may run, as inside a torch.func "
            "transform, so the fault cannot be traced. Call that code without the transform to find the line."
        )
        subject.faults += (_untraced(raised),)
    elif run.failure and not (run.tests_failed and subject.faults):
        subject.error = run.failure
    elif not run.backwards and not subject.faults:
        subject.error = _no_backward(target)
    elif run.tests_failed:
        runner.notes[f"{target.name}: some tests fail for reasons other than these faults."] = None
    for unit, line in sorted({line for outcome in run.outcomes for line in outcome.skipped_backwards}):
        place = display(unit.path) + f":cell {unit.cell}" * bool(unit.cell)
        note = f"Not checked, as the run was stopped before it: the backward pass at {place}:{line}. Raise --steps."
        runner.notes[note] = None
    subject.output = run.output if subject.error and run.status != 0 else ""
    if not subject.error:
        _confirm_silent(runner, subject)
        _check_compiled(runner, subject)
    return subject


def _no_backward(target: Target) -> str:
    if isinstance(target.plan.program, Entry):
        return "No output of the model needs a gradient, so there was no backward pass to check."
    advice = "Give a command that trains, or name a model with --entry."
    if isinstance(target.plan.program, Notebook):
        advice = "Add a cell that calls `backward()`."
    return f"The run reached no backward pass, so nothing was checked. {advice}"


def _untraced(outcome: Outcome) -> Fault:
    stack = (Frame(outcome.raised_at),) if outcome.raised_at else ()
    return Fault(Kind.UNTRACED, None, backward=Backward(stack), tensor=outcome.raised, bridged=False)


def _confirm_silent(runner: Runner, subject: Subject) -> None:
    """Where the tracer could not repeat the backward pass, a plain run shows whether the gradients differ."""
    assert subject.run is not None
    faults, target = subject.faults, subject.target
    if not faults or any(f.kind is not Kind.SILENT or f.gradient_error or not f.bridged for f in faults):
        return
    reference = (
        subject.run if subject.run.plan.record else runner.run(target, replace(subject.run.plan, record=True))
    )
    plain = runner.run(
        target, replace(target.plan, reference=reference.plan.folder, comparison=Comparison.FULL)
    )
    if not plain.failure and not any(outcome.mismatch for outcome in plain.outcomes):
        subject.faults = ()
    elif errors := [outcome.gradient_gap for outcome in plain.outcomes if outcome.gradient_gap]:
        subject.faults = tuple(replace(fault, gradient_error=max(errors)) for fault in faults)


def _check_compiled(runner: Runner, subject: Subject) -> None:
    """A compiled graph saves other tensors than eager code does, so it can have faults of its own."""
    assert subject.run is not None
    if subject.faults or not any(outcome.used_compile for outcome in subject.run.outcomes):
        return
    run = runner.run(
        subject.target, replace(subject.target.plan, compiled=True, reference=subject.run.plan.folder)
    )
    if raised := next((outcome for outcome in run.outcomes if outcome.raised), None):
        subject.faults = (_untraced(raised),)
    elif run.failure:
        subject.error, subject.output = f"No fault in eager mode, but compiled: {run.failure}", run.output
