"""A forward hook that ends in `output += v` returns `output + v`, which replaces the output."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.rules.augmented_assignment import as_binary_operation
from depinplace_codemods.rules.underscore_method import first_link, without_underscore
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source


def hook_return(fault: Fault, project: Project) -> Iterator[Edit]:
    if not fault.written:
        return
    source = project[fault.written[0].site.unit]
    write = source.node_at(fault.written[0].site, (cst.AugAssign, cst.Call))
    hook = source.scope(write) if write else None
    if write is None or not isinstance(hook, cst.FunctionDef) or not _is_forward_hook(source, hook):
        return
    last, output = hook.body.body[-1], syntax.parameters(hook)[-1]
    statement = last.body[-1] if isinstance(last, cst.SimpleStatementLine) else last
    if statement not in source.ancestors(write) or flow.assigns(source, hook, output):
        return
    if {holder for holder in fault.written[0].holders or () if "." in holder}:
        return  # the hook has kept the tensor for somebody
    description = "return the new output from the hook"
    if isinstance(statement, cst.AugAssign) and syntax.dotted(statement.target) == output:
        changes = as_binary_operation(fault, source, statement, "")
        yield Edit((source.replace(statement.target, "return"), *changes), description, 1)
    elif isinstance(statement, cst.Expr) and isinstance(write, cst.Call) and syntax.is_in_place(write):
        link = first_link(write)
        if syntax.dotted(syntax.subject(link)) == output and (
            twin := without_underscore(fault, source, link)
        ):
            yield Edit((source.prefix(statement, "return ", outermost=True), *twin), description, 1)


def _is_forward_hook(source: Source, function: cst.FunctionDef) -> bool:
    if len(syntax.parameters(function)) < 3:
        return False
    registered = (
        call.args[0].value
        for call in source.calls
        if syntax.callee(call) == "register_forward_hook" and call.args
    )
    outer = source.scope(function)
    names = {function.name.value, outer.name.value if isinstance(outer, cst.FunctionDef) else ""}
    return any(isinstance(n, cst.Name) and n.value in names for hook in registered for n in source.walk(hook))
