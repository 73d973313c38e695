"""What the run showed of the training loop around a fault.

A parameter stands here as a number, which means something only beside the other numbers of the same fault.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from depinplace_codemods.facts.places import Line, Site

Parameters = frozenset[int]


class Role(Enum):
    NETWORK = auto()
    OPTIMIZER = auto()
    SCHEDULER = auto()
    SCALER = auto()
    PARAMETER = auto()
    PARAMETER_LIST = auto()
    OTHER = auto()


class Named(NamedTuple):
    """What a name held when the backward pass ran."""

    role: Role
    parameters: Parameters = frozenset()  # that it holds, steps or schedules. A scaler holds itself.
    built_at: Site | None = None  # of an optimizer


Names = Mapping[str, Named]  # by path, such as `self.critic` or `optimizers['actor']`. None is left out.


@dataclass(frozen=True, eq=False)
class Training:
    names: tuple[Names, ...] = ()  # for each frame of the backward pass
    wanted: Parameters = frozenset()  # those that the pass is for, as they are stepped next
    updated: Parameters = frozenset()  # by the write
    frozen: Parameters = frozenset()
    foreign: tuple[frozenset[str], ...] = ()  # per frame, the tensors that lead to no wanted parameter
    behind_saved: Parameters = frozenset()  # their gradients pass the tensor at fault
    spans_iterations: bool = False  # the graph was made in an earlier round of the loop
    lines_stepped: frozenset[Line] = frozenset()  # under which an optimizer stepped
    lines_built: frozenset[Line] = frozenset()  # under which an optimizer was built

    @property
    def needs_saved(self) -> bool:
        return not self.wanted.isdisjoint(self.behind_saved)


class Form(Enum):
    """How a name holds its tensors."""

    TENSOR = auto()
    TUPLE = auto()
    LIST = auto()
    LIST_OF_TUPLES = auto()
    DICT = auto()
    OTHER = auto()  # a deque, a named tuple, or a container with other things among its tensors


@dataclass(frozen=True)
class CarriedTensor:
    """A name that carries a graph past an optimizer step, or past the backward pass that frees it."""

    depth: int  # its frame in the stack of the write
    name: str
    form: Form
    rebound: bool  # it held another tensor by the time of the backward
    sole_path: bool  # a detach would freeze a parameter, or turn a term of the loss into a constant
    upstream: frozenset[str] = frozenset()  # the other names in that frame that have a graph
    feeds_others: bool = False  # it is this pass's only way to parameters that the next step leaves alone
    networks: tuple[str, ...] = field(default=(), compare=False)  # that the loss trains through it
