"""The repair stage as the pipeline sees it. Importing this imports libcst, which takes a while."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from depinplace.diagnosis.explanation import Explainer, by_line, line_of
from depinplace.diagnosis.subject import Subject
from depinplace.findings import Place
from depinplace.protocol.errors import CannotCheck
from depinplace.repair import alternatives
from depinplace.repair.offers import Candidates
from depinplace.repair.policy import Policy
from depinplace.repair.reading import ProjectReader
from depinplace.repair.repairing import Repairer, Repairs
from depinplace.sources.documents import Documents, display
from depinplace.targets.runs import Runner
from depinplace_codemods import rules


def check_rule_names(names: Sequence[str]) -> None:
    known = sorted(rules.name_of(rule) for rule, _ in rules.RULES)
    for name in names:
        if name not in known:
            raise CannotCheck(f"--use {name}: there is no such rule. The rules are: {', '.join(known)}.")


class RepairStage:
    def __init__(
        self, runner: Runner, documents: Documents, explainer: Explainer, say: Callable[[str], None]
    ) -> None:
        self._runner, self._documents, self._explainer, self._say = runner, documents, explainer, say
        self._reader = ProjectReader(documents)
        self._reader.parse_open_documents()
        self._candidates: Candidates | None = None

    def _candidates_for(self, subjects: Sequence[Subject]) -> Candidates:
        if self._candidates is None:
            self._candidates = Candidates(self._reader.project_of(subjects))
        return self._candidates

    def readers(self, subjects: Sequence[Subject]) -> dict[Hashable, Place | None]:
        """For each line at fault, a line that reads what it wrote."""
        faults = [fault for subject in subjects for fault in subject.faults]
        options = self._candidates_for(subjects).of(faults)
        found = {}
        for group in by_line(faults):
            found[line_of(group[0])] = self._explainer.place(alternatives.reader(group, options))
        return found

    def repair(self, subjects: Sequence[Subject], policy: Policy) -> Repairs:
        # A repair has to hold for every target that uses the file, and a broken one cannot vouch for it.
        unverifiable: set[str] = set()
        for subject in subjects:
            if subject.error and subject.run and not subject.is_expanded:
                unverifiable |= subject.files
        withheld: dict[str, str] = {}

        def may_edit(path: str) -> bool:
            if path in unverifiable:
                withheld[path] = "a target that uses it could not be checked"
            elif not policy.may_edit(path):
                withheld[path] = "the settings exclude it"
            return path not in withheld

        candidates = self._candidates_for(subjects)
        repairer = Repairer(self._runner, self._documents, candidates, self._explainer, self._say)
        checked = [subject for subject in subjects if not subject.error]
        repairs = repairer.repair(checked, replace(policy, may_edit=may_edit))
        for path, reason in sorted(withheld.items()):
            repairs.notes.append(f"{display(path)} was not edited: {reason}.")
        repairs.notes += candidates.project.failures
        repairs.notes += self._inputs_still_written(checked, repairs)
        return repairs

    def _inputs_still_written(self, subjects: Sequence[Subject], repairs: Repairs) -> list[str]:
        """A safe repair never hides a write to an entry's input, as it cannot know who calls the entry."""
        notes = []
        for subject in subjects:
            for fault in subject.faults:
                repair = repairs.by_line.get(line_of(fault))
                if repair and repair.safe and fault.write and fault.write.on_entry_input and fault.written:
                    notes.append(
                        f"{subject.target.name} still overwrites its input, at "
                        f"{self._explainer.place(fault.written[0].site)}. A caller that needs that tensor for "
                        "backward, as ReLU does, can still fail. Run depinplace on the caller too."
                    )
        return notes
