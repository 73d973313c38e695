"""Unsafe, and the textbook answer: the forward pass runs again after the update."""

from __future__ import annotations

from collections.abc import Iterator

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.training import ordering, recomputing
from depinplace_codemods.analysis.training.ordering import Block
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault, Frame
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source.project import Project

_NOTE = "This changes the mathematics: the gradients now come from the updated weights."


def recompute_forward(fault: Fault, project: Project) -> Iterator[Edit]:
    block = ordering.block_of(fault, project)
    if block is None or block.write > block.backward or not ordering.is_update(fault, project):
        return
    source = block.source
    depths = [depth for depth, frame in enumerate(fault.written) if _stands_in(block, frame)]
    carriers = [carrier for carrier in fault.carriers if carrier.depth in depths]
    places = {recomputing.place_of(carrier.name) for carrier in carriers}
    for index in range(block.write + 1, block.backward + 1):
        use = block.statements[index]
        if places.isdisjoint(recomputing.effects(project, use).loads):
            continue
        names = [carrier.name for carrier in carriers]
        statements = recomputing.forward_pass(
            project, flow.earlier_statements(source, use), names, carriers[0].upstream
        )
        if statements:
            again = source.lines_before(use, *recomputing.repeated(source, statements))
            description = "run the forward pass again after the update"
            yield Edit((again,), description, Rank.RECOMPUTE, note=_NOTE, safe=False, keeps_first_step=False)
        return


def _stands_in(block: Block, frame: Frame) -> bool:
    lines = block.source.line_range(block.statements[block.write])
    return frame.site.unit == block.source.unit and frame.site.line in lines
