"""Unsafe: a write to a parameter goes under `torch.no_grad()`, so that it reaches the parameter itself."""

from __future__ import annotations

from collections.abc import Iterator

from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault, Kind
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.tree import Statement

_NOTE = (
    "PyTorch refuses this write, so the program has no meaning as written. Autograd will not see the write."
)


def no_grad(fault: Fault, project: Project) -> Iterator[Edit]:
    statement = _statement(fault, project)
    if statement is None:
        return
    source = project[fault.written[0].site.unit]
    alike = {_statement(other, project) for other in project.faults if other.kind is Kind.PARAMETER}
    block = source.block_of(statement)
    first = last = block.index(statement)
    while first and block[first - 1] in alike:
        first -= 1
    while last + 1 < len(block) and block[last + 1] in alike:
        last += 1
    changes = source.wrap(block[first : last + 1], "with torch.no_grad():")
    yield Edit(changes, "write under `torch.no_grad()`", 5, note=_NOTE, safe=False)


def _statement(fault: Fault, project: Project) -> Statement | None:
    for frame in fault.written[:1]:
        source = project[frame.site.unit]
        for node in source.nodes_at(frame.site)[:1]:
            return next(iter(source.statements_around(node)), None)
    return None
