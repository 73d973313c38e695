"""Which values of the reference a run is held to."""

from __future__ import annotations

from collections import Counter

from depinplace.protocol.reference import Comparison, Replay
from depinplace.runtime.reference import keys
from depinplace.runtime.reference.keys import Key
from depinplace.runtime.reference.ledger import Index

_WEAK = (Comparison.FIRST_STEP, Comparison.FIRST_LOSS, Comparison.TRAINED)


class Scope:
    def __init__(self, replay: Replay, index: Index) -> None:
        self._replay, self._index = replay, index
        self._first_root = next((key for key in index.values if key.kind == keys.ROOT), None)
        self._updates_by_hand = Counter(key.name for key in index.values if key.kind == keys.BY_HAND)
        self._stepped = {key.name for key in index.values if key.kind == keys.GRADIENT}
        # A target network changes between passes too, but not by its gradient.
        self._stepped |= self._updates_by_hand.keys() & index.gradients_read
        self._comparison = replay.comparison
        if self._comparison in (Comparison.FIRST_STEP, Comparison.FIRST_LOSS) and self._first_root is None:
            self._comparison = Comparison.FULL  # with no backward pass, there are no gradients to choose

    @property
    def is_full(self) -> bool:
        return self._comparison is Comparison.FULL

    def covers(self, key: Key) -> bool:
        if self._comparison is Comparison.RESULTS:
            return key.kind in (keys.OUTPUT, *keys.GRADIENTS)
        if self._comparison is Comparison.TRAINED:
            return False
        if self._comparison is Comparison.FIRST_LOSS:
            return key == self._first_root
        if self._comparison is Comparison.FIRST_STEP:
            is_first_step = key.kind in keys.STEPS and key.number == 1 and key.name in self._stepped
            return is_first_step or key == self._first_root
        return self._is_covered_in_full(key)

    def _is_covered_in_full(self, key: Key) -> bool:
        replay = self._replay
        if key.kind in (keys.ROOT, keys.RETURNED):
            return replay.split_roots.isdisjoint(key.name[:1])
        if key.kind == keys.VARIABLE:
            return replay.refutes and key.name.name not in replay.rebound
        if key.kind == keys.OTHER_MODE:
            return replay.refutes
        if replay.limits_backward and self._stepped:
            if key.kind == keys.BY_HAND:
                return key.name in self._stepped
            return key.kind != keys.LEAF_GRADIENT
        return True

    def may_be_extra(self, key: Key) -> bool:
        """A repair may bring variables and calls of `autograd.grad` of its own."""
        return key.kind in (keys.VARIABLE, keys.RETURNED) or self._is_last_update(key, beyond=1)

    def may_be_missing(self, key: Key) -> bool:
        return key.kind in (keys.VARIABLE, keys.STEPPED) or self._is_last_update(key, beyond=0)

    def _is_last_update(self, key: Key, beyond: int) -> bool:
        """An update by hand shows only after a backward, so one that is moved past it shows once more or less."""
        return key.kind == keys.BY_HAND and 1 < key.number == self._updates_by_hand[key.name] + beyond

    def has_to_train(self) -> set[str]:
        """The leaves that a weak comparison requires to get some gradient."""
        if self._comparison not in _WEAK:
            return set()
        if self._stepped:
            return self._index.trained & self._stepped
        return {name for name in self._index.trained if not name.startswith(keys.BARE_LEAF)}
