"""What the user allows and prefers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from depinplace.diagnosis.explanation import line_of
from depinplace.findings import Finding
from depinplace_codemods.facts.faults import Fault


class Answer(NamedTuple):
    """What was chosen for one finding under `--interactive`."""

    rule: str  # empty for the repair that was proposed
    allows_unsafe: bool


@dataclass(frozen=True)
class Policy:
    dry_run: bool
    unsafe_fixes: bool
    wants: Callable[[Fault], bool]  # False for a fault that is suppressed or was declined
    may_edit: Callable[[str], bool]
    use: tuple[str, ...] = ()  # the rules to prefer
    answers: Mapping[Hashable, Answer] | None = None  # by line
    lists_all: bool = False  # also the alternatives to a repair that leaves nothing to wish for

    def with_answers(self, findings: Mapping[Hashable, Finding], chosen: Sequence[str | None]) -> Policy:
        """Carries out what was chosen under `--interactive`. To choose an unsafe repair is to allow it."""
        answers: dict[Hashable, Answer] = {}
        for (line, finding), rule in zip(findings.items(), chosen, strict=True):
            if finding.repair and rule == finding.repair.rule:
                answers[line] = Answer("", not finding.repair.safe)
            for other in finding.alternatives:
                if rule == other.rule:
                    answers[line] = Answer(other.rule, not other.safe)
        declined = findings.keys() - answers.keys()
        return replace(
            self,
            unsafe_fixes=any(answer.allows_unsafe for answer in answers.values()),
            wants=lambda fault: self.wants(fault) and line_of(fault) not in declined,
            answers=answers,
        )
