"""The stages of `fix` after diagnosis: safe repairs, then unsafe ones, then suggestions for libraries."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from depinplace.diagnosis import entries
from depinplace.diagnosis.explanation import line_of
from depinplace.diagnosis.subject import Subject
from depinplace.findings import Repair, Verification
from depinplace.repair import edited
from depinplace.repair.choice import identity
from depinplace.repair.search import Progress, Search
from depinplace.repair.verdict import Verifier
from depinplace.sources import diffs
from depinplace.sources.documents import Documents, display
from depinplace.targets.runs import Runner
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault, Kind
from depinplace_codemods.source.project import Project


@dataclass(frozen=True)
class Policy:
    dry_run: bool
    unsafe_fixes: bool
    wants: Callable[[Fault], bool]  # False for a fault that is suppressed
    may_edit: Callable[[str], bool]


@dataclass
class Repairs:
    contents: dict[str, bytes] = field(default_factory=dict)
    by_line: dict[Hashable, Repair] = field(default_factory=dict)
    refusals: dict[Hashable, str] = field(default_factory=dict)
    verifications: list[Verification] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _sharing_files(subjects: Sequence[Subject]) -> list[list[Subject]]:
    """Targets with no file in common are searched apart, so that a failed trial repeats only its own."""
    groups: list[list[Subject]] = []
    for subject in subjects:
        linked = [group for group in groups if any(subject.files & other.files for other in group)]
        groups = [group for group in groups if not any(group is other for other in linked)]
        groups.append([*(member for group in linked for member in group), subject])
    return groups


class Repairer:
    def __init__(
        self, runner: Runner, documents: Documents, project: Project, say: Callable[[str], None]
    ) -> None:
        self._runner, self._documents, self._project, self._say = runner, documents, project, say

    def repair(self, subjects: Sequence[Subject], policy: Policy) -> Repairs:
        repairs = Repairs()
        for group in _sharing_files(subjects):
            if any(subject.faults for subject in group):
                self._repair_together(group, policy, repairs)
        return repairs

    def _repair_together(self, subjects: Sequence[Subject], policy: Policy, repairs: Repairs) -> None:
        faults = [
            fault for subject in subjects if self._has_proof(subject, repairs) for fault in subject.faults
        ]
        inexact = {line_of(f) for s in subjects if not all(f.bridged for f in s.faults) for f in s.faults}
        provable = set(map(line_of, faults))
        search = Search(Verifier(self._runner, self._documents, subjects), self._project, self._say)

        def admits(fault: Fault, edit: Edit) -> bool:
            allowed = all(policy.may_edit(change.unit.path) for change in edit.changes)
            return (
                allowed
                and policy.wants(fault)
                and (line_of(fault) in provable or line_of(fault) not in known)
            )

        start = Progress([fault for subject in subjects for fault in subject.faults])
        known = set(map(line_of, start.remaining))
        safe = search.improve(start, lambda f, e: e.safe and line_of(f) not in inexact and admits(f, e))
        unsafe = safe
        if not search.gave_up:
            unsafe = search.improve(
                safe, lambda f, e: (not e.safe or line_of(f) in inexact) and admits(f, e), weaken=True
            )
        final = unsafe if policy.unsafe_fixes else safe
        repairs.by_line |= self._describe(unsafe, "needs-unsafe-fixes") if unsafe is not final else {}
        repairs.by_line |= self._describe(final, "proposed" if policy.dry_run else "applied")
        repairs.contents |= edited.contents(self._documents, list(final.edits))
        repairs.verifications += [*safe.verifications, *(unsafe.verifications if unsafe is not safe else ())]
        repairs.notes += [search.gave_up] if search.gave_up else []
        for fault in unsafe.remaining:
            if reason := search.rejections.get(identity(fault)):
                repairs.refusals.setdefault(line_of(fault), reason)
        for fault in unsafe.remaining if not search.gave_up else ():
            paths = {frame.site.unit.path for frame in (*fault.written, *fault.saved)}
            if line_of(fault) in provable and all(map(policy.may_edit, paths)):
                repairs.refusals.setdefault(line_of(fault), self._why_untried(fault))
        left = {line_of(fault) for fault in unsafe.remaining if policy.wants(fault)}
        for subject in subjects if not search.gave_up else ():
            self._suggest(subject, [fault for fault in subject.faults if line_of(fault) in left], repairs)

    def _why_untried(self, fault: Fault) -> str:
        units = {frame.site.unit for frame in (*fault.written, *fault.saved)} & self._project.unparsed
        if units:
            return f"libcst cannot parse {', '.join(sorted(display(unit.path) for unit in units))}"
        return "no rule has an edit that is sure to keep this program's meaning"

    def _has_proof(self, subject: Subject, repairs: Repairs) -> bool:
        outcomes = subject.outcomes
        if not subject.faults or not all(fault.bridged for fault in subject.faults):
            return True
        if not any(outcome.values.informative for outcome in outcomes):
            repairs.notes.append(
                f"{subject.target.name}: every gradient of the reference is zero or not finite, which proves nothing, "
                "so nothing was repaired. Try other inputs or another --seed."
            )
            return False
        if count := sum(outcome.values.not_finite for outcome in outcomes):
            repairs.notes.append(f"{subject.target.name}: {count} reference gradients hold NaN or infinity.")
        return True

    def _describe(self, progress: Progress, status: str) -> dict[Hashable, Repair]:
        unrepaired = set(map(line_of, progress.remaining))
        edits: dict[Hashable, list[Edit]] = defaultdict(list)
        for edit, faults in progress.edits.items():
            for line in dict.fromkeys(map(line_of, faults)):
                edits[line].append(edit)
        return {
            line: self._repair(its_edits, status)
            for line, its_edits in edits.items()
            if line not in unrepaired
        }

    def _repair(self, edits: Sequence[Edit], status: str) -> Repair:
        files = [
            (self._documents[path], data) for path, data in edited.contents(self._documents, edits).items()
        ]
        spans = (diffs.replacements(display(d.path), d.data, data, d.encoding) for d, data in files)
        return Repair(
            rule=edits[0].rule,
            description="; ".join(dict.fromkeys(edit.description for edit in edits)),
            safe=all(edit.safe for edit in edits),
            status=status,
            diff="".join(diffs.unified(display(d.path), d.data, data) for d, data in files),
            replacements=tuple(replacement for replacements in spans for replacement in replacements),
            note=" ".join(dict.fromkeys(edit.note for edit in edits if edit.note)),
        )

    def _suggest(self, subject: Subject, faults: Sequence[Fault], repairs: Repairs) -> None:
        """Traces again with the library as the user's own code. Its files are edited only in the run's shadow."""
        inside = [
            (f, f.write.library) for f in faults if f.write and f.write.library and f.kind is not Kind.STALE
        ]
        inside = [(fault, site) for fault, site in inside if fault.write and not fault.write.is_update]
        if not inside:
            return
        folders = {site.unit.path: os.path.dirname(site.unit.path) for _, site in inside}
        libraries = tuple(
            file if folder.endswith("-packages") else folder for file, folder in folders.items()
        )
        target = replace(subject.target, plan=replace(subject.target.plan, libraries=libraries))
        self._say("Looking for a change to suggest to the library")
        opened = next(entries.diagnose(self._runner, target, record=True))
        if opened.error:
            return
        lines = {(site.unit, site.end_line) for _, site in inside}
        search = Search(Verifier(self._runner, self._documents, [opened]), self._project, self._say)
        found = search.improve(Progress(list(opened.faults)), lambda f, e: e.safe and line_of(f) in lines)
        suggestions = self._describe(found, "suggested")
        for fault, site in inside:
            if suggestion := suggestions.get((site.unit, site.end_line)):
                repairs.by_line[line_of(fault)] = suggestion
        repairs.verifications += [
            replace(verification, check="library") for verification in found.verifications
        ]
