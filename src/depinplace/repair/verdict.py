"""Runs edited source against the reference, and says whether it is the same program."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from depinplace.diagnosis.subject import Subject
from depinplace.findings import Verification
from depinplace.protocol.programs import Entry
from depinplace.protocol.reference import Comparison, Replay
from depinplace.protocol.run import Plan
from depinplace.repair.edited import apply, in_original
from depinplace.sources.documents import Documents
from depinplace.targets.runs import Run, Runner
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.places import Line, Unit
from depinplace_codemods.source.text import Edit, Edited

_TRACEBACK_LINE = re.compile(r'File "(.+?)(?::cell (\d+))?", line (\d+)')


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
        edited = apply(self._documents, edits)
        files = self._documents.edited({unit: new.text for unit, new in edited.items()})
        verdict = Verdict()
        for subject in self._subjects:
            assert subject.run is not None
            if edits and subject.files.isdisjoint(files):
                verdict.remaining += subject.faults
                continue
            bridged = traced and bool(subject.faults or not edits)
            plan = _plan(subject, edits, edited, bridged)
            run = self._runner.run(subject.target, plan, files)
            _judge(verdict, subject.run, run, edited)
            if verdict.failure:
                break
            left = [in_original(fault, edited) for fault in run.faults]
            verdict.remaining += left
            check = "unsafe" if not all(edit.safe for edit in edits) else "bridged" if bridged else "plain"
            verdict.verifications.append(_summary(check, run))
            if not bridged and any(outcome.process.used_compile for outcome in run.outcomes):
                assert plan.replay
                compiled = replace(plan, compiled=True, replay=replace(plan.replay, comparison=None))
                self._also_compiled(verdict, subject, compiled, files)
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


def _plan(subject: Subject, edits: Sequence[Edit], edited: dict[Unit, Edited], bridged: bool) -> Plan:
    assert subject.run is not None and subject.run.plan.trace is not None
    unsafe = [edit for edit in edits if not edit.safe]
    weak = Comparison.FIRST_STEP if all(edit.keeps_first_step for edit in unsafe) else Comparison.FIRST_LOSS
    expands = {
        (unit, number)
        for unit, line in subject.run.plan.trace.bridge_expands
        for number in (_new_lines(edited[unit], line) if unit in edited else [line])
    }
    trace = replace(subject.run.plan.trace, bridge_expands=frozenset(expands))
    replay = Replay(
        subject.run.plan.folder,
        comparison=weak if unsafe else Comparison.FULL,
        origins={unit: new.origins for unit, new in edited.items()},
        split_roots=frozenset(line for edit in edits for line in edit.split_roots),
        limits_backward=any(edit.limits_backward for edit in edits),
    )
    return replace(subject.run.plan, trace=trace if bridged else None, record=False, replay=replay)


def _new_lines(edited: Edited, original: int) -> list[int]:
    return [number for number, origin in enumerate(edited.origins, 1) if origin == original]


def _judge(verdict: Verdict, reference: Run, run: Run, edited: dict[Unit, Edited]) -> None:
    # Pool workers take their tasks by timing, so only the processes that train are held to the reference.
    trained = {outcome.process.label for outcome in reference.outcomes if outcome.extent.backwards}
    compared = [
        o for o in run.outcomes if o.process.label in trained or o.extent.backwards or not o.process.is_child
    ]
    early = next(
        (
            outcome.values.mismatch
            for outcome in compared
            if outcome.values.mismatch and outcome.values.left_early
        ),
        "",
    )
    if raised := next((outcome.trace.raised for outcome in run.outcomes if outcome.trace.raised), ""):
        verdict.failure, verdict.still_raises = f"PyTorch still raises: {raised}", True
    elif run.failure and not early and not (run.tests_failed and reference.tests_failed):
        verdict.failure = f"it fails: {_last_line(run)}"
        verdict.still_raises = bool(re.search("in-?place|single memory location", _last_line(run)))
        verdict.crashed_at = _crash_line(run, edited)
    elif mismatch := early or next(
        (outcome.values.mismatch for outcome in compared if outcome.values.mismatch), ""
    ):
        verdict.failure, verdict.differs = mismatch, True
    elif trained - {outcome.process.label for outcome in run.outcomes if outcome.process.finished}:
        verdict.failure = "a process that trained in the reference run did not train"


def _last_line(run: Run) -> str:
    errors = [
        line for line in run.output.splitlines() if re.match(r"(\[\w+\]: )?[\w.]*(Error|Exception)\b", line)
    ]
    reported = any(outcome.process.error for outcome in run.outcomes)
    return errors[-1][:300] if errors and run.status and not reported else run.failure


def _crash_line(run: Run, edited: dict[Unit, Edited]) -> Line | None:
    for path, cell, line in reversed(_TRACEBACK_LINE.findall(run.output)):
        if (new := edited.get(unit := Unit(path, int(cell) if cell else None))) and int(line) <= len(
            new.origins
        ):
            return unit, new.origins[int(line) - 1]
    return None


def _summary(check: str, run: Run) -> Verification:
    counts = sum((outcome.values.compared for outcome in run.outcomes), Counter[str]())
    outputs = counts["output"] or counts["root"]
    gradients = sum(count for kind, count in counts.items() if "gradient" in kind)
    return Verification(
        check,
        next((outcome.process.device for outcome in run.outcomes if outcome.process.device), "cpu"),
        outputs,
        gradients,
        counts.total() - outputs - gradients,
        max((outcome.values.largest_error for outcome in run.outcomes), default=0.0),
    )
