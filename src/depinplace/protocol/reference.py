"""How a run repeats the reference run, and how its values compared."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

from depinplace_codemods.facts.places import Line, Unit


class Comparison(Enum):
    FULL = auto()
    FIRST_STEP = auto()  # the first loss, and the gradients of each parameter's first step
    FIRST_LOSS = auto()
    RESULTS = auto()  # an entry's outputs and gradients


@dataclass(frozen=True)
class Replay:
    """Repeats an earlier run, with the same stops. Without a `comparison`, no values are compared."""

    folder: str  # of the run to follow
    comparison: Comparison | None = None
    origins: dict[Unit, tuple[int, ...]] = field(default_factory=dict)  # edited line -> original line
    split_roots: frozenset[Line] = frozenset()  # backward calls that an edit divided
    limits_backward: bool = False  # an edit keeps gradients from leaves that nothing steps


@dataclass
class Values:
    """What became of the values that a process recorded or compared."""

    compared: Counter[str] = field(default_factory=Counter)
    largest_error: float = 0.0
    mismatch: str = ""
    gradient_gap: float = 0.0  # if the mismatch is in a gradient: its relative size
    left_early: bool = False  # at the mismatch
    informative: int = 0  # recorded gradients that are finite and not all zero
    not_finite: int = 0
