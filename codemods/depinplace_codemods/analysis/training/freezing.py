"""Whether another configuration may freeze parameters. `inputs=` refuses a frozen one, and an empty list too."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import uses
from depinplace_codemods.analysis.training.tying import parameters_under
from depinplace_codemods.facts.training import Names, Parameters
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source

# Any value but True: in `requires_grad_(...)`, in `.requires_grad = ...`, or as a keyword of `Parameter(...)`.
_FREEZES = r"requires_grad_\((?!True\)|\))|(\.|Parameter\((?s:.){0,300}?)requires_grad\s*=(?!=|\s*True\b)"
_WORDS = ("requires_grad", "requires_grad_")
_MOST_HOPS = 6


def may_freeze(project: Project) -> bool:
    return any(project.has_text(word, _FREEZES) for word in _WORDS)


def may_freeze_all(project: Project, names: Names, parameters: Parameters) -> cst.BaseExpression | None:
    """What an option may freeze, so that none of these parameters is left to train."""
    left = parameters
    for word in _WORDS:
        for source in project.mentioning(word, _FREEZES):
            for owner, flag in _switches(source, word):
                if syntax.dotted(flag) == "True" or _has_run(project, owner, flag):
                    continue
                frozen = _parameters_in(project, names, owner, _MOST_HOPS)
                if frozen is None or left <= frozen:
                    return owner
                left -= frozen
    return None


def _switches(source: Source, word: str) -> Iterator[tuple[cst.BaseExpression, cst.BaseExpression]]:
    """`x` and `flag` in `x.requires_grad = flag`, `x.requires_grad_(flag)` and `x = f(requires_grad=flag)`."""
    for attribute in source.attributes(word):
        parent = source.parent(attribute)
        if isinstance(parent, cst.Call) and parent.args:
            yield attribute.value, parent.args[0].value
        elif defined.is_target(source, attribute) and (assignment := source.enclosing(attribute, cst.Assign)):
            yield attribute.value, assignment.value
    for name in source.occurrences(word):
        given = source.parent(name)
        if isinstance(given, cst.Arg) and given.keyword is name and not syntax.is_constant(given.value):
            for target, _ in syntax.bindings(source.enclosing(given, cst.Assign) or given):
                yield target, given.value


def _has_run(project: Project, owner: cst.BaseExpression, flag: cst.BaseExpression) -> bool:
    """Whether it freezes the same in every configuration, so that the run has shown its effect."""
    source = project.source_of(owner)
    scope = source.scope(owner)
    is_setup = scope is source.module or (
        isinstance(scope, cst.FunctionDef) and scope.name.value == "__init__"
    )
    is_certain = syntax.is_constant(flag) and not source.branches_around(owner)
    return source.unit in project.loaded and is_setup and is_certain


def _parameters_in(project: Project, names: Names, node: cst.BaseExpression, hops: int) -> Parameters | None:
    """Those that an expression stands for as a whole. None if it cannot be told."""
    if origins := _origins(project, node):
        found: Parameters = frozenset()
        for origin in origins:
            part = _parameters_in(project, names, origin, hops - 1) if hops else None
            if part is None:
                return None
            found |= part
        return found
    path = project.source_of(node).code(node)
    if path in names:
        return names[path].parameters
    if syntax.dotted(node) and (named := parameters_under(names, syntax.last_name(path))):
        return named
    if isinstance(node, cst.Attribute | cst.Subscript):
        is_layer = isinstance(node, cst.Attribute) or bool(syntax.constant_key(node))
        whole = _parameters_in(project, names, node.value, hops - 1)
        return frozenset() if whole is not None and is_layer else whole
    return None


def _origins(project: Project, node: cst.BaseExpression) -> list[cst.BaseExpression]:
    """One step back: from `net.parameters()` to `net`, from a loop's variable or an argument to what fills it."""
    source = project.source_of(node)
    if isinstance(node, cst.Call):
        owner = syntax.receiver(node)
        return [owner] if owner is not None and not node.args else [given.value for given in node.args]
    if isinstance(node, cst.List | cst.Tuple):
        return [element.value for element in node.elements]
    if not isinstance(node, cst.Name):
        return []
    for loop in source.loops_around(node):
        if isinstance(loop, cst.For) and node.value in map(syntax.dotted, syntax.targets(loop.target)):
            return [loop.iter]
    function = source.scope(node)
    if not isinstance(function, cst.FunctionDef) or node.value not in syntax.parameters(function):
        return []
    parameter = syntax.parameter_nodes(function)[syntax.parameters(function).index(node.value)]
    bound = defined.is_method(project, function)
    origins = []
    for use in uses.callers(project, function).calls:
        origins += [given.value for given in syntax.arguments_for(parameter, function, use.arguments, bound)]
    return origins
