"""What the run showed of the layers that the program built."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from depinplace_codemods.facts.places import Site


class BuiltLayer(NamedTuple):
    """A submodule, as `self.attribute = layer` registered it."""

    owner: str  # the name of the class of `self`
    attribute: str
    kind: str  # the qualified name of the layer's class
    has_weights: bool


@dataclass
class BuiltLayers:
    attributes: set[BuiltLayer] = field(default_factory=set)
    calls_with_weights: set[Site] = field(default_factory=set)  # under which installed code made a parameter

    def update(self, other: BuiltLayers) -> None:
        self.attributes |= other.attributes
        self.calls_with_weights |= other.calls_with_weights
