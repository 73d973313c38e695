"""Memory as the analysis knows it, and what a call may do with it.

Each `Memory` comes from the node that made it, from a parameter, or from outside, which stands for all that
someone else may hold. A container is the memory of its own node plus that of its items. Memory *escapes* when it
is stored, or handed to a call that may keep it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import libcst as cst


class Memory(NamedTuple):
    origin: cst.CSTNode  # a parameter, or the node that made it or fetched it
    is_outside: bool = False
    is_container: bool = False
    is_old: bool = False  # made in an earlier round of a loop
    pieces: frozenset[tuple[cst.CSTNode, int]] = frozenset()  # which result of which `split` it is

    @property
    def whole(self) -> Memory:
        return self._replace(pieces=frozenset())

    def overlaps(self, other: Memory) -> bool:
        if self.whole != other.whole:
            return False
        own = dict(self.pieces)
        return all(own.get(split, index) == index for split, index in other.pieces)


Memories = frozenset[Memory]
NOTHING: Memories = frozenset()


@dataclass(frozen=True)
class Behaviour:
    """What a call may do with the expressions that it is given."""

    returns: frozenset[cst.BaseExpression] = frozenset()
    keeps: frozenset[cst.BaseExpression] = frozenset()
    writes: frozenset[cst.BaseExpression] = frozenset()
    returns_held: bool = False  # its result may be a tensor that someone else holds
    returns_new: bool = True
    returns_container: bool = False
    results_differ: bool = True  # the results that it returns together share no memory
    reaches_state: bool = False  # it may read the attributes of objects

    def __or__(self, other: Behaviour) -> Behaviour:
        return Behaviour(
            self.returns | other.returns,
            self.keeps | other.keeps,
            self.writes | other.writes,
            self.returns_held or other.returns_held,
            self.returns_new or other.returns_new,
            self.returns_container or other.returns_container,
            self.results_differ and other.results_differ,
            self.reaches_state or other.reaches_state,
        )


@dataclass(frozen=True)
class State:
    names: dict[str, Memories] = field(
        default_factory=dict
    )  # variables, and attributes that were just assigned
    escaped: dict[Memory, cst.CSTNode] = field(default_factory=dict)  # with the code that took it


def overlap(first: Memories, second: Memories) -> bool:
    for one in first:
        for other in second:
            if one.origin is other.origin and one.overlaps(other):
                return True
    return False


def outside(node: cst.CSTNode) -> Memories:
    return frozenset([Memory(node, is_outside=True)])
