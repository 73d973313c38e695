"""The stages of `fix` after diagnosis: safe repairs, unsafe ones, alternatives, and suggestions for libraries."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from depinplace.diagnosis import entries
from depinplace.diagnosis.explanation import Explainer, line_of
from depinplace.diagnosis.subject import Subject
from depinplace.findings import Alternative, Repair, Verification
from depinplace.repair import describing, edited
from depinplace.repair.alternatives import Alternatives
from depinplace.repair.choice import choose, identity
from depinplace.repair.offers import Candidates, Offers, Options
from depinplace.repair.policy import Policy
from depinplace.repair.search import Progress, Search
from depinplace.repair.verdict import Verifier
from depinplace.sources.documents import Documents, display
from depinplace.targets.runs import Runner
from depinplace_codemods.facts.faults import Fault, Kind
from depinplace_codemods.facts.places import Site

_PROVES_NOTHING = "every gradient of the reference is zero or not finite, which proves nothing"


@dataclass
class Repairs:
    contents: dict[str, bytes] = field(default_factory=dict)
    by_line: dict[Hashable, Repair] = field(default_factory=dict)
    alternatives: dict[Hashable, list[Alternative]] = field(default_factory=dict)
    refusals: dict[Hashable, str] = field(default_factory=dict)
    verifications: list[Verification] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Stages(NamedTuple):
    search: Search
    safe: Progress
    unsafe: Progress  # with the safe edits among them


@dataclass
class Repairer:
    runner: Runner
    documents: Documents
    candidates: Candidates
    explainer: Explainer
    say: Callable[[str], None]

    def repair(self, subjects: Sequence[Subject], policy: Policy) -> Repairs:
        repairs = Repairs()
        for group in _sharing_files(subjects):
            if any(subject.faults for subject in group):
                self._repair_together(group, policy, repairs)
        return repairs

    def _repair_together(self, subjects: Sequence[Subject], policy: Policy, repairs: Repairs) -> None:
        faults = [fault for subject in subjects for fault in subject.faults]
        verifier = Verifier(self.runner, self.documents, subjects)
        offers = Offers(
            self.candidates, policy, _unprovable_lines(subjects, repairs), _inexact_lines(subjects)
        )
        repairs.notes += _unused_rules(policy, offers.allowed(faults))
        search, safe, unsafe = self._search(verifier, offers, faults, repairs)
        final = unsafe if policy.unsafe_fixes else safe
        if unsafe is not final:
            repairs.by_line |= describing.repairs(self.documents, unsafe, "needs-unsafe-fixes")
        repairs.by_line |= describing.repairs(
            self.documents, final, "proposed" if policy.dry_run else "applied"
        )
        repairs.contents |= edited.contents(self.documents, list(final.edits))
        repairs.verifications += safe.verifications
        if unsafe is not safe:
            repairs.verifications += unsafe.verifications
        self._explain_remaining(search, offers, unsafe, repairs)
        if search.gave_up:
            repairs.notes.append(search.gave_up)
            return
        if policy.answers is None and not offers.unprovable:
            alternatives = Alternatives(self.documents, verifier, search, self.explainer.place)
            repairs.alternatives |= alternatives.by_line(offers.allowed(faults), unsafe, policy.lists_all)
        left = {line_of(fault) for fault in unsafe.remaining if policy.wants(fault)}
        for subject in subjects:
            self._suggest(subject, [fault for fault in subject.faults if line_of(fault) in left], repairs)

    def _search(self, verifier: Verifier, offers: Offers, faults: list[Fault], repairs: Repairs) -> _Stages:
        search = Search(verifier, self.say)
        safe = search.improve(Progress(faults), offers.safe)
        unsafe = search.improve(safe, offers.unsafe)
        disappointed = set()
        for fault, edits in offers.allowed(unsafe.remaining).items():
            if preferred := offers.preferred(fault, edits):
                disappointed.add(line_of(fault))
                reason = search.rejections.get(identity(fault), "it collides with another repair")
                repairs.notes.append(f"The rule {preferred[0].rule} was not used: {reason}.")
        # `--use` only prefers a rule. An answer under `--interactive` asks for that one and no other.
        if not disappointed or search.gave_up or offers.policy.answers is not None:
            return _Stages(search, safe, unsafe)
        failed = {*offers.preference_failed, *disappointed}
        return self._search(verifier, replace(offers, preference_failed=failed), faults, repairs)

    def _explain_remaining(self, search: Search, offers: Offers, result: Progress, repairs: Repairs) -> None:
        unverifiable = {}
        for fault, edits in offers.proved(result.remaining).items():
            line = line_of(fault)
            if search.cannot_verify or line in offers.unprovable:
                unverifiable[fault] = edits
                repairs.refusals.setdefault(line, search.cannot_verify or _PROVES_NOTHING)
            elif reason := search.rejections.get(identity(fault)):
                repairs.refusals.setdefault(line, reason)
        shown = Progress([], choose(unverifiable, list(result.edits)))
        repairs.by_line |= describing.repairs(self.documents, shown, "unverified")
        if search.gave_up:
            return
        for fault in result.remaining:
            paths = {frame.site.unit.path for frame in (*fault.written, *fault.saved)}
            if offers.policy.wants(fault) and all(map(offers.policy.may_edit, paths)):
                repairs.refusals.setdefault(line_of(fault), self._why_untried(fault, result.remaining))

    def _why_untried(self, fault: Fault, remaining: Sequence[Fault]) -> str:
        units = {frame.site.unit for frame in (*fault.written, *fault.saved)}
        if unparsed := units & self.candidates.project.unparsed:
            return f"libcst cannot parse {', '.join(sorted(display(unit.path) for unit in unparsed))}"
        for edit in self.candidates.of(remaining)[fault]:
            if edit.obstacle:
                return f"one could {edit.description}, but {edit.obstacle.reason}"
        return (
            "no rule has an edit that is sure to keep this program's meaning, so it has to be edited by hand"
        )

    def _suggest(self, subject: Subject, faults: Sequence[Fault], repairs: Repairs) -> None:
        """Traces again with the library as the user's own code. Its files are edited only in the sandbox."""
        inside: dict[Fault, Site] = {}
        for fault in faults:
            if fault.write is None or fault.write.is_update or fault.kind is Kind.STALE:
                continue
            if fault.write.library:
                inside[fault] = fault.write.library
        if not inside:
            return
        libraries = tuple(dict.fromkeys(_package_of(site.unit.path) for site in inside.values()))
        target = replace(subject.target, plan=replace(subject.target.plan, libraries=libraries))
        self.say("Looking for a change to suggest to the library")
        opened = next(entries.diagnose(self.runner, target, record=True))
        if opened.error:
            return
        lines = {(site.unit, site.end_line) for site in inside.values()}
        for unit, _ in lines:
            self.candidates.project.add(unit)
        policy = Policy(True, False, wants=lambda fault: line_of(fault) in lines, may_edit=lambda path: True)
        search = Search(Verifier(self.runner, self.documents, [opened]), self.say)
        found = search.improve(Progress(list(opened.faults)), Offers(self.candidates, policy, (), ()).safe)
        suggestions = describing.repairs(self.documents, found, "suggested")
        for fault, site in inside.items():
            if suggestion := suggestions.get((site.unit, site.end_line)):
                repairs.by_line[line_of(fault)] = suggestion
        repairs.verifications += [replace(each, check="library") for each in found.verifications]


