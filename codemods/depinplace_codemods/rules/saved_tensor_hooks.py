"""The last resort: the saving statement runs under hooks that copy everything that it saves."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source.project import Project

_HEADER = "with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):"
_NOTE = "Last resort: every tensor that this statement saves is now copied, which can double its memory."
_REFUSED_THERE = "TorchScript and the gradients of torch.func, which the project uses, refuse such hooks."
_DIFFERENTIATES = r"torch\.func\b(?s:.*)\b(grad|grad_and_value|vjp|jacrev|hessian)\("
_HOLDS = "no operation and no write changes, only what backward is given"


def saved_tensor_hooks(fault: Fault, project: Project) -> Iterator[Edit]:
    if fault.saved_in_library and fault.write and fault.write.library:
        return  # the library's own fault is better mended there
    for frame in fault.saved:
        source = project[frame.site.unit]
        node = source.first_node_at(frame.site)
        statement = source.statement_of(node) if node else None
        if statement is None:
            continue
        rank, note = Rank.WRAPPER, _NOTE
        if source.enclosing(statement, cst.ClassDef) and _may_transform(project):
            rank, note = Rank.WRAPPER_IN_MODEL, f"{_NOTE} {_REFUSED_THERE}"
        yield Edit(
            source.wrap([statement], _HEADER), "copy all that the statement saves", rank, _HOLDS, note=note
        )


def _may_transform(project: Project) -> bool:
    return project.has_text("jit", r"\bjit\.script\b") or project.has_text("func", _DIFFERENTIATES)
