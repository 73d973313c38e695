"""Decides which of the rules' edits a search may try for a fault, and under which check."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace

from depinplace.diagnosis.explanation import line_of
from depinplace.repair.policy import Policy
from depinplace_codemods import rules
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import REFUSED_WRITES, Fault
from depinplace_codemods.source.project import Project

Options = dict[Fault, list[Edit]]  # best first

_NO_GRADIENTS = "The program has no gradients as written, so only its forward values could be compared."


class Candidates:
    """The rules' edits. A rule may serve several faults at once, so it is asked with all of them in view."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self._known: dict[tuple[Fault, ...], Options] = {}

    def of(self, faults: Sequence[Fault]) -> Options:
        key = tuple(faults)
        if key not in self._known:
            self.project.faults = key
            self._known[key] = {fault: rules.candidates(fault, self.project) for fault in faults}
        return self._known[key]


@dataclass(frozen=True)
class Offers:
    candidates: Candidates
    policy: Policy
    unprovable: Collection[Hashable]  # lines whose reference says nothing
    inexact: Collection[Hashable]  # lines whose reference has no gradients
    preference_failed: Collection[Hashable] = ()

    def safe(self, faults: Sequence[Fault]) -> Options:
        options = {}
        for fault, edits in self.allowed(faults).items():
            is_comparable = line_of(fault) not in self.inexact and line_of(fault) not in self.unprovable
            chosen = self.preferred(fault, edits) or edits
            options[fault] = [edit for edit in chosen if is_comparable and edit.safe and not edit.obstacle]
        return options

    def unsafe(self, faults: Sequence[Fault]) -> Options:
        """Safe edits are among them, for the faults that show only once an unsafe edit is made."""
        options: Options = {}
        for fault, edits in self.allowed(faults).items():
            preferred = self.preferred(fault, edits)
            if line_of(fault) in self.unprovable or not self._may_be_unsafe(fault):
                options[fault] = []
            elif preferred:
                options[fault] = [on_request(edit) for edit in preferred]
            elif line_of(fault) in self.inexact:
                options[fault] = [_without_gradients(edit) for edit in edits if not edit.obstacle]
            elif fault.kind in REFUSED_WRITES:
                options[fault] = [edit for edit in edits if not edit.obstacle] + list(map(_unproved, edits))
            else:
                options[fault] = [edit for edit in edits if not edit.obstacle]
        return options

    def proved(self, faults: Sequence[Fault]) -> Options:
        allowed = self.allowed(faults).items()
        return {fault: [edit for edit in edits if not edit.obstacle] for fault, edits in allowed}

    def allowed(self, faults: Sequence[Fault]) -> Options:
        options = {}
        for fault, edits in self.candidates.of(faults).items():
            options[fault] = list(filter(self._may_make, edits)) if self.policy.wants(fault) else []
        return options

    def preferred(self, fault: Fault, edits: Sequence[Edit]) -> list[Edit]:
        line = line_of(fault)
        wanted = self.policy.use
        if self.policy.answers and line in self.policy.answers and self.policy.answers[line].rule:
            wanted = (self.policy.answers[line].rule,)
        if line in self.preference_failed:
            return []
        for rule in wanted:
            if found := [edit for edit in edits if edit.rule == rule]:
                return found
        return []

    def _may_make(self, edit: Edit) -> bool:
        return all(self.policy.may_edit(change.unit.path) for change in edit.changes)

    def _may_be_unsafe(self, fault: Fault) -> bool:
        answers = self.policy.answers
        if answers is None or line_of(fault) not in answers:
            return True
        return answers[line_of(fault)].allows_unsafe


def on_request(edit: Edit) -> Edit:
    """An edit that is not proved, or changes the numbers. It only has to run, and to train what was trained."""
    if not edit.safe:
        return edit
    reason = edit.obstacle.reason if edit.obstacle else "it gives other numbers"
    note = f"This may change the mathematics: {reason}."
    return replace(edit, safe=False, keeps_first_step=False, keeps_first_loss=False, holds="", note=note)


def _unproved(edit: Edit) -> Edit:
    """No wrapper gets past a write that PyTorch refuses. So an edit that matches on this run's path is offered."""
    reason = (
        edit.obstacle.reason if edit.obstacle else "its variables, or its results in another mode, differ"
    )
    return replace(edit, safe=False, holds="", note=f"This may change the program on other paths: {reason}.")


def _without_gradients(edit: Edit) -> Edit:
    return replace(edit, safe=False, keeps_first_step=False, note=_NO_GRADIENTS) if edit.safe else edit
