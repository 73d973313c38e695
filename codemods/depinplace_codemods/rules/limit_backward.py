"""`loss.backward()` gets `inputs=`, so that it never reaches the network that was already updated."""

from __future__ import annotations

from collections.abc import Iterator

from depinplace_codemods.analysis.training import cutting, limiting, optimizers, ordering, tying
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source.project import Project


def limit_backward(fault: Fault, project: Project) -> Iterator[Edit]:
    call = ordering.backward_call(fault, project)
    if call is None or fault.backward is None:
        return
    training = fault.backward.training
    if training.needs_saved or not training.names:
        return
    names = training.names[0]
    limit = limiting.limit(project, fault.backward, names, call, training.wanted)
    if limit is None:
        return
    # The step stays where it is, so the pass must not reach the updated network in any configuration.
    obstacle = limit.obstacle or optimizers.may_gain(project, training, names, among=training.behind_saved)
    yield Edit(
        (limit.added_to(project, call),),
        "limit the backward pass to the parameters it is for",
        Rank.LIMIT_BACKWARD,
        cutting.HOLDS,
        obstacle or tying.may_tie(project, names),
        limits_backward=True,
    )
