"""The last resort: the saving statement runs under hooks that copy everything that it saves."""

from __future__ import annotations

from collections.abc import Iterator

from depinplace_codemods.analysis.ordering import RECOMPUTE_NOTE
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault, Kind
from depinplace_codemods.source.project import Project

_HEADER = "with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):"
_NOTE = "Last resort: every tensor that this statement saves is now copied, which can double its memory."


def saved_tensor_hooks(fault: Fault, project: Project) -> Iterator[Edit]:
    if fault.saved_in_library and fault.write and fault.write.library:
        return  # the library's own fault is better mended there
    note = f"{_NOTE} {RECOMPUTE_NOTE}" if fault.kind is Kind.ORDER else _NOTE
    for depth, frame in enumerate(fault.saved):
        source = project[frame.site.unit]
        for node in source.nodes_at(frame.site)[:1] if frame.site.column is not None else ():
            for statement in source.statements_around(node)[:1]:
                yield Edit(
                    source.wrap([statement], _HEADER),
                    "copy all that the statement saves",
                    4 + depth / 10,
                    note=note,
                )
