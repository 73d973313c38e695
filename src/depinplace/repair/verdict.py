"""Runs edited source against the reference, and says whether it is the same program."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from depinplace.diagnosis.subject import Subject
from depinplace.findings import Verification
from depinplace.protocol.programs import Entry
from depinplace.protocol.reference import Comparison, Purpose, Replay, Values
from depinplace.protocol.run import Outcome, Plan
from depinplace.protocol.tracing import TracePlan
from depinplace.repair.calibration import Calibration, unrecorded_lines
from depinplace.repair.edited import apply, in_original
from depinplace.sources.documents import Documents
from depinplace.targets.runs import Run, Runner
from depinplace_codemods.edits import Edit, Insert, Move
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.places import Line, Unit
from depinplace_codemods.source.text import Edited, split_lines

_TRACEBACK_LINE = re.compile(r'File "(.+?)(?::cell (\d+))?", line (\d+)')
_ERROR_LINE = re.compile(r"(\[\w+\]: )?[\w.]*(Error|Exception)\b")
_STILL_RAISES = re.compile("in-?place|single memory location|graph a second time|[Ii]nference tensors")
_ASSIGNED = re.compile(r"(?:^\s*(?:for |with .* as )?|; )([\w, ()*]+?)\s*(?:=(?!=)| in |:\s*$)")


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
        edited = apply(self._documents, edits)
        files = self._documents.edited({unit: new.text for unit, new in edited.items()})
        verdict = Verdict()
        for subject in self._subjects:
            assert subject.run is not None
            if edits and subject.files.isdisjoint(files):
                verdict.remaining += subject.faults
                continue
            bridged = traced and bool(subject.faults)
            replay = _replay(subject.run, edits, edited, _comparison(edits))
            trace = _trace_plan(subject.run, edited) if bridged else None
            run = self._compare(subject, replace(subject.run.plan, trace=trace), replay, files)
            _judge(verdict, subject.run, run, edited)
            if verdict.failure:
                break
            verdict.remaining += [in_original(fault, edited) for fault in run.faults]
            verdict.verifications.append(_summary(_name_of_check(edits, bridged), run))
            if not bridged and any(outcome.process.used_compile for outcome in run.outcomes):
                compiled = replace(run.plan, compiled=True, replay=replace(replay, comparison=None))
                self._also_compiled(verdict, subject, compiled, files)
        return verdict

    def measure(self, edits: Sequence[Edit]) -> str | None:
        """What the edits change on plain PyTorch, in the user's terms. None if the program does not run."""
        edited = apply(self._documents, edits)
        files = self._documents.edited({unit: new.text for unit, new in edited.items()})
        effects = []
        for subject in self._subjects:
            assert subject.run is not None
            if subject.files.isdisjoint(files):
                continue
            replay = _replay(subject.run, edits, edited, Comparison.FULL)
            replay = replace(replay, purpose=Purpose.MEASURE_EFFECT)
            run = self._compare(subject, replace(subject.run.plan, trace=None), replay, files)
            verdict = Verdict()
            _judge(verdict, subject.run, run, edited)
            if verdict.failure and not verdict.differs:
                return None
            effects += [outcome.values.effect for outcome in _held_to_reference(subject.run, run)]
        return next(filter(None, effects), "the same numbers on this run")

    def _compare(self, subject: Subject, plan: Plan, replay: Replay, files: dict[str, bytes]) -> Run:
        """Runs again for as long as the mismatch may have been the program's own noise."""
        assert subject.run is not None
        calibration = Calibration(self._runner, subject)
        while True:
            replay = replace(replay, noise=calibration.noise)
            run = self._runner.run(subject.target, replace(plan, record=False, replay=replay), files)
            mismatched = _first_mismatched(subject.run, run)
            if not mismatched or _crashed(subject.run, run) or not calibration.may_explain(mismatched):
                return run

    def _verify_unedited(self) -> Verdict:
        verdict = Verdict()
        for subject in self._subjects:
            assert subject.run is not None
            run = Calibration(self._runner, subject).second_run()
            _judge(verdict, subject.run, run, {})
            if verdict.failure:
                if lines := unrecorded_lines(subject, self._documents):
                    verdict.failure += f". The cause may be at {', '.join(lines)}"
                break
            verdict.remaining += run.faults
        return verdict

    def _also_compiled(self, verdict: Verdict, subject: Subject, plan: Plan, files: dict[str, bytes]) -> None:
        run = self._runner.run(subject.target, plan, files)
        if run.failure and not run.tests_failed:
            verdict.failure = f"it does not run under torch.compile: {_last_line(run)}"
        else:
            verdict.verifications.append(_summary("compiled", run))

    def against_known_good(self, subject: Subject) -> Verdict:
        """A safe repair equals the reference, so it equals the known-good model if the reference does."""
        program = subject.target.plan.program
        assert subject.run is not None and isinstance(program, Entry)
        stand_in = replace(program, known_good=subject.target.request.reference or "")
        plan = replace(
            subject.target.plan, program=stand_in, replay=Replay(subject.run.plan.folder, Comparison.RESULTS)
        )
        run = self._runner.run(subject.target, plan)
        verdict = Verdict(verifications=[_summary("known-good", run)])
        _judge(verdict, subject.run, run, {})
        return verdict


