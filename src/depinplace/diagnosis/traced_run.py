"""The traced run of a target: its faults, and the reference that repairs are held to."""

from __future__ import annotations

from dataclasses import replace

from depinplace.diagnosis import autograd_errors, bridging, extent
from depinplace.diagnosis.subject import Subject
from depinplace.protocol.programs import Entry, Notebook
from depinplace.protocol.reference import Comparison, Replay
from depinplace.protocol.tracing import TracePlan
from depinplace.targets.runs import Run, Runner
from depinplace.targets.target import Target
from depinplace_codemods.facts.faults import Backward, Fault, Frame, Kind


def trace(runner: Runner, target: Target, record: bool) -> Subject:
    def run_with(plan: TracePlan) -> Run:
        run = runner.run(target, replace(target.plan, trace=plan, record=record))
        return extent.again_without_cuts(runner, target, run)

    run, faults = bridging.bridged_run(run_with)
    subject = Subject(target, run, faults=tuple(faults))
    if untraced := _untraced(run):
        subject.error = (
            "PyTorch raised its in-place error where no saved-tensor hook could run, as inside a torch.func "
            "transform, so the fault cannot be traced. Call that code without the transform to find the line."
        )
        subject.faults += (untraced,)
    elif run.failure and not (run.tests_failed and subject.faults):
        subject.error = autograd_errors.explained(run) or run.failure
    elif not run.backwards and not subject.faults:
        subject.error = _no_backward(target)
    elif run.tests_failed:
        runner.note(f"{target.name}: some tests fail for reasons other than these faults.")
    extent.note_unchecked(runner, subject)
    subject.output = run.output if subject.error and (run.status != 0 or run.failure) else ""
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


def _untraced(run: Run) -> Fault | None:
    for outcome in run.outcomes:
        trace = outcome.trace
        if trace.raised:
            stack = (Frame(trace.raised_at),) if trace.raised_at else ()
            return Fault(Kind.UNTRACED, None, backward=Backward(stack), tensor=trace.raised, bridged=False)
    return None


def _is_unmeasured(fault: Fault) -> bool:
    return fault.kind is Kind.SILENT and fault.bridged and not fault.gradient_error


def _confirm_silent(runner: Runner, subject: Subject) -> None:
    """Where the tracer could not repeat the backward pass, a plain run shows whether the gradients differ."""
    assert subject.run is not None
    faults, target = subject.faults, subject.target
    if not faults or not all(map(_is_unmeasured, faults)):
        return
    reference = subject.run
    if not reference.plan.record:
        reference = runner.run(target, replace(reference.plan, record=True))
    plain = runner.run(target, replace(target.plan, replay=Replay(reference.plan.folder, Comparison.FULL)))
    if not plain.failure and not any(outcome.values.mismatch for outcome in plain.outcomes):
        subject.faults = ()
    elif error := max((outcome.values.gradient_gap or 0 for outcome in plain.outcomes), default=0):
        subject.faults = tuple(replace(fault, gradient_error=error) for fault in faults)


def _check_compiled(runner: Runner, subject: Subject) -> None:
    """A compiled graph saves other tensors than eager code does, so it can have faults of its own."""
    assert subject.run is not None
    if subject.faults or not any(outcome.process.used_compile for outcome in subject.run.outcomes):
        return
    run = runner.run(
        subject.target, replace(subject.target.plan, compiled=True, replay=Replay(subject.run.plan.folder))
    )
    if untraced := _untraced(run):
        subject.faults = (untraced,)
    elif run.failure:
        subject.error, subject.output = f"No fault in eager mode, but compiled: {run.failure}", run.output
