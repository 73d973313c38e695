"""Runs edited source against the reference, and says whether it is the same program."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from depinplace.diagnosis.subject import Subject
from depinplace.findings import Verification
from depinplace.protocol.programs import Entry
from depinplace.protocol.reference import Comparison, Replay, Values
from depinplace.protocol.run import Outcome, Plan
from depinplace.repair.calibration import Calibration
from depinplace.repair.edited import in_original
from depinplace.repair.irreproducible import likely_cause
from depinplace.repair.trial import Trial
from depinplace.sources.documents import Documents
from depinplace.targets.runs import Run, Runner
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.places import Line, Unit
from depinplace_codemods.source.text import Edited

_TRACEBACK_LINE = re.compile(r'File "(.+?)(?::cell (\d+))?", line (\d+)')
_STILL_RAISES = re.compile("in-?place|single memory location|graph a second time|[Ii]nference tensors")


@dataclass
class Verdict:
    failure: str = ""
    differs: bool = False  # it ran, and gave other numbers
    still_raises: bool = False
    crashed_at: Line | None = None
    remaining: list[Fault] = field(default_factory=list)  # after a traced run, placed in the original source
    verifications: list[Verification] = field(default_factory=list)


class Verifier:
    def __init__(self, runner: Runner, documents: Documents, subjects: Sequence[Subject]) -> None:
        self._runner, self._documents, self._subjects = runner, documents, subjects

    def verify(self, edits: Sequence[Edit], traced: bool) -> Verdict:
        """With `traced`, the faults that are left are bridged and listed. Without, PyTorch is on its own."""
        if traced and not edits:
            return self._verify_unedited()
        trial = Trial(self._documents, edits)
        remaining: list[Fault] = []
        verifications = []
        for subject in self._subjects:
            if edits and subject.files.isdisjoint(trial.files):
                remaining += subject.faults
                continue
            if Calibration(self._runner, subject).lost_reference:
                return Verdict("the unedited program ended otherwise when it was recorded again")
            reference = _reference_of(subject)
            bridged = traced and bool(subject.faults)
            run = self._run_through_noise(subject, trial.plan(reference.plan, bridged), trial.files)
            if rejection := _rejection(reference, run, trial.edited):
                return rejection
            remaining += [in_original(fault, trial.edited) for fault in run.faults]
            verifications.append(_summary(_name_of_check(edits, bridged), run))
            if not bridged and any(outcome.process.used_compile for outcome in run.outcomes):
                compiled = self._runner.run(subject.target, trial.compiled_plan(reference.plan), trial.files)
                if compiled.failure and not compiled.tests_failed:
                    return Verdict(f"it does not run under torch.compile: {_last_line(compiled)}")
                verifications.append(_summary("compiled", compiled))
        return Verdict(remaining=remaining, verifications=verifications)

    def measure(self, edits: Sequence[Edit]) -> str | None:
        """What the edits change on plain PyTorch, in the user's terms. None if the program does not run."""
        trial = Trial(self._documents, edits)
        effect = ""
        for subject in self._subjects:
            if subject.files.isdisjoint(trial.files):
                continue
            reference = _reference_of(subject)
            run = self._run_through_noise(subject, trial.measuring_plan(reference.plan), trial.files)
            rejection = _rejection(reference, run, trial.edited)
            if rejection and not rejection.differs:
                return None
            for outcome in _held_to_reference(reference, run):
                effect = effect or outcome.values.effect
        return effect or "the same numbers on this run"

    def against_known_good(self, subject: Subject) -> Verdict:
        """A safe repair equals the reference, so it equals the known-good model if the reference does."""
        reference = _reference_of(subject)
        program = subject.target.plan.program
        assert isinstance(program, Entry)
        plan = replace(
            subject.target.plan,
            program=replace(program, known_good=subject.target.request.reference or ""),
            replay=Replay(reference.plan.folder, Comparison.RESULTS),
        )
        run = self._runner.run(subject.target, plan)
        verdict = _rejection(reference, run, {}) or Verdict()
        verdict.verifications.append(_summary("known-good", run))
        return verdict

    def _run_through_noise(self, subject: Subject, plan: Plan, files: dict[str, bytes]) -> Run:
        """Runs again for as long as the mismatch may have been the program's own noise."""
        assert plan.replay
        reference = _reference_of(subject)
        calibration = Calibration(self._runner, subject)
        while True:
            replay = replace(plan.replay, noise=calibration.noise)
            run = self._runner.run(subject.target, replace(plan, replay=replay), files)
            mismatched = _first_mismatched(reference, run)
            if not mismatched or _crashed(reference, run) or not calibration.may_explain(mismatched):
                return run

    def _verify_unedited(self) -> Verdict:
        remaining = []
        for subject in self._subjects:
            run = Calibration(self._runner, subject).second_run()
            if rejection := _rejection(_reference_of(subject), run, {}):
                if cause := likely_cause(subject, self._documents):
                    rejection.failure += f". {cause}"
                return rejection
            remaining += run.faults
        return Verdict(remaining=remaining)


