"""Unsafe: a graph that outlives an optimizer step is cut, at the tensors that carry it.

A tensor that is only made too early is made after the step. One that is made once and serves several steps is
made again for each, if a detach would freeze a network. Recurrent state is detached after each step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault, Kind
from depinplace_codemods.facts.training import CarriedTensor
from depinplace_codemods.ranks import Rank
from depinplace_codemods.rules.cut_graph import in_class
from depinplace_codemods.rules.cut_graph.around_step import AroundStep
from depinplace_codemods.rules.cut_graph.cuts import Cut
from depinplace_codemods.source.project import Project

_NOTE = "This changes the mathematics: gradients no longer flow into the graph of an earlier step."
_RETAINED = "A `retain_graph=True` that served only that graph can go."


def cut_graph(fault: Fault, project: Project) -> Iterator[Edit]:
    if fault.backward is None or (
        fault.kind is not Kind.STALE and not fault.backward.training.spans_iterations
    ):
        return
    carriers = _carriers_of_step(fault, project)
    yield from _around_step(fault, project, carriers, may_recompute=True)
    # A critic that learns from a loss of its own was cut off above. If it has none, verification has said so.
    careful = [replace(carrier, sole_path=carrier.sole_path or carrier.feeds_others) for carrier in carriers]
    yield from _around_step(fault, project, careful, may_recompute=True)
    yield from _around_step(fault, project, carriers, may_recompute=False)
    for carrier in carriers:
        for cut in in_class.cuts(fault, project, carrier):
            yield _edit(fault, [cut])


def _carriers_of_step(fault: Fault, project: Project) -> list[CarriedTensor]:
    """Several tensors may come from one forward pass, which then has to run once for all of them."""
    step = [frame.site for frame in fault.written]
    found: dict[tuple[int, str], CarriedTensor] = {}
    for other in (fault, *project.faults):
        if [frame.site for frame in other.written] == step:
            for carrier in other.carriers:
                found.setdefault((carrier.depth, carrier.name), carrier)
    return [found[key] for key in sorted(found)]


def _around_step(
    fault: Fault, project: Project, carriers: Sequence[CarriedTensor], may_recompute: bool
) -> Iterator[Edit]:
    """An edit for each frame of the step, and then one for all of them together."""
    everywhere: list[Cut] = []
    for depth in range(len(fault.written)):
        if cuts := AroundStep(fault, project, depth, may_recompute).cuts(carriers):
            everywhere += cuts
            yield _edit(fault, cuts)
    if everywhere:
        yield _edit(fault, everywhere)


def _edit(fault: Fault, cuts: Sequence[Cut]) -> Edit:
    notes = [_NOTE]
    for cut in cuts:
        if cut.detached and cut.detached.networks:
            networks = ", ".join(f"`{name}`" for name in cut.detached.networks)
            notes.append(f"The gradient that reached {networks} through `{cut.detached.name}` is dropped.")
    if fault.kind is not Kind.FREED and not fault.graph_was_freed:
        notes.append(_RETAINED)
    return Edit(
        tuple(dict.fromkeys(change for cut in cuts for change in cut.changes)),
        "; ".join(dict.fromkeys(cut.description for cut in cuts)),
        Rank.CUT_GRAPH,
        note=" ".join(dict.fromkeys(notes)),
        safe=False,
        keeps_first_step=all(cut.keeps_first_step for cut in cuts),
        keeps_first_loss=all(cut.keeps_first_loss for cut in cuts),
    )
