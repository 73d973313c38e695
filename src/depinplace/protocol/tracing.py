"""What the tracer is asked to do, and what it found."""

from __future__ import annotations

from dataclasses import dataclass, field

from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.layers import BuiltLayer
from depinplace_codemods.facts.places import Line, Site


@dataclass(frozen=True)
class TracePlan:
    thorough: bool = False  # bridge restricted views, and take no shortcuts
    bridge_expands: frozenset[Line] = frozenset()


@dataclass
class Trace:
    faults: list[Fault] = field(default_factory=list)
    expands: set[Line] = field(default_factory=set)  # to bridge in another run
    wrote: set[Line] = field(default_factory=set)
    suspects: set[Site] = field(default_factory=set)  # writes to saved tensors that no backward has used yet
    layers: set[BuiltLayer] = field(default_factory=set)
    raised: str = ""  # an in-place error from backward that no test expected
    raised_at: Site | None = None
