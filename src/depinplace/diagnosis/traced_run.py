"""The traced run of a target: its faults, and the reference that repairs are held to."""

from __future__ import annotations

from dataclasses import replace

from depinplace.diagnosis import extent
from depinplace.diagnosis.subject import Subject
from depinplace.protocol.programs import Entry, Notebook
from depinplace.protocol.reference import Comparison, Replay
from depinplace.protocol.run import Outcome
from depinplace.protocol.tracing import TracePlan
from depinplace.targets.runs import Runner
from depinplace.targets.target import Target
from depinplace_codemods.facts.faults import Backward, Fault, Frame, Kind

_MOST_BRIDGING_RUNS = 8
# What PyTorch raises where a run with shortcuts has no kernel or no bridge.
_REFUSALS = (
    "has been modified inplace",
    "is being modified inplace",
    "is being used in an in-place operation",
)


def trace(runner: Runner, target: Target, record: bool) -> Subject:
    plan = TracePlan()
    for _ in range(_MOST_BRIDGING_RUNS):
        run = runner.run(target, replace(target.plan, trace=plan, record=record))
        asked = not all(fault.bridged for fault in run.faults)
        refused = asked or bool(run.status and any(text in run.output for text in _REFUSALS))
        expands = plan.bridge_expands.union(*(outcome.trace.expands for outcome in run.outcomes))
        bridged = replace(plan, thorough=plan.thorough or refused, bridge_expands=expands)
        if bridged == plan:
            break
        plan = bridged
    subject = Subject(target, run, faults=tuple(run.faults))
    if raised := next((outcome for outcome in run.outcomes if outcome.trace.raised), None):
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
    extent.note_unchecked(runner, subject)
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
    stack = (Frame(outcome.trace.raised_at),) if outcome.trace.raised_at else ()
    return Fault(Kind.UNTRACED, None, backward=Backward(stack), tensor=outcome.trace.raised, bridged=False)


def _confirm_silent(runner: Runner, subject: Subject) -> None:
    """Where the tracer could not repeat the backward pass, a plain run shows whether the gradients differ."""
    assert subject.run is not None
    faults, target = subject.faults, subject.target
    if not faults or any(f.kind is not Kind.SILENT or f.gradient_error or not f.bridged for f in faults):
        return
    reference = (
        subject.run if subject.run.plan.record else runner.run(target, replace(subject.run.plan, record=True))
    )
    plain = runner.run(target, replace(target.plan, replay=Replay(reference.plan.folder, Comparison.FULL)))
    if not plain.failure and not any(outcome.values.mismatch for outcome in plain.outcomes):
        subject.faults = ()
    elif errors := [outcome.values.gradient_gap for outcome in plain.outcomes if outcome.values.gradient_gap]:
        subject.faults = tuple(replace(fault, gradient_error=max(errors)) for fault in faults)


def _check_compiled(runner: Runner, subject: Subject) -> None:
    """A compiled graph saves other tensors than eager code does, so it can have faults of its own."""
    assert subject.run is not None
    if subject.faults or not any(outcome.process.used_compile for outcome in subject.run.outcomes):
        return
    run = runner.run(
        subject.target, replace(subject.target.plan, compiled=True, replay=Replay(subject.run.plan.folder))
    )
    if raised := next((outcome for outcome in run.outcomes if outcome.trace.raised), None):
        subject.faults = (_untraced(raised),)
    elif run.failure:
        subject.error, subject.output = f"No fault in eager mode, but compiled: {run.failure}", run.output
