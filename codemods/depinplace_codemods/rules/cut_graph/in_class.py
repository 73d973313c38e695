"""Cuts for an attribute, in the methods that assign it and read it. The steps may be a library's."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.training import recomputing
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.training import CarriedTensor, Form
from depinplace_codemods.rules.cut_graph.cuts import Cut, can_detach, detaching
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Statement


def cuts(fault: Fault, project: Project, carrier: CarriedTensor) -> Iterator[Cut]:
    if "." not in carrier.name:
        return
    for frame in fault.saved:
        source = project[frame.site.unit]
        node = source.first_node_at(frame.site)
        method = source.scope(node) if node else None
        if not isinstance(method, cst.FunctionDef) or not defined.is_method(project, method):
            continue
        name = f"{syntax.parameters(method)[0]}.{syntax.last_name(carrier.name)}"
        lines = source.find(method, cst.SimpleStatementLine)
        assignments = [line for line in lines if flow.assigns(source, line, name)]
        if not assignments:
            continue
        if method.name.value == "__init__":
            yield from _of_constructor(project, assignments[-1], carrier, name)
        elif can_detach(carrier):
            yield from _of_method(project, method, assignments[-1], carrier, name)


def _of_method(
    project: Project, method: cst.FunctionDef, assignment: Statement, carrier: CarriedTensor, name: str
) -> Iterator[Cut]:
    source = project.source_of(method)
    after = source.lines_after(assignment, detaching(project, carrier, name))
    yield Cut((after,), f"detach `{name}` once it is made", carrier, keeps_first_step=True)
    if reader := _first_reader(source, method, name):
        indent = source.module.default_indent
        before = source.lines_before(
            reader, f"if {name} is not None:", indent + detaching(project, carrier, name)
        )
        yield Cut((before,), f"detach `{name}` before it is used", carrier, keeps_first_step=True)


def _of_constructor(project: Project, line: Statement, carrier: CarriedTensor, name: str) -> Iterator[Cut]:
    """A tensor that the constructor computes from parameters is computed by each method that reads it."""
    source = project.source_of(line)
    owner = source.enclosing(line, cst.ClassDef)
    bindings = syntax.bindings(line)
    if owner is None or len(bindings) != 1:
        return
    _, value = bindings[0]
    constructor = source.scope(line)
    variables = flow.local_names(source, constructor) - {syntax.root(name)}
    is_repeatable = variables.isdisjoint(flow.reads(source, value)) and not recomputing.draws(source, line)
    if carrier.networks and is_repeatable:
        changes = []
        for method in source.find(owner, cst.FunctionDef):
            if method is not constructor and (reader := _first_reader(source, method, name)):
                changes.append(source.lines_before(reader, *source.lines_of(line)))
        if changes:
            yield Cut(tuple(changes), f"compute `{name}` again where it is used", keeps_first_step=True)
    if carrier.form is Form.TENSOR:
        yield Cut(source.call_method(value, "detach()"), f"detach `{name}` where it is made", carrier)


def _first_reader(source: Source, method: cst.FunctionDef, name: str) -> Statement | None:
    for statement in method.body.body:
        attributes = source.find(statement, cst.Attribute)
        if isinstance(statement, Statement) and name in map(syntax.dotted, attributes):
            return statement
    return None
