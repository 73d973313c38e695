"""Takes the values of a run, and keeps those of the reference.

A value is known by what it is and how often that came before, never by its place in program order: a repair
may reorder steps.
"""

from __future__ import annotations

import math
import os
import threading
from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch

from depinplace.protocol import folder as run_folder
from depinplace.protocol.run import Outcome, Plan
from depinplace.runtime.autograd import internals
from depinplace.runtime.reference import values

_SMALL_BUDGET = 64 << 20
BY_HAND = "gradient at an update by hand"
STEPS = ("gradient", BY_HAND)
GRADIENTS = (*STEPS, "leaf gradient")


class Key(NamedTuple):
    kind: str
    name: Any  # a parameter's name, or the lines of a stack
    number: int


class Ledger(ABC):
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._counts: Counter[tuple[str, Any]] = Counter()
        self._lock = threading.RLock()
        self.trained: set[str] = set()  # the parameters that got a gradient other than zero
        self.autocast: torch.dtype | None = None
        self.parameter_bytes = 0

    def add(self, kind: str, name: Any, value: Any, layer_scale: float = 0.0) -> None:
        """`value` is a tensor, None, or plain data that has to be equal."""
        with self._lock:
            self._counts[kind, name] += 1
            key = Key(kind, name, self._counts[kind, name])
            if isinstance(value, torch.Tensor):
                description, flat = values.flatten(value)
                if kind in GRADIENTS:
                    self._note_gradient(name, flat)
                self._tensor(key, value, description, flat, layer_scale)
            else:
                self._plain(key, value)

    def _note_gradient(self, name: str, flat: torch.Tensor) -> None:
        if values.scale_of(flat) > 0:
            self.trained.add(name)
            self._outcome.values.informative += 1
        with internals.unobserved():
            self._outcome.values.not_finite += not math.isfinite(float(flat.sum()))

    @abstractmethod
    def _tensor(
        self, key: Key, tensor: torch.Tensor, description: str, flat: torch.Tensor, layer: float
    ) -> None: ...

    @abstractmethod
    def _plain(self, key: Key, value: Any) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class Reference(Ledger):
    def __init__(self, outcome: Outcome, plan: Plan) -> None:
        super().__init__(outcome)
        self._stem = os.path.join(plan.folder, outcome.process.label)
        self._writer = values.Writer(f"{self._stem}.values")
        self._index: dict[Key, Any] = {}

    def _tensor(
        self, key: Key, tensor: torch.Tensor, description: str, flat: torch.Tensor, layer: float
    ) -> None:
        fits = self._writer.size + flat.nbytes <= max(_SMALL_BUDGET, 2 * self.parameter_bytes)
        if fits or key.kind != "stepped":
            self._index[key] = self._writer.add(description, flat, whole=fits and key.kind != "parameter")

    def _plain(self, key: Key, value: Any) -> None:
        self._index[key] = value

    def close(self) -> None:
        run_folder.store((self._index, self.trained), Path(f"{self._stem}.index"))
