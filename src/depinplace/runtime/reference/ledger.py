"""Takes the values of a run, and keeps those of the reference.

Adam turns a difference in a gradient's last bit into a step of the size of the learning rate, so two runs that
round differently part ways within a few steps. Compared runs therefore continue from the reference's
parameters, as long as there is room to keep them.

Where that is not enough, the reference is recorded again, **pinned**: once a step's gradients are noted, each
is replaced by what the reference has on disk, which for a large one is its projection on the sketch. Every run
then takes the same steps to the last bit, at any size, and each gradient carries the noise of one step alone.
"""

from __future__ import annotations

import math
import os
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from depinplace.protocol import folder as run_folder
from depinplace.protocol.run import Outcome, Plan
from depinplace.runtime.autograd import modes
from depinplace.runtime.reference import keys, values
from depinplace.runtime.reference.keys import Key
from depinplace.runtime.reference.storage import ValueReader, ValueWriter

_SMALL_BUDGET = 64 << 20
_ALWAYS_SKETCHED = (keys.PARAMETER, keys.VARIABLE)


@dataclass
class Index:
    """All that one process of the reference run leaves, beside its file of tensors."""

    values: dict[Key, Any] = field(default_factory=dict)  # a `Stored` or plain data, in program order
    pinned: bool = False
    trained: set[str] = field(default_factory=set)  # the leaves that got a gradient other than zero
    gradients_read: set[str] = field(default_factory=set)  # the leaves whose `.grad` the program reads
    write_counts: dict[Key, int] = field(default_factory=dict)  # of the tensors in variables
    calls: list[Any] = field(default_factory=list)  # of modules, to be made again in other modes
    draws: dict[Any, list[Any]] = field(default_factory=dict)  # of randomness that no seed controls


@dataclass(frozen=True)
class Taken:
    """A tensor as the ledger was given it."""

    tensor: torch.Tensor
    description: str
    flat: torch.Tensor
    layer_scale: float  # for a gradient: the largest in its layer


class Ledger(ABC):
    index: Index  # of the reference: being written, or being read

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._counts: Counter[tuple[str, Any]] = Counter()
        self._lock = threading.RLock()
        self.trained: set[str] = set()
        self.autocast: torch.dtype | None = None
        self.parameter_bytes = 0
        self.spell: Callable[[str], str] = str  # a leaf's name, as the user would write it

    def add(self, kind: str, name: Any, value: Any, layer_scale: float = 0.0) -> None:
        """`value` is a tensor, None, or plain data that has to be equal."""
        with self._lock:
            self._counts[kind, name] += 1
            key = Key(kind, name, self._counts[kind, name])
            if not isinstance(value, torch.Tensor):
                self._add_plain(key, value)
                return
            description, flat = values.flatten(value)
            if kind in keys.GRADIENTS:
                self._note_gradient(name, flat)
            elif kind == keys.RETURNED or self._is_only_result(kind):
                self.outcome.values.informative += values.scale_of(flat) > 0
            self._add_tensor(key, Taken(value, description, flat, layer_scale))

    def _is_only_result(self, kind: str) -> bool:
        """A program with no backward pass has no gradient to show, only its final values."""
        return kind in (keys.FINAL, keys.VARIABLE) and not self.outcome.extent.backwards

    def _note_gradient(self, name: str, flat: torch.Tensor) -> None:
        if values.scale_of(flat) > 0:
            self.trained.add(name)
            self.outcome.values.informative += 1
        with modes.unobserved():
            self.outcome.values.not_finite += not math.isfinite(float(flat.sum()))

    @abstractmethod
    def _add_tensor(self, key: Key, taken: Taken) -> None: ...

    @abstractmethod
    def _add_plain(self, key: Key, value: Any) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class Reference(Ledger):
    def __init__(self, outcome: Outcome, plan: Plan) -> None:
        super().__init__(outcome)
        self._stem = os.path.join(plan.folder, outcome.process.label)
        self._writer = ValueWriter(f"{self._stem}.values")
        self._reader = ValueReader(f"{self._stem}.values")
        self.index = Index(pinned=plan.replay is not None, trained=self.trained)

    def _add_tensor(self, key: Key, taken: Taken) -> None:
        budget = max(_SMALL_BUDGET, 2 * self.parameter_bytes)
        fits = self._writer.size + taken.flat.nbytes <= budget
        if key.kind == keys.STEPPED and (self.index.pinned or not fits):
            return
        stored = self._writer.add(taken.description, taken.flat, fits and key.kind not in _ALWAYS_SKETCHED)
        self.index.values[key] = stored
        if key.kind == keys.GRADIENT and self.index.pinned and stored.sketched:
            self._reader.overwrite(taken.tensor, stored)
        if key.kind == keys.VARIABLE:
            self.index.write_counts[key] = values.write_count(taken.tensor)

    def _add_plain(self, key: Key, value: Any) -> None:
        self.index.values[key] = value

    def close(self) -> None:
        run_folder.store(self.index, Path(f"{self._stem}.index"))
