"""Decides which change to try next."""

import heapq
import math
import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from depinplace.runtime.inputs.guess.candidate import Candidate, Move
from depinplace.runtime.inputs.guess.mismatch import mismatches
from depinplace.runtime.inputs.guess.trial import Outcome

Reach = tuple[bool, int]


Family = Callable[[], Iterable[Move]]
"""Works out one kind of move for a failed attempt. Most attempts never need to be looked at again."""


@dataclass
class _Queue:
    """What has yet to be tried on one obstacle, by one family of moves."""

    reach: Reach
    items: list[tuple[float, int, Callable[[], Candidate] | None, Family]] = field(default_factory=list)
    met: int = 0
    """How many attempts have failed at this obstacle."""
    setbacks: int = 0
    """How many of these moves got no further."""


class Frontier:
    def __init__(self) -> None:
        self._queues: dict[object, _Queue] = {}
        self._behind: dict[Reach, float] = {}
        self._gaps: dict[object, float] = {}
        """For each obstacle, how near two sizes that must agree have come to each other."""
        self._order = count()
        self._interjected: deque[Candidate] = deque()
        self._last: tuple[_Queue, float] | None = None

    def add(self, outcome: Outcome, families: Iterable[Family]) -> None:
        """Takes in what became of the candidate that `pop` gave last."""
        reach = outcome.built, outcome.progress
        obstacle = reach, type(outcome.error), re.sub(r"[\d, ]+|'.*'", "", outcome.message)[:60]
        cost = 2.0 if self._behind else 0.0
        gap = next((abs(math.log(m.got / m.wanted)) for m in mismatches(outcome) if m.cost < 1), math.inf)
        closer = gap < 0.7 * self._gaps.setdefault(obstacle, gap)
        self._gaps[obstacle] = min(gap, self._gaps[obstacle])
        if self._last:
            origin, paid = self._last
            if reach > origin.reach or (closer and reach == origin.reach):
                cost = 0.25 * paid  # a long shot that got further may still have been the wrong way
            else:
                origin.setbacks += 1
                cost = 0.7 * paid + 0.5
        for index, family in enumerate(families):
            queue = self._queues.setdefault((obstacle, index), _Queue(reach))
            # Meeting an obstacle once more has taught us little.
            stale = 0 if closer else 0.5 * queue.met**0.5
            heapq.heappush(queue.items, (cost + stale, next(self._order), None, family))
            queue.met += 1
        if reach not in self._behind:
            reaches = sorted([*self._behind, reach], reverse=True)
            self._behind = {other: 1.5 * rank**0.5 for rank, other in enumerate(reaches)}

    def interject(self, candidates: Iterable[Candidate]) -> None:
        """Puts candidates that follow from no failure ahead of all others."""
        self._interjected.extend(candidates)

    def pop(self) -> Candidate | None:
        if self._interjected:
            self._last = None
            return self._interjected.popleft()
        while queue := min((q for q in self._queues.values() if q.items), key=self._price, default=None):
            cost, _, make, family = heapq.heappop(queue.items)
            if make:
                self._last = queue, cost
                return make()
            for extra, make in family():
                heapq.heappush(queue.items, (cost + extra, next(self._order), make, family))
        return None

    def _price(self, queue: _Queue) -> float:
        """Favours the furthest obstacle, less so with each setback, as the way to it may be a dead end."""
        return float(queue.items[0][0] + self._behind[queue.reach] + 0.3 * queue.setbacks**0.5)
