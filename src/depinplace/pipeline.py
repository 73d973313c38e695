"""One `check` or `fix`, from requests to the report."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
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
from depinplace.repair.verdict import Verifier
from depinplace.report import terminal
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
    from depinplace_codemods.source.project import Project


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
        self._project: Project | None = None

    def _text(self, unit: Unit) -> str:
        try:
            return self._documents.text(unit)
        except CannotCheck as error:
            self._runner.notes[str(error)] = None
            return ""

    def _units(self, paths: Iterable[str]) -> list[Unit]:
        units: list[Unit] = []
        for path in sorted(set(paths)):
            with suppress(CannotCheck):  # a module that the run made, or a file past a limit
                units += self._documents[path].units
        return units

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
                self._load_rules()
            subjects += entries.diagnose(self._runner, target, self._job.repair or bool(request.reference))
        return subjects

    def _load_rules(self) -> Project:
        """libcst takes a while to import, so this is first called while torch is starting."""
        if self._project is None:
            from depinplace.repair import repairing  # noqa: F401
            from depinplace_codemods.source.project import Project

            self._project = Project(self._text)
            for document in list(self._documents.values()):
                for unit in document.units:
                    self._project[unit]
        return self._project

    def report(self) -> Report:
        subjects = self._diagnose()
        self._runner.notes.update(dict.fromkeys(training_scripts.suggestions(subjects)))
        verifications = [found for subject in subjects for found in self._compare_with_known_good(subject)]
        groups = explanation.by_line(fault for subject in subjects for fault in subject.faults)
        shown = [group for group in groups if not self._explainer.is_suppressed(group[0])]
        repairs, error = None, ""
        if self._job.repair and shown and not self._runner.interrupted:
            try:
                repairs = self._repair(subjects)
            except KeyboardInterrupt:
                error = "Interrupted. Nothing was written."
        contents = repairs.contents if repairs else {}
        if contents and not self._job.dry_run:
            try:
                writing.write_all(self._documents, contents, self._runner.began)
            except CannotCheck as failure:
                error = str(failure)
        reach, diff = Reach(subjects), self._diff(contents)
        findings = [self._finding(group, reach, repairs, written=not error) for group in shown]
        return Report(
            findings=tuple(findings),
            targets=tuple(subject.result for subject in subjects),
            diff=diff,
            written=() if error or self._job.dry_run else tuple(map(display, sorted(contents))),
            verifications=(*(repairs.verifications if repairs else ()), *verifications),
            never_ran=tuple(filter(None, (self._explainer.place(Site(u, n, n)) for u, n in reach.never_ran))),
            harmless=reach.harmless,
            suppressed=len(groups) - len(shown),
            runs=self._runner.count,
            notes=(*self._runner.notes, *(repairs.notes if repairs else ())),
            error=error,
            suspects=tuple(filter(None, map(self._explainer.place, reach.suspects))),
        )

    def _diff(self, contents: Mapping[str, bytes]) -> str:
        """git refuses a path with `..`, so the paths start where all the files are below."""
        names = {path: display(path) for path in sorted(contents)}
        if levels := max((name.split("/").count("..") for name in names.values()), default=0):
            top = os.path.join(os.path.realpath(os.getcwd()), *[".."] * levels)
            names = {path: Path(os.path.relpath(path, top)).as_posix() for path in names}
            self._runner.notes[f"The paths in the diff start from {display(top)}/. Apply it there."] = None
        return "".join(diffs.unified(name, self._documents[p].data, contents[p]) for p, name in names.items())

    def _compare_with_known_good(self, subject: Subject) -> list[Verification]:
        known_good = subject.target.request.reference
        if subject.error or not known_good:
            return []
        verdict = Verifier(self._runner, self._documents, []).against_known_good(subject)
        if verdict.failure:
            subject.error = f"The model as written does not match --reference {known_good}: {verdict.failure}"
        return [] if verdict.failure else verdict.verifications

    def _repair(self, subjects: Sequence[Subject]) -> Repairs:
        from depinplace.repair.repairing import Policy, Repairer

        # A repair has to hold for every target that uses the file, and a broken one cannot vouch for it.
        broken = [
            subject for subject in subjects if subject.error and subject.run and not subject.is_expanded
        ]
        unverifiable = {path for subject in broken for path in subject.files}
        withheld: set[str] = set()

        def may_edit(path: str) -> bool:
            withheld.update({path} if path in unverifiable or self._settings.excludes(path) else ())
            return path not in withheld

        unsafe = self._settings.unsafe_fixes if self._job.unsafe_fixes is None else self._job.unsafe_fixes
        policy = Policy(
            self._job.dry_run, unsafe, lambda fault: not self._explainer.is_suppressed(fault), may_edit
        )
        project = self._load_rules()
        project.loaded = self._units(path for subject in subjects for path in subject.files)
        repairer = Repairer(self._runner, self._documents, project, self._say)
        repairs = repairer.repair([subject for subject in subjects if not subject.error], policy)
        for path in sorted(withheld):
            reason = (
                "a target that uses it could not be checked"
                if path in unverifiable
                else "the settings exclude it"
            )
            repairs.notes.append(f"{display(path)} was not edited: {reason}.")
        return repairs

    def _finding(
        self, faults: Sequence[Fault], reach: Reach, repairs: Repairs | None, written: bool
    ) -> Finding:
        line = line_of(faults[0])
        repair = repairs.by_line.get(line) if repairs else None
        if repair and repair.status == "applied" and not written:
            repair = replace(repair, status="proposed")
        return replace(
            self._explainer.finding(faults),
            targets=tuple(reach.targets[line]),
            ranks=tuple(sorted(reach.ranks[line])),
            repair=repair,
            rejected=repairs.refusals.get(line, "") if repairs and not repair else "",
        )