def _reference_of(subject: Subject) -> Run:
    assert subject.run is not None
    return subject.run


def _name_of_check(edits: Sequence[Edit], bridged: bool) -> str:
    if not all(edit.safe for edit in edits):
        return "unsafe"
    return "bridged" if bridged else "plain"


def _trained(run: Run) -> set[str]:
    return {outcome.process.label for outcome in run.outcomes if outcome.extent.backwards}


def _held_to_reference(reference: Run, run: Run) -> Iterator[Outcome]:
    """Pool workers take their tasks by timing, so of the child processes only those that train count."""
    trained = _trained(reference) | _trained(run)
    for outcome in run.outcomes:
        if outcome.process.label in trained or not outcome.process.is_child:
            yield outcome


def _first_mismatched(reference: Run, run: Run) -> Values | None:
    """A process that left at its mismatch is why the others have missing values."""
    mismatched = [outcome.values for outcome in _held_to_reference(reference, run) if outcome.values.mismatch]
    return max(mismatched, key=lambda values: values.left_early, default=None)


def _crashed(reference: Run, run: Run) -> bool:
    mismatched = _first_mismatched(reference, run)
    if mismatched and mismatched.left_early:
        return False
    return bool(run.failure) and not (run.tests_failed and reference.tests_failed)


def _rejection(reference: Run, run: Run, edited: dict[Unit, Edited]) -> Verdict | None:
    """None if the run did what the reference did."""
    for outcome in run.outcomes:
        if outcome.trace.raised:
            return Verdict(f"PyTorch still raises: {outcome.trace.raised}", still_raises=True)
    if _crashed(reference, run):
        error = _last_line(run)
        still_raises = bool(_STILL_RAISES.search(error))
        return Verdict(f"it fails: {error}", still_raises=still_raises, crashed_at=_crash_line(run, edited))
    if mismatched := _first_mismatched(reference, run):
        return Verdict(mismatched.mismatch, differs=True)
    finished = {outcome.process.label for outcome in run.outcomes if outcome.process.finished}
    if _trained(reference) - finished:
        return Verdict("a process that trained in the reference run did not train")
    return None


def _last_line(run: Run) -> str:
    reported = any(outcome.process.error for outcome in run.outcomes)
    if run.last_error and run.status and not reported:
        return run.last_error
    return run.failure


def _crash_line(run: Run, edited: dict[Unit, Edited]) -> Line | None:
    for path, cell, line in reversed(_TRACEBACK_LINE.findall(run.output)):
        unit = Unit(path, int(cell) if cell else None)
        if unit in edited and int(line) <= len(edited[unit].origins):
            return unit, edited[unit].origins[int(line) - 1]
    return None


def _summary(check: str, run: Run) -> Verification:
    counts: Counter[str] = Counter()
    device, largest_error = "", 0.0
    for outcome in run.outcomes:
        counts += outcome.values.compared
        device = device or outcome.process.device
        largest_error = max(largest_error, outcome.values.largest_error)
    outputs = counts["output"] or counts["root"]
    gradients = sum(count for kind, count in counts.items() if "gradient" in kind)
    others = counts.total() - outputs - gradients
    return Verification(check, device or "cpu", outputs, gradients, others, largest_error)
