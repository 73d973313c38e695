"""A loop that does backward and step for each of several agents becomes two: all backwards, then all steps."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import tensors
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names.values import is_container, values
from depinplace_codemods.analysis.training import cutting, limiting, ordering
from depinplace_codemods.analysis.training.effects import Action, total
from depinplace_codemods.analysis.training.holdings import overlap
from depinplace_codemods.analysis.training.ordering import Block
from depinplace_codemods.edits import Edit, Insert, Obstacle
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.training import Role
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project

_STORES = ("list", "tuple", "dict", "sorted", "deque", "OrderedDict", "ModuleList", "ModuleDict")
_HOLDS = "the two halves of the loop share no variable, and the first reads no parameter"


def split_loop(fault: Fault, project: Project) -> Iterator[Edit]:
    block = ordering.block_of(fault, project)
    call = ordering.backward_call(fault, project)
    if block is None or call is None or block.write < block.backward:
        return
    source = block.source
    loop = source.parent(source.parents[block.statements[0]])
    if not isinstance(loop, cst.For) or loop.orelse:
        return
    split = block.write
    while split - 1 > block.backward and block.effects[split - 1].does(Action.USE):  # clipping
        split -= 1
    header = source.lines[source.start(loop)[0] - 1 : source.outer_end(loop.iter)[0]]
    again = Insert(source.unit, source.first_line(block.statements[split]), True, tuple(header))
    limit = limiting.limit(project, block.facts, block.training.names[0], call, block.training.wanted)
    if limit is None:
        return
    yield Edit(
        (again, limit.added_to(project, call)),
        "step in a second loop, after all the backward passes",
        Rank.SPLIT_LOOP,
        f"{_HOLDS}, and {cutting.HOLDS}",
        _obstacle(block, loop, split) or limit.obstacle,
        limits_backward=True,
    )


def _obstacle(block: Block, loop: cst.For, split: int) -> Obstacle | None:
    """The names held one agent in the run, and the halves now meet with different ones."""
    site = block.source.site_of(block.statements[split])
    first, second = total(block.effects[:split]), total(block.effects[split:])
    networks = {
        key for named in block.names.values() if named.role is Role.NETWORK for key in named.parameters
    }
    if overlap(first.reads, networks):
        return Obstacle(
            "the first half of the loop may read parameters that an earlier round has stepped", site
        )
    if not first.commutes_but_for_gradients(second) or second.does(Action.ADD):
        return Obstacle("the second half of the loop depends on the first", site)
    if not _can_run_twice(block.project, loop.iter):
        return Obstacle("what the loop runs over may be used up", block.source.site_of(loop))
    return None


def _can_run_twice(project: Project, iterated: cst.BaseExpression) -> bool:
    if isinstance(iterated, cst.Call):
        name = syntax.callee(iterated)
        if name in ("zip", "enumerate", "reversed"):
            return all(_can_run_twice(project, argument.value) for argument in iterated.args)
        return name in ("range", "items", "values", "keys")
    return all(_is_stored(project, value) for value in values(project, iterated))


def _is_stored(project: Project, value: defined.Value) -> bool:
    """Whether a value holds its items, where an iterator makes them as it goes."""
    if isinstance(value, cst.AugAssign):
        return True  # it stays what it was
    if is_container(project, value):
        return not isinstance(value, cst.GeneratorExp | cst.Call) or _builds_store(value)
    return isinstance(value, cst.BaseExpression) and tensors.is_made_as_tensor(project, value)


def _builds_store(value: cst.BaseExpression) -> bool:
    return isinstance(value, cst.Call) and syntax.callee(value) in _STORES
