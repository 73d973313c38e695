"""How a run repeats the reference run, and how its values compared."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from depinplace_codemods.facts.places import Line, Unit

# Two runs of one program that differ by more than this share of a value have no common reference.
LARGEST_NOISE = 1e-2


class Comparison(Enum):
    FULL = auto()
    FIRST_STEP = auto()  # the first loss, and the gradients of each parameter's first step
    FIRST_LOSS = auto()
    TRAINED = auto()  # only that no parameter loses its gradient, which the two above ask as well
    RESULTS = auto()  # an entry's outputs and gradients


class Purpose(Enum):
    VERIFY = auto()  # the run ends at its first mismatch
    MEASURE_EFFECT = auto()  # it goes on, and says what the edit changed
    MEASURE_NOISE = auto()  # the source is unedited, so each difference is noise
    FIND_UNINITIALIZED = auto()  # as MEASURE_NOISE, with `torch.empty` giving NaN


class Gap(NamedTuple):
    """How far a tensor is from the reference's, relative to that."""

    largest: float = 0.0  # in any one element
    factor: float = 0.0  # in a factor common to all elements, where random noise cancels

    def widened(self, other: Gap) -> Gap:
        return Gap(max(self.largest, other.largest), max(self.factor, other.factor))


Noise = dict[tuple[str, Any], Gap]  # by the kind and the name of a value


@dataclass(frozen=True)
class Replay:
    """Repeats an earlier run, with the same stops. Without a `comparison`, no values are compared.

    A run that records while it repeats another makes a pinned reference: see `runtime.reference.ledger`.
    """

    folder: str  # of the run to follow
    comparison: Comparison | None = None
    origins: dict[Unit, tuple[int, ...]] = field(default_factory=dict)  # edited line -> original line
    split_roots: frozenset[Line] = frozenset()  # backward calls that an edit divided
    limits_backward: bool = False  # an edit keeps gradients from leaves that nothing steps
    purpose: Purpose = Purpose.VERIFY
    refutes: bool = False  # also compare the user's variables, and the modules in other modes
    rebound: frozenset[str] = frozenset()  # the names that edited or moved lines assign
    noise: dict[str, Noise] = field(default_factory=dict)  # by the label of a process


@dataclass
class Values:
    """What became of the values that a process recorded or compared."""

    compared: Counter[str] = field(default_factory=Counter)
    largest_error: float = 0.0
    informative: int = 0  # recorded gradients that are finite and not all zero; with none, final values
    not_finite: int = 0

    mismatch: str = ""  # the first
    mismatch_size: float | None = None  # relative, if it is a difference between numbers
    mismatch_in_state: bool = False  # in the user's variables, or in a module that was called again
    gradient_gap: float = 0.0  # if the mismatch is in a gradient: its relative size
    left_early: bool = False  # at the mismatch
    drifted: bool = False  # it rounded differently, and took steps that the reference had no room to keep

    effect: str = ""  # for MEASURE_EFFECT
    noise: Noise = field(default_factory=dict)  # for MEASURE_NOISE: what the tolerance might not cover
