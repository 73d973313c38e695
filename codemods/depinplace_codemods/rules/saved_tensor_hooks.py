"""The last resort: the saving statement runs under hooks that copy everything that it saves."""

from __future__ import annotations

from collections.abc import Iterator

from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source.project import Project

_HEADER = "with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):"
_NOTE = "Last resort: every tensor that this statement saves is now copied, which can double its memory."
_HOLDS = "no operation and no write changes, only what backward is given"


def saved_tensor_hooks(fault: Fault, project: Project) -> Iterator[Edit]:
    if fault.saved_in_library and fault.write and fault.write.library:
        return  # the library's own fault is better mended there
    for frame in fault.saved:
        source = project[frame.site.unit]
        node = source.first_node_at(frame.site)
        statement = source.statement_of(node) if node else None
        if statement is not None:
            changes = source.wrap([statement], _HEADER)
            yield Edit(changes, "copy all that the statement saves", Rank.WRAPPER, _HOLDS, note=_NOTE)
