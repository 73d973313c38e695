"""Unsafe: a write to a parameter goes under `torch.no_grad()`, so that it reaches the parameter itself."""

from __future__ import annotations

from collections.abc import Iterator

from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault, Kind
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.tree import Statement

_NOTE = (
    "PyTorch refuses this write, so the program has no meaning as written. Autograd will not see the write."
)


def no_grad(fault: Fault, project: Project) -> Iterator[Edit]:
    statement = _statement(fault, project)
    if statement is None:
        return
    source = project.source_of(statement)
    alike = {_statement(other, project) for other in project.faults if other.kind is Kind.PARAMETER}
    block = source.block_of(statement)
    first = last = block.index(statement)
    while first and block[first - 1] in alike:
        first -= 1
    while last + 1 < len(block) and block[last + 1] in alike:
        last += 1
    changes = source.wrap(block[first : last + 1], "with torch.no_grad():")
    yield Edit(changes, "write under `torch.no_grad()`", Rank.NO_GRAD, note=_NOTE, safe=False)


def _statement(fault: Fault, project: Project) -> Statement | None:
    if not fault.written:
        return None
    source = project[fault.written[0].site.unit]
    write = source.first_node_at(fault.written[0].site)
    return source.statement_of(write) if write else None
