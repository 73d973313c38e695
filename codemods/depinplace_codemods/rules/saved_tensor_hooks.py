"""The last resort: the saving statement runs under hooks that copy everything that it saves."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from depinplace_codemods.analysis.training import recomputing
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault, Frame, Kind
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Statement

_HEADER = "with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):"
_NOTE = "Last resort: every tensor that this statement saves is now copied, which can double its memory."
_REFUSED_THERE = (
    "The project captures whole graphs or differentiates with torch.func, which refuse such hooks."
)
# A word, and the pattern of its use. These cannot fall back on running the code as Python.
_TRANSFORMS = {
    "jit": r"\bjit\.script\b",
    "fullgraph": r"\bfullgraph\s*=(?!\s*False)",
    "export": r"\btorch\.export\b",
    "func": r"torch\.func\b(?s:.*)\b(grad|grad_and_value|vjp|jacrev|hessian)\(",
}
_HOLDS = "no operation and no write changes, only what backward is given"


def saved_tensor_hooks(fault: Fault, project: Project) -> Iterator[Edit]:
    if fault.saved_in_library and fault.write and fault.write.library:
        return  # the library's own fault is better mended there
    if any(other.kind is Kind.STALE and other.saved == fault.saved for other in project.faults):
        return  # it would make a graph work that is not meant to outlive the step
    for frame in _frames(fault):
        source = project[frame.site.unit]
        node = source.first_node_at(frame.site)
        statement = source.statement_of(node) if node else None
        if statement is None:
            continue
        statement = _with_other_branches(source, statement)
        rank, note = Rank.WRAPPER, _NOTE
        if source.enclosing(statement, cst.ClassDef) and _may_transform(project):
            rank, note = Rank.WRAPPER_IN_MODEL, f"{_NOTE} {_REFUSED_THERE}"
        yield Edit(
            source.wrap([statement], _HEADER), "copy all that the statement saves", rank, _HOLDS, note=note
        )


def _frames(fault: Fault) -> Sequence[Frame]:
    """A step overwrites all of a network's weights, so one context goes around its call, and none inside it."""
    if fault.kind is not Kind.ORDER:
        return fault.saved
    inside = [depth for depth, frame in enumerate(fault.saved) if frame.site.function.startswith("forward:")]
    depth = inside[-1] + 1 if inside else 0
    return (*fault.saved[depth:], *fault.saved[:depth])


def _with_other_branches(source: Source, statement: Statement) -> Statement:
    """Where an option chooses how to make one variable, the other way has the same fault."""
    names = {syntax.dotted(target) for target, _ in syntax.bindings(statement)} - {None}
    around = source.statements_around(statement)
    choice = around[1] if len(around) > 1 else None
    if not isinstance(choice, cst.If) or recomputing.trains(source, choice):
        return statement
    for other in source.find(choice, cst.SimpleStatementLine):
        assigned = {syntax.dotted(target) for target, _ in syntax.bindings(other)}
        if source.block_of(other) is not source.block_of(statement) and names & assigned:
            return choice
    return statement


def _may_transform(project: Project) -> bool:
    return any(project.has_text(word, pattern) for word, pattern in _TRANSFORMS.items())
