"""Which lines the traced runs reached: who met each guilty one, which are suspects, and which none ran."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from depinplace.diagnosis.explanation import line_of
from depinplace.diagnosis.extent import source_order
from depinplace.diagnosis.subject import Subject
from depinplace.protocol.run import Outcome
from depinplace_codemods.facts.faults import Kind
from depinplace_codemods.facts.places import Line, Site


class Reach:
    def __init__(self, subjects: Sequence[Subject]) -> None:
        self.targets: dict[Hashable, dict[str, None]] = defaultdict(dict)
        self.ranks: dict[Hashable, set[int]] = defaultdict(set)
        self._watched: set[Line] = set()
        self._updates: set[Line] = set()
        self._ran: set[Line] = set()
        self._wrote: set[Line] = set()
        self._suspects: dict[Line, Site] = {}
        self._has_trained = self._has_untraced_fault = False
        for subject in subjects:
            for fault in subject.faults:
                self.targets[line_of(fault)][subject.target.name] = None
                self._has_untraced_fault |= fault.kind is Kind.UNTRACED
            for outcome in subject.outcomes:
                self._add(outcome)

    def _add(self, outcome: Outcome) -> None:
        if outcome.process.rank is not None:
            for fault in outcome.trace.faults:
                self.ranks[line_of(fault)].add(outcome.process.rank)
        for line, reached in outcome.extent.in_place_lines.items():
            self._watched.add(line)
            if reached:
                self._ran.add(line)
        for site in outcome.trace.suspects:
            self._suspects.setdefault((site.unit, site.line), site)
        self._updates |= outcome.extent.updates
        self._wrote |= outcome.trace.wrote
        self._has_trained |= bool(outcome.extent.backwards)

    def _innocent(self) -> set[Line]:
        return self._watched.difference(self.targets, self._suspects)

    @property
    def suspects(self) -> list[Site]:
        """Writes to saved tensors that no backward pass has used yet."""
        lines = set(self._suspects).difference(self.targets)
        return [self._suspects[line] for line in sorted(lines, key=source_order)]

    @property
    def never_ran(self) -> list[Line]:
        """The backward passes and steps come before the in-place lines."""
        if not self._has_trained:
            return []
        unreached = self._innocent() - self._ran - self._wrote
        updates = sorted(unreached & self._updates, key=source_order)
        return updates + sorted(unreached - self._updates, key=source_order)

    @property
    def harmless(self) -> int:
        """Any line may be behind a fault that could not be traced."""
        if self._has_untraced_fault:
            return 0
        return len((self._innocent() - self._updates) & self._wrote)