def _comparison(edits: Sequence[Edit]) -> Comparison:
    unsafe = [edit for edit in edits if not edit.safe]
    if not unsafe:
        return Comparison.FULL
    if not all(edit.keeps_first_loss for edit in unsafe):
        return Comparison.TRAINED
    if all(edit.keeps_first_step for edit in unsafe):
        return Comparison.FIRST_STEP
    return Comparison.FIRST_LOSS


def _name_of_check(edits: Sequence[Edit], bridged: bool) -> str:
    if not all(edit.safe for edit in edits):
        return "unsafe"
    return "bridged" if bridged else "plain"


def _replay(
    reference: Run, edits: Sequence[Edit], edited: dict[Unit, Edited], comparison: Comparison
) -> Replay:
    split_roots: set[Line] = set()
    for edit in edits:
        split_roots.update(edit.split_roots)
    return Replay(
        reference.plan.folder,
        comparison,
        origins={unit: new.origins for unit, new in edited.items()},
        split_roots=frozenset(split_roots),
        limits_backward=any(edit.limits_backward for edit in edits),
        refutes=comparison is Comparison.FULL,
        rebound=frozenset(_rebound_names(edits, edited)),
    )


def _rebound_names(edits: Sequence[Edit], edited: dict[Unit, Edited]) -> Iterator[str]:
    """Of two updates that both assign `loss`, a repair may change which is the last."""
    for edit in edits:
        for change in edit.changes:
            new = edited[change.unit]
            if isinstance(change, Insert):
                lines = list(change.lines)
            else:
                old = range(change.first, change.last + 1) if isinstance(change, Move) else [change.line]
                pairs = zip(split_lines(new.text), new.origins, strict=False)
                lines = [line for line, origin in pairs if origin in old]
            for line in lines:
                for targets in _ASSIGNED.findall(line):
                    yield from re.findall(r"\w+", targets)


def _trace_plan(reference: Run, edited: dict[Unit, Edited]) -> TracePlan:
    """The reference's, with its lines where the edits have put them."""
    trace = reference.plan.trace
    assert trace is not None
    expands = set()
    for unit, line in trace.bridge_expands:
        if unit not in edited:
            expands.add((unit, line))
            continue
        for number, origin in enumerate(edited[unit].origins, 1):
            if origin == line:
                expands.add((unit, number))
    return replace(trace, bridge_expands=frozenset(expands))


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


def _judge(verdict: Verdict, reference: Run, run: Run, edited: dict[Unit, Edited]) -> None:
    raised = [outcome.trace.raised for outcome in run.outcomes if outcome.trace.raised]
    finished = {outcome.process.label for outcome in run.outcomes if outcome.process.finished}
    if raised:
        verdict.failure = f"PyTorch still raises: {raised[0]}"
        verdict.still_raises = True
    elif _crashed(reference, run):
        verdict.failure = f"it fails: {_last_line(run)}"
        verdict.still_raises = bool(_STILL_RAISES.search(_last_line(run)))
        verdict.crashed_at = _crash_line(run, edited)
    elif mismatched := _first_mismatched(reference, run):
        verdict.failure = mismatched.mismatch
        verdict.differs = True
    elif _trained(reference) - finished:
        verdict.failure = "a process that trained in the reference run did not train"


def _last_line(run: Run) -> str:
    errors = list(filter(_ERROR_LINE.match, run.output.splitlines()))
    reported = any(outcome.process.error for outcome in run.outcomes)
    if errors and run.status and not reported:
        return errors[-1][:300]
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
