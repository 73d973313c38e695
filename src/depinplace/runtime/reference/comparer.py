"""Holds the values of a run against those of the reference."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from depinplace.protocol import folder as run_folder
from depinplace.protocol.reference import Gap, Purpose, Replay
from depinplace.protocol.run import Outcome
from depinplace.runtime.reference import keys, mismatches, tolerance, values
from depinplace.runtime.reference.differences import Difference
from depinplace.runtime.reference.keys import Key
from depinplace.runtime.reference.ledger import Index, Ledger, Taken
from depinplace.runtime.reference.mismatches import Mismatch
from depinplace.runtime.reference.scope import Scope
from depinplace.runtime.reference.storage import Stored, ValueReader

_MEASURES_NOISE = (Purpose.MEASURE_NOISE, Purpose.FIND_UNINITIALIZED)
_UNSTABLE = Gap(math.inf)  # the noise of state that the unedited program does not repeat


class Comparer(Ledger):
    def __init__(self, outcome: Outcome, replay: Replay, on_mismatch: Callable[[], None]) -> None:
        super().__init__(outcome)
        self._purpose, self._on_mismatch = replay.purpose, on_mismatch
        self._result = outcome.values
        stem = os.path.join(replay.folder, outcome.process.label)
        index_path = Path(f"{stem}.index")
        self.index = run_folder.load(index_path) if index_path.exists() else Index()
        self.scope = Scope(replay, self.index)
        self._reader = ValueReader(f"{stem}.values")
        self._noise = replay.noise.get(outcome.process.label, {})
        self._expected = {key: value for key, value in self.index.values.items() if self._is_compared(key)}
        self._mismatches: list[Mismatch] = []
        self._rounds_differently = False

    def _is_compared(self, key: Key) -> bool:
        return self.scope.covers(key) and self._noise.get(_source_of_noise(key)) != _UNSTABLE

    def _add_tensor(self, key: Key, taken: Taken) -> None:
        expected = self.index.values.get(key)
        stored = None
        if isinstance(expected, Stored) and expected.description == taken.description:
            stored = expected
        if key.kind == keys.STEPPED:
            self._continue_from(stored, taken.tensor)
            return
        if self._claim(key) and not self._is_dead_name(key, taken.tensor):
            if stored:
                self._compare(key, stored, taken)
            else:
                self._fail(Mismatch(key, f"is {taken.description}, and {_shown(expected)} in the reference"))
        if stored and key.kind == keys.GRADIENT and self.index.pinned:
            self._reader.overwrite(taken.tensor, stored)

    def _continue_from(self, stored: Stored | None, parameter: torch.Tensor) -> None:
        """After a step, gives a parameter the reference's values, so that rounding does not add up."""
        if not self.scope.is_full:
            return
        if stored:
            self._reader.overwrite(parameter, stored)
        elif self._rounds_differently and not self.index.pinned:
            self._result.drifted = True

    def _add_plain(self, key: Key, value: Any) -> None:
        if self._claim(key) and (expected := self.index.values[key]) != value:
            self._fail(Mismatch(key, f"is {value}, and {_shown(expected)} in the reference"))

    def _claim(self, key: Key) -> bool:
        """Whether the reference has this value to compare with."""
        if key in self._expected:
            del self._expected[key]
            return True
        if self._is_compared(key) and not self.scope.may_be_extra(key):
            self._fail(Mismatch(key, "does not occur in the reference"))
        return False

    def _is_dead_name(self, key: Key, tensor: torch.Tensor) -> bool:
        """An out-of-place repair leaves a bare name with the unwritten tensor. Had it been read, that would show."""
        if key.kind != keys.VARIABLE or key.name.path:
            return False
        return values.write_count(tensor) != self.index.write_counts.get(key)

    def _compare(self, key: Key, stored: Stored, taken: Taken) -> None:
        self._result.compared[key.kind] += 1
        difference = self._reader.difference(stored, taken.flat)
        if difference is None:
            return
        dtype = taken.flat.dtype
        if key.kind in (*keys.GRADIENTS, keys.RETURNED) and self.autocast:
            dtype = self.autocast  # a float32 gradient has been summed in the lower precision
        if self._accepts(key, difference, dtype, taken.layer_scale):
            self._rounds_differently = True
        else:
            self._fail(Mismatch(key, mismatches.how_it_differs(difference), difference))

    def _accepts(self, key: Key, difference: Difference, dtype: torch.dtype, layer_scale: float) -> bool:
        """Also notes the size of what it accepts: as noise, or as the largest error."""
        is_rounding = tolerance.is_rounding(difference, dtype)
        if not is_rounding and tolerance.is_zero_gradient(difference, dtype, layer_scale):
            return True
        if self._purpose in _MEASURES_NOISE and tolerance.may_be_noise(difference, dtype):
            if tolerance.matters_as_noise(difference, dtype):
                self._note_noise(key, difference.gap)
            return True
        if is_rounding or tolerance.is_noise(difference, dtype, self._noise.get(_source_of_noise(key))):
            self._result.largest_error = max(self._result.largest_error, difference.gap.largest)
            return True
        return False

    def _note_noise(self, key: Key, gap: Gap) -> None:
        source = _source_of_noise(key)
        self._result.noise[source] = gap.widened(self._result.noise.get(source, Gap()))

    def _fail(self, mismatch: Mismatch) -> None:
        if self._purpose in _MEASURES_NOISE and mismatch.key.kind in keys.STATE:
            self._note_noise(mismatch.key, _UNSTABLE)
            return
        self._mismatches.append(mismatch)
        if self._result.mismatch:
            return
        self._result.mismatch = mismatches.sentence(mismatch, self.spell)
        self._result.mismatch_in_state = mismatch.key.kind in keys.STATE
        if mismatch.difference:
            self._result.mismatch_size = mismatch.difference.gap.largest
            if mismatch.key.kind in keys.GRADIENTS:
                self._result.gradient_gap = _relative(mismatch.difference)
        if self._purpose is Purpose.VERIFY:
            self._on_mismatch()

    def close(self) -> None:
        self._on_mismatch = lambda: None
        for name in sorted(self.scope.has_to_train() - self.trained):
            self._fail(Mismatch(Key(keys.GRADIENT, name, 1), "is lost"))
        for key in self._expected:
            if not self.scope.may_be_missing(key):
                self._fail(Mismatch(key, "occurs only in the reference"))
        if self._purpose is Purpose.MEASURE_EFFECT:
            lost = self.index.trained - self.trained
            self._result.effect = mismatches.effect(self._mismatches, lost, self.index.trained, self.spell)


def _source_of_noise(key: Key) -> tuple[str, Any]:
    """A scalar is one sample of its noise, which may happen to be tiny, so losses and metrics share theirs."""
    if key.kind in (keys.ROOT, keys.READ):
        return keys.READ, None
    return key.kind, key.name


def _relative(difference: Difference) -> float:
    if not difference.scale:
        return 1.0
    return min(difference.gap.largest, sys.float_info.max)


def _shown(expected: Any) -> Any:
    return getattr(expected, "description", expected)
