"""What the run showed of the training loop around a fault."""

from __future__ import annotations

from dataclasses import dataclass

from depinplace_codemods.facts.places import Unit


@dataclass(frozen=True)
class Training:
    """Its names are valid in the innermost frame of the backward pass."""

    inputs: tuple[str, ...] = ()  # expressions that list the parameters this pass is for
    foreign: tuple[frozenset[str], ...] = ()  # per frame, tensors that only lead to other parameters
    steps_run: frozenset[tuple[Unit, int]] = frozenset()  # the lines under which an optimizer stepped
    updated: frozenset[str] = frozenset()  # the last names of the networks and optimizers that were updated
    needs_saved: bool = True  # False if the gradients of `inputs` do not pass the overwritten tensor


@dataclass(frozen=True)
class CarriedTensor:
    """A name that carries a graph past an optimizer step."""

    depth: int  # its frame in the stack of the write
    name: str
    form: str  # tensor, tuple, list or dict
    rebound: bool  # it held another tensor by the time of the backward
    sole_path: bool  # a detach would freeze a parameter, or turn a term of the loss into a constant
    upstream: frozenset[str] = frozenset()  # the other names in that frame that have a graph
    feeds_others: bool = False  # it is this pass's only way to parameters that the next step leaves alone


Carrier = CarriedTensor
