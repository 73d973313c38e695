"""Holds the values of a run against those of the reference."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from depinplace.protocol import folder as run_folder
from depinplace.protocol.reference import Comparison, Replay
from depinplace.protocol.run import Outcome
from depinplace.runtime.autograd import internals
from depinplace.runtime.reference import values
from depinplace.runtime.reference.ledger import BY_HAND, GRADIENTS, STEPS, Key, Ledger
from depinplace.runtime.reference.values import Stored

_LAYER_NOISE = 128  # epsilons of the largest gradient in the same layer


class Comparer(Ledger):
    def __init__(self, outcome: Outcome, replay: Replay, on_mismatch: Callable[[], None]) -> None:
        super().__init__(outcome)
        self._replay, self._on_mismatch = replay, on_mismatch
        stem = os.path.join(replay.folder, outcome.process.label)
        index = Path(f"{stem}.index")
        self._was_trained: set[str]
        expected, self._was_trained = run_folder.load(index) if index.exists() else ({}, set())
        self._first_root = next((key for key in expected if key.kind == "root"), None)
        self._something_steps = any(key.kind in STEPS for key in expected)
        self._expected: dict[Key, Any] = {key: value for key, value in expected.items() if self._applies(key)}
        self._updates = Counter(key.name for key in expected if key.kind == BY_HAND)
        self._reader = values.Reader(f"{stem}.values")

    def _applies(self, key: Key) -> bool:
        replay = self._replay
        if replay.comparison is Comparison.RESULTS:
            return key.kind in ("output", *GRADIENTS)
        if replay.comparison is Comparison.FIRST_LOSS:
            return key == self._first_root
        if replay.comparison is Comparison.FIRST_STEP:
            return key == self._first_root or (key.kind in STEPS and key.number == 1)
        if key.kind == "root":
            return replay.split_roots.isdisjoint(key.name[:1])
        return not (key.kind == "leaf gradient" and replay.limits_backward and self._something_steps)

    def _tensor(
        self, key: Key, tensor: torch.Tensor, description: str, flat: torch.Tensor, layer: float
    ) -> None:
        if key.kind == "stepped":
            self._continue_from_reference(key, tensor)
            return
        if not self._is_expected(key):
            return
        stored = self._expected.pop(key)
        if not isinstance(stored, Stored) or stored.description != description:
            self._fail(
                key, f"is {description}, and {getattr(stored, 'description', stored)} in the reference"
            )
            return
        difference, scale = self._reader.difference(stored, flat)
        if difference:
            # Under autocast, a float32 gradient has been summed in the lower precision.
            dtype = self.autocast if key.kind in GRADIENTS and self.autocast else flat.dtype
            noise = (
                layer * min(_LAYER_NOISE * torch.finfo(dtype).eps, values.tolerance(dtype)) if layer else 0.0
            )
            if difference > max(values.tolerance(dtype) * scale, noise):
                if key.kind in GRADIENTS and not self._outcome.values.mismatch:
                    self._outcome.values.gradient_gap = min(
                        difference / (scale or difference), sys.float_info.max
                    )
                self._fail(key, f"differs from the reference by {difference / (scale or 1):.2g} of its size")
            elif difference <= values.tolerance(dtype) * scale:
                self._outcome.values.largest_error = max(
                    self._outcome.values.largest_error, difference / scale
                )
        self._outcome.values.compared[key.kind] += 1

    def _continue_from_reference(self, key: Key, parameter: torch.Tensor) -> None:
        """Adam turns rounding noise in a zero gradient into full-size steps, which must not compound."""
        stored = self._expected.pop(key, None)
        local = internals.local_part(parameter)
        if stored is None or stored.dtype != local.dtype or stored.count != local.numel():
            return
        with internals.unobserved():
            local.data.copy_(self._reader.read(stored).view(local.shape))

    def _plain(self, key: Key, value: Any) -> None:
        if self._is_expected(key):
            expected = self._expected.pop(key)
            if expected != value:
                self._fail(
                    key, f"is {value}, and {getattr(expected, 'description', expected)} in the reference"
                )

    def _is_expected(self, key: Key) -> bool:
        if key not in self._expected and self._applies(key) and not self._is_spare(key, extra=1):
            self._fail(key, "does not occur in the reference")
        return key in self._expected

    def _is_spare(self, key: Key, extra: int) -> bool:
        """An update by hand shows only after a backward, so one that is moved past it shows once more or less."""
        return key.kind == BY_HAND and 1 < key.number == self._updates[key.name] + extra

    def _fail(self, key: Key, how: str) -> None:
        if not self._outcome.values.mismatch:
            self._outcome.values.mismatch = f"{_describe(key)} {how}"
            self._on_mismatch()

    def close(self) -> None:
        self._on_mismatch = lambda: None
        for key in self._expected:
            if key.kind != "stepped" and not self._is_spare(key, extra=0):
                self._fail(key, "occurs only in the reference")
        for name in sorted(self._was_trained - self.trained):
            if (
                self._replay.comparison in (Comparison.FIRST_LOSS, Comparison.FIRST_STEP)
                and "leaf" not in name
            ):
                self._fail(Key("gradient", name, 1), "is lost")


def _describe(key: Key) -> str:
    if key.name and isinstance(key.name, tuple):
        unit, line = key.name[0]
        what = "the tensor that backward starts from" if key.kind == "root" else "a value read"
        return f"{what} at {os.path.basename(unit.path)}:{line} (time {key.number})"
    return f"the {key.kind} of {key.name or 'a library call'} (time {key.number})"
