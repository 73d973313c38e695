"""What a value of a run is known by.

It is known by what it is and how often that came before, never by its place in program order: a repair may
reorder steps.
"""

from __future__ import annotations

from typing import Any, NamedTuple

# Named by the lines of the user's stack.
ROOT = "root"  # a tensor that backward starts from
READ = "value"  # one that leaves torch
RETURNED = "returned gradient"  # by `autograd.grad`, which torch.func calls too

# Named by a parameter, a buffer or another leaf.
GRADIENT = "gradient"  # as an optimizer's step receives it
BY_HAND = "gradient at an update by hand"
LEAF_GRADIENT = "leaf gradient"  # one that no step receives
PARAMETER = "parameter"  # before a step
STEPPED = "stepped"  # after a step. It is kept to continue from, and never compared.
LEARNING_RATE = "learning rate"
FINAL = "final value"

OUTPUT = "output"  # of an entry
INPUT = "input"  # of an entry, after the call
VARIABLE = "variable"  # named by a `Variable`
OTHER_MODE = "other mode"  # named by a phrase, such as "output 0 of Block in eval mode"

BARE_LEAF = "leaf "  # starts the name of a leaf that belongs to no module

STEPS = (GRADIENT, BY_HAND)
GRADIENTS = (*STEPS, LEAF_GRADIENT)
STATE = (VARIABLE, OTHER_MODE)


class Key(NamedTuple):
    kind: str
    name: Any
    number: int


class Variable(NamedTuple):
    """A way from one of the user's names to a value."""

    scope: str  # the file, or the file and the function
    name: str
    path: str = ""  # such as `.shadow['weight']`

    def __str__(self) -> str:
        return f"{self.name}{self.path}"
