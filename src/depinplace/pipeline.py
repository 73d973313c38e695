"""One `check` or `fix`, from requests to the report."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from depinplace.diagnosis import entries, explanation, training_scripts
from depinplace.diagnosis.explanation import Explainer, line_of
from depinplace.diagnosis.reach import Reach
from depinplace.diagnosis.subject import Subject
from depinplace.findings import Finding, Verification
from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.programs import Script
from depinplace.protocol.run import Plan
from depinplace.repair.policy import Policy
from depinplace.repair.verdict import Verifier
from depinplace.report import interactive, terminal
from depinplace.report.public import Report
from depinplace.sources import diffs, writing
from depinplace.sources.documents import Documents, display
from depinplace.targets import settings
from depinplace.targets.runs import Runner
from depinplace.targets.servers import Servers
from depinplace.targets.target import Request, Target, name_of, resolve
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.places import Site, Unit

if TYPE_CHECKING:
    from depinplace.repair.repairing import Repairs
    from depinplace.repair.stage import RepairStage


@dataclass(frozen=True)
class Job:
    request: Request
    repair: bool
    dry_run: bool = False
    unsafe_fixes: bool | None = None
    verbose: bool = False
    use: tuple[str, ...] = ()  # the rules to prefer
    interactive: bool = False


def perform(
    job: Job, say: Callable[[str], None] = lambda message: None, shared: Servers | None = None
) -> Report:
    echo = terminal.log if job.verbose else None
    progress = None if job.verbose else say
    try:
        with (
            nullcontext(shared) if shared else closing(Servers()) as servers,
            Runner(servers, echo, progress) as runner,
        ):
            return _Work(job, runner, say).report()
    except CannotCheck as error:
        return Report(error=str(error))
    except OSError as error:
        return Report(
            error=f"Cannot keep the run's temporary files: {error}. Set TMPDIR to a folder with room."
        )


class _Work:
    def __init__(self, job: Job, runner: Runner, say: Callable[[str], None]) -> None:
        self._job, self._runner, self._say = job, runner, say
        self._settings = settings.load(os.getcwd())
        self._documents = Documents()
        self._explainer = Explainer(self._text, self._documents.file_line)
        self._stage: RepairStage | None = None

    def _text(self, unit: Unit) -> str:
        try:
            return self._documents.text(unit)
        except CannotCheck as error:
            self._runner.note(str(error))
            return ""

    def _diagnose(self) -> list[Subject]:
        subjects = []
        for request, folder in self._settings.requests(self._job.request):
            try:
                target = resolve(request, folder, self._documents)
            except CannotCheck as error:
                unresolved = Target(name_of(request, folder), Plan(Script(""), ()), folder, request)
                subjects.append(Subject(unresolved, error=str(error)))
                continue
            self._say(f"Tracing {target.name}")
            self._runner.warm_up(target)
            if self._job.repair:
                self._repair_stage()
            subjects += entries.diagnose(self._runner, target, self._job.repair or bool(request.reference))
        return subjects

    def _repair_stage(self) -> RepairStage:
        """libcst takes a while to import, so `fix` first calls this while torch is starting."""
        if self._stage is None:
            from depinplace.repair import stage

            stage.check_rule_names(self._job.use)
            self._stage = stage.RepairStage(self._runner, self._documents, self._explainer, self._say)
        return self._stage

    def report(self) -> Report:
        subjects = self._diagnose()
        self._runner.note(*training_scripts.suggestions(subjects))
        verifications = [found for subject in subjects for found in self._compare_with_known_good(subject)]
        groups = explanation.by_line(fault for subject in subjects for fault in subject.faults)
        reach = Reach(subjects)
        findings = self._findings(groups, subjects, reach)
        repairs, error = None, ""
        if self._job.repair and findings and not self._runner.interrupted:
            try:
                repairs = self._repair(subjects, findings)
            except KeyboardInterrupt:
                error = "Interrupted. Nothing was written."
        contents = repairs.contents if repairs else {}
        error = error or self._write(contents)
        diff = self._diff(contents)
        written = tuple(map(display, sorted(contents)))
        never_ran = [self._explainer.place(Site(unit, line, line)) for unit, line in reach.never_ran]
        notes = list(self._runner.notes)
        if repairs:
            findings = _with_repairs(findings, repairs, is_written=not error)
            verifications = repairs.verifications + verifications
            notes += repairs.notes
        return Report(
            findings=tuple(findings.values()),
            targets=tuple(subject.result for subject in subjects),
            diff=diff,
            written=() if error or self._job.dry_run else written,
            verifications=tuple(verifications),
            never_ran=tuple(filter(None, never_ran)),
            harmless=reach.harmless,
            suppressed=len(groups) - len(findings),
            runs=self._runner.count,
            notes=tuple(dict.fromkeys(notes)),
            error=error,
            suspects=tuple(filter(None, map(self._explainer.place, reach.suspects))),
        )

    def _findings(
        self, groups: Sequence[Sequence[Fault]], subjects: Sequence[Subject], reach: Reach
    ) -> dict[Hashable, Finding]:
        shown = [faults for faults in groups if not self._explainer.is_suppressed(faults[0])]
        readers = self._repair_stage().readers(subjects) if shown else {}
        findings = {}
        for faults in shown:
            line = line_of(faults[0])
            findings[line] = replace(
                self._explainer.finding(faults),
                targets=tuple(reach.targets[line]),
                ranks=tuple(sorted(reach.ranks[line])),
                reader=readers[line],
            )
        return findings

    def _repair(self, subjects: Sequence[Subject], findings: dict[Hashable, Finding]) -> Repairs:
        job, stage = self._job, self._repair_stage()
        policy = Policy(
            job.dry_run,
            self._settings.unsafe_fixes if job.unsafe_fixes is None else job.unsafe_fixes,
            wants=lambda fault: not self._explainer.is_suppressed(fault),
            may_edit=lambda path: not self._settings.excludes(path),
            use=job.use,
        )
        if not job.interactive:
            return stage.repair(subjects, policy)
        proposals = stage.repair(subjects, replace(policy, dry_run=True, lists_all=True))
        offered = _with_repairs(findings, proposals, is_written=False)
        chosen = interactive.choose(list(offered.values()))
        return stage.repair(subjects, policy.with_answers(offered, chosen))

    def _write(self, contents: Mapping[str, bytes]) -> str:
        """The error, if there is one."""
        if contents and not self._job.dry_run:
            try:
                writing.write_all(self._documents, contents, self._runner.began)
            except CannotCheck as failure:
                return str(failure)
        return ""

    def _diff(self, contents: Mapping[str, bytes]) -> str:
        """git refuses a path with `..`, so the paths start where all the files are below."""
        names = {path: display(path) for path in sorted(contents)}
        if levels := max((name.split("/").count("..") for name in names.values()), default=0):
            top = os.path.join(os.path.realpath(os.getcwd()), *[".."] * levels)
            names = {path: Path(os.path.relpath(path, top)).as_posix() for path in names}
            self._runner.note(f"The paths in the diff start from {display(top)}/. Apply it there.")
        return "".join(diffs.unified(name, self._documents[p].data, contents[p]) for p, name in names.items())

    def _compare_with_known_good(self, subject: Subject) -> list[Verification]:
        known_good = subject.target.request.reference
        if subject.error or not known_good:
            return []
        verdict = Verifier(self._runner, self._documents, []).against_known_good(subject)
        if verdict.failure:
            subject.error = f"The model as written does not match --reference {known_good}: {verdict.failure}"
        return [] if verdict.failure else verdict.verifications


def _with_repairs(
    findings: Mapping[Hashable, Finding], repairs: Repairs, is_written: bool
) -> dict[Hashable, Finding]:
    completed = {}
    for line, finding in findings.items():
        repair = repairs.by_line.get(line)
        if repair and repair.status == "applied" and not is_written:
            repair = replace(repair, status="proposed")
        is_verified = repair is not None and repair.status != "unverified"
        completed[line] = replace(
            finding,
            repair=repair,
            rejected="" if is_verified else repairs.refusals.get(line, ""),
            alternatives=tuple(repairs.alternatives.get(line, ())),
        )
    return completed
