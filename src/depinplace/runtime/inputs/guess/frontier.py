"""Decides which change to try next.

Attempts that fail equally far in, with the same words, have met the same obstacle. Each obstacle has a queue of
moves for each family, cheapest first. The next move comes from the queue where it is cheapest, after a surcharge
for obstacles that are further back and for queues whose moves have got nowhere.
"""

import heapq
import math
import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from depinplace.runtime.inputs.guess.candidate import Candidate, Move
from depinplace.runtime.inputs.guess.mismatch import mismatches
from depinplace.runtime.inputs.guess.trial import TrialResult

_Depth = tuple[bool, int]
"""Whether the model was built, and how far the attempt got from there."""

Family = Callable[[], Iterable[Move]]
"""Works out one kind of move for a failed attempt. Most attempts never need to be looked at again."""


@dataclass
class _Queue:
    """What has yet to be tried on one obstacle, by one family of moves."""

    depth: _Depth
    items: list[tuple[float, int, Callable[[], Candidate] | None, Family]] = field(default_factory=list)
    """An item without a way to make a candidate stands for all the moves of its family."""
    met: int = 0
    """How many attempts have failed at this obstacle."""
    setbacks: int = 0
    """How many of these moves got no further."""


class Frontier:
    def __init__(self) -> None:
        self._queues: dict[object, _Queue] = {}
        self._surcharges: dict[_Depth, float] = {}
        self._gaps: dict[object, float] = {}
        """For each obstacle, how near two sizes that must agree have come to each other."""
        self._order = count()
        self._interjected: deque[Candidate] = deque()
        self._last: tuple[_Queue, float] | None = None

    def add(self, result: TrialResult, families: Iterable[Family]) -> None:
        """Takes in what became of the candidate that `pop` gave last."""
        depth = result.built, result.progress
        obstacle = depth, type(result.error), re.sub(r"[\d, ]+|'.*'", "", result.message)[:60]
        gap = _gap(result)
        closer = gap < 0.7 * self._gaps.setdefault(obstacle, gap)
        self._gaps[obstacle] = min(gap, self._gaps[obstacle])
        cost = self._inherited_cost(depth, closer)
        for index, family in enumerate(families):
            queue = self._queues.setdefault((obstacle, index), _Queue(depth))
            stale = 0.0
            if not closer:  # meeting an obstacle once more has taught us little
                stale = 0.5 * queue.met**0.5
            heapq.heappush(queue.items, (cost + stale, next(self._order), None, family))
            queue.met += 1
        if depth not in self._surcharges:
            for rank, other in enumerate(sorted([*self._surcharges, depth], reverse=True)):
                self._surcharges[other] = 1.5 * rank**0.5

    def _inherited_cost(self, depth: _Depth, closer: bool) -> float:
        if not self._surcharges:
            return 0.0
        if self._last is None:
            return 2.0
        origin, paid = self._last
        if depth > origin.depth or (closer and depth == origin.depth):
            return 0.25 * paid  # a long shot that got further may still have been the wrong way
        origin.setbacks += 1
        return 0.7 * paid + 0.5

    def interject(self, candidates: Iterable[Candidate]) -> None:
        """Puts candidates that follow from no failure ahead of all others."""
        self._interjected.extend(candidates)

    def pop(self) -> Candidate | None:
        if self._interjected:
            self._last = None
            return self._interjected.popleft()
        while waiting := [queue for queue in self._queues.values() if queue.items]:
            queue = min(waiting, key=self._price)
            cost, _, make, family = heapq.heappop(queue.items)
            if make:
                self._last = queue, cost
                return make()
            for extra, make in family():
                heapq.heappush(queue.items, (cost + extra, next(self._order), make, family))
        return None

    def _price(self, queue: _Queue) -> float:
        """Favours the furthest obstacle, less so with each setback, as the way to it may be a dead end."""
        return float(queue.items[0][0] + self._surcharges[queue.depth] + 0.3 * queue.setbacks**0.5)


def _gap(result: TrialResult) -> float:
    for mismatch in mismatches(result):
        if mismatch.cost < 1:
            return abs(math.log(mismatch.got / mismatch.wanted))
    return math.inf