def _unused_rules(policy: Policy, options: Options) -> list[str]:
    offered = {edit.rule for edits in options.values() for edit in edits}
    return [
        f"The rule {rule} was not used: it has no edit here." for rule in policy.use if rule not in offered
    ]


def _package_of(file: str) -> str:
    folder = os.path.dirname(file)
    return file if folder.endswith("-packages") else folder


def _sharing_files(subjects: Sequence[Subject]) -> list[list[Subject]]:
    """Targets with no file in common are searched apart, so that a failed trial repeats only its own."""
    groups: list[list[Subject]] = []
    for subject in subjects:
        apart, joined = [], []
        for group in groups:
            if any(subject.files & other.files for other in group):
                joined += group
            else:
                apart.append(group)
        groups = [*apart, [*joined, subject]]
    return groups


def _inexact_lines(subjects: Sequence[Subject]) -> set[Hashable]:
    """One fault that could not be bridged leaves its whole run without reference gradients."""
    lines: set[Hashable] = set()
    for subject in subjects:
        if not all(fault.bridged for fault in subject.faults):
            lines.update(map(line_of, subject.faults))
    return lines


def _unprovable_lines(subjects: Sequence[Subject], repairs: Repairs) -> set[Hashable]:
    provable: set[Hashable] = set()
    known: set[Hashable] = set()
    for subject in subjects:
        known.update(map(line_of, subject.faults))
        if _has_proof(subject, repairs):
            provable.update(map(line_of, subject.faults))
    return known - provable


def _has_proof(subject: Subject, repairs: Repairs) -> bool:
    outcomes, name = subject.outcomes, subject.target.name
    has_gradients = all(fault.bridged for fault in subject.faults) and subject.result.backwards
    if not subject.faults or not has_gradients:
        return True
    if not any(outcome.values.informative for outcome in outcomes):
        repairs.notes.append(
            f"{name}: {_PROVES_NOTHING}, so nothing was repaired. Try other inputs or another --seed."
        )
        return False
    if count := sum(outcome.values.not_finite for outcome in outcomes):
        repairs.notes.append(
            f"{name}: NaN or infinity is in {count} of the reference's gradients."
            " That is usual in the first steps under a GradScaler."
        )
    return True
