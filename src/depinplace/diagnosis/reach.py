"""Which lines the traced runs reached: who met each guilty one, and which in-place lines none ran."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from depinplace.diagnosis.explanation import line_of
from depinplace.diagnosis.subject import Subject


class Reach:
    def __init__(self, subjects: Sequence[Subject]) -> None:
        self.targets: dict[Hashable, dict[str, None]] = defaultdict(dict)
        for subject in subjects:
            for fault in subject.faults:
                self.targets[line_of(fault)][subject.target.name] = None

        outcomes = [outcome for subject in subjects for outcome in subject.outcomes]
        self.ranks: dict[Hashable, set[int]] = defaultdict(set)
        for outcome in outcomes:
            if outcome.process.rank is not None:
                for fault in outcome.trace.faults:
                    self.ranks[line_of(fault)].add(outcome.process.rank)

        innocent = {
            line for outcome in outcomes for line in outcome.extent.in_place_lines if line not in self.targets
        }
        ran = {
            line for outcome in outcomes for line, reached in outcome.extent.in_place_lines.items() if reached
        }
        wrote = {line for outcome in outcomes for line in outcome.trace.wrote}
        unreached = innocent - ran - wrote if any(outcome.extent.backwards for outcome in outcomes) else set()
        self.never_ran = sorted(unreached, key=lambda line: (line[0].path, line[0].cell or 0, line[1]))
        self.harmless = len(innocent & wrote)
