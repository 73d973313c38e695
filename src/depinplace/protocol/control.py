"""How far a process got."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from depinplace_codemods.facts.places import Line


@dataclass
class Extent:
    backwards: int = 0
    steps: int = 0
    stops: list[tuple[Any, ...]] = field(default_factory=list)
    skipped_backwards: set[Line] = field(default_factory=set)  # calls that a stop came before
    in_place_lines: dict[Line, bool] = field(default_factory=dict)  # line -> whether it ran
