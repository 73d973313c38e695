"""What the tracer is asked to do, and what it found."""

from __future__ import annotations

from dataclasses import dataclass, field

from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.layers import BuiltLayers
from depinplace_codemods.facts.places import Line, Site

MOST_SNAPSHOTS = 64  # of the variables at one update, unless the run is thorough


@dataclass(frozen=True)
class TracePlan:
    """Each switch costs time or changes the graph, so it is turned on only once a run has shown the need."""

    thorough: bool = False  # bridge restricted views, and take no shortcuts
    bridge_expands: frozenset[Line] = frozenset()
    keep_graphs: bool = False  # run each backward pass as if it had `retain_graph=True`
    bridge_inference: bool = False
    inside_transforms: bool = False  # of torch.func


@dataclass
class Trace:
    faults: list[Fault] = field(default_factory=list)
    expands: set[Line] = field(default_factory=set)  # to bridge in another run
    wrote: set[Line] = field(default_factory=set)
    suspects: set[Site] = field(default_factory=set)  # writes to saved tensors that no backward has used yet
    layers: BuiltLayers = field(default_factory=BuiltLayers)
    wrote_in_transform: bool = False  # of torch.func, where the saved tensors were not watched
    backward_error: tuple[str, Site] | None = None  # what the last pass that failed raised, and where
    raised: str = ""  # an in-place error from backward that no test expected
    raised_at: Site | None = None
