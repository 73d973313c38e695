"""Finds the other repairs that run, and measures what each would change.

Each costs a run, so the most telling come first: the plainer edit that was refused, then the textbook one that
changes the mathematics, then those that are safe too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from depinplace.diagnosis.explanation import by_line, line_of
from depinplace.findings import Alternative, Place
from depinplace.repair import describing
from depinplace.repair.choice import choose
from depinplace.repair.offers import Options
from depinplace.repair.search import Progress, Search
from depinplace.repair.verdict import Verifier
from depinplace.sources.documents import Documents
from depinplace_codemods.edits import Edit, Obstacle
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.places import Site
from depinplace_codemods.ranks import Tier

MOST_RUNS = 6
_SAME_NUMBERS = "the same numbers on this run"


class _Trial(NamedTuple):
    line: Hashable
    edits: list[Edit]
    beside: list[Edit]  # the repairs of the other lines, without which the program would not run
    obstacle: Obstacle | None
    is_plainer: bool

    @property
    def is_safe(self) -> bool:
        return self.obstacle is None and all(edit.safe for edit in self.edits)

    @property
    def priority(self) -> tuple[bool, bool]:
        return not self.is_plainer, self.is_safe


class Alternatives:
    def __init__(
        self,
        documents: Documents,
        verifier: Verifier,
        search: Search,
        place: Callable[[Site | None], Place | None],
    ) -> None:
        self._documents, self._verifier, self._search, self._place = documents, verifier, search, place

    def by_line(
        self, options: Options, result: Progress, lists_all: bool
    ) -> dict[Hashable, list[Alternative]]:
        chosen = describing.edits_by_line(result)
        unrepaired = set(map(line_of, result.remaining))
        trials: list[_Trial] = []
        for faults in by_line(options):
            line = line_of(faults[0])
            own = chosen.get(line, [])
            if unrepaired <= {line} and (lists_all or not _is_ideal(own)):
                trials += self._trials({fault: options[fault] for fault in faults}, own, result)
        trials.sort(key=lambda trial: trial.priority)
        found: dict[Hashable, list[Alternative]] = defaultdict(list)
        effects: dict[frozenset[Edit], Alternative | None] = {}
        for trial in trials:
            key = frozenset(trial.edits)
            if key not in effects and (lists_all or len(effects) < MOST_RUNS):
                effects[key] = self._tried(trial)
            if alternative := effects.get(key):
                found[trial.line].append(alternative)
        return found

    def _trials(self, options: Options, own: Sequence[Edit], result: Progress) -> Iterator[_Trial]:
        line = line_of(next(iter(options)))
        beside = [edit for edit in result.edits if edit not in own]
        for rule in _other_rules(options, own):
            of_rule = {fault: self._runnable(edits, rule) for fault, edits in options.items()}
            edits = list(choose(of_rule, beside))
            if not edits:
                continue
            is_plainer = not own or edits[0].rank < max(edit.rank for edit in own)
            obstacle = next(filter(None, map(self._obstacle, edits)), None)
            if is_plainer or obstacle is None:
                yield _Trial(line, edits, beside, obstacle, is_plainer)

    def _runnable(self, edits: Sequence[Edit], rule: str) -> list[Edit]:
        return [edit for edit in edits if edit.rule == rule and not self._search.broke_program(edit)]

    def _obstacle(self, edit: Edit) -> Obstacle | None:
        if edit.obstacle is None and edit in self._search.refuted:
            return Obstacle(self._search.refuted[edit])
        return edit.obstacle

    def _tried(self, trial: _Trial) -> Alternative | None:
        edits = [*trial.beside, *trial.edits]
        if not trial.is_safe:
            effect = self._verifier.measure(edits)
        elif self._verifier.verify(edits, traced=False).failure:
            effect = None
        else:
            effect = _SAME_NUMBERS
        if effect is None:
            return None
        repair = describing.repair(self._documents, trial.edits, status="")
        obstacle = trial.obstacle or Obstacle("" if trial.is_safe else "it changes the mathematics")
        place = self._place(obstacle.site)
        return Alternative(
            repair.rule, repair.description, trial.is_safe, repair.diff, obstacle.reason, place, effect
        )


def _is_ideal(edits: Sequence[Edit]) -> bool:
    """No other repair is as plain or as cheap as one that takes the write away."""
    return bool(edits) and all(edit.rank.tier is Tier.OUT_OF_PLACE and edit.safe for edit in edits)


def _other_rules(options: Options, own: Sequence[Edit]) -> list[str]:
    rules = {}
    for edits in options.values():
        rules.update(dict.fromkeys(edit.rule for edit in edits if edit.rank.tier is not Tier.WRAPPER))
    taken = {edit.rule for edit in own}
    return [rule for rule in rules if rule not in taken]


def _is_own_line(fault: Fault, obstacle: Obstacle) -> bool:
    """The statement of a write often reads its target too, which tells the user nothing."""
    site = obstacle.site
    return (
        site is not None and bool(fault.written) and (site.unit, site.line) == fault.written[0].site.span[:2]
    )


def reader(faults: Sequence[Fault], options: Options) -> Site | None:
    """A line that reads what the write wrote, and so stands in the way of the plainest edits."""
    for fault in faults:
        for edit in options.get(fault, ()):
            if edit.obstacle and edit.obstacle.is_reader and not _is_own_line(fault, edit.obstacle):
                return edit.obstacle.site
            if not edit.obstacle:
                break
    return None
