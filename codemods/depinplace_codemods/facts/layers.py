"""What the run showed of the layers that the program built."""

from __future__ import annotations

from typing import NamedTuple


class BuiltLayer(NamedTuple):
    """A submodule, as `self.attribute = layer` registered it."""

    owner: str  # the name of the class of `self`
    attribute: str
    kind: str  # the qualified name of the layer's class
    has_weights: bool
