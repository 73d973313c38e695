"""Whether an option may make two networks share a layer or a parameter that they did not share in the run."""

from __future__ import annotations

import libcst as cst

from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names.values import values
from depinplace_codemods.edits import Obstacle
from depinplace_codemods.facts.training import Names, Parameters, Role
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project

HOLDING = (Role.NETWORK, Role.PARAMETER, Role.PARAMETER_LIST)


def may_tie(project: Project, names: Names) -> Obstacle | None:
    """Where a branch puts an existing network or parameter in the place of a new one."""
    words = {syntax.last_name(path) for path, named in names.items() if named.role in HOLDING}
    for word in sorted(words):
        for source in project.loaded_with(word):
            for node in (*source.attributes(word), *source.occurrences(word)):
                is_tied = _is_optional(project, node) and _replaces_another(project, names, node, word)
                if is_tied or _is_given_or_built(project, node):
                    reason = f"an option may share `{source.code(node)}` between two networks"
                    return Obstacle(reason, source.site_of(node))
    return _repeated_item(project, names)


def _repeated_item(project: Project, names: Names) -> Obstacle | None:
    """`actors = [actors[0]] * agents`, which holds one network several times."""
    for source in project.loaded_with("torch", r"\]\s*\*"):
        for product in source.find(source.module, cst.BinaryOperation):
            is_repetition = isinstance(product.operator, cst.Multiply) and isinstance(product.left, cst.List)
            if not is_repetition or not _is_optional(project, product):
                continue
            for target, _ in syntax.bindings(source.enclosing(product, cst.Assign) or product):
                if _holds_parameters(names, syntax.last_name(syntax.dotted(target) or "")):
                    return Obstacle(
                        "an option may put one network in the place of several", source.site_of(product)
                    )
    return None


def _holds_parameters(names: Names, word: str) -> bool:
    return any(named.parameters and syntax.last_name(path) == word for path, named in names.items())


def _is_given_or_built(project: Project, node: cst.BaseExpression) -> bool:
    """`actor or Actor()`, where some caller gives one. It may give the same to several."""
    choice = project.parent(node)
    if not isinstance(choice, cst.BooleanOperation) or not isinstance(choice.right, cst.Call):
        return False
    return node is choice.left and any(isinstance(value, cst.Call) for value in values(project, node))


def _is_optional(project: Project, node: cst.CSTNode) -> bool:
    source = project.source_of(node)
    for branch in source.branches_around(node):
        condition = getattr(source.parent(branch), "test", None)
        if condition is None or "__name__" not in source.code(condition):
            return True
    return False


def _replaces_another(project: Project, names: Names, node: cst.BaseExpression, word: str) -> bool:
    parent = project.parent(node)
    if isinstance(parent, cst.IfExp) and node is not parent.test:
        other = parent.orelse if node is parent.body else parent.body
        if isinstance(other, cst.Call):
            is_wrapped = defined.definitions(project, other) == defined.definitions(project, node)
            return not is_wrapped
        return _is_built_in(project, parent, node)
    if isinstance(parent, cst.Assign) and parent.value is node:
        target = parent.targets[0].target
        if isinstance(target, cst.Attribute) and target.attr.value == word:
            return _is_part(project, node)  # `critic.encoder = actor.encoder`
        attribute = target.attr.value if isinstance(target, cst.Attribute) else syntax.dotted(target)
        shared = parameters_under(names, word)
        return attribute is not None and not parameters_under(names, attribute) <= shared
    return _is_built_in(project, node, node)


def _is_built_in(project: Project, given: cst.BaseExpression, network: cst.BaseExpression) -> bool:
    """`Critic(encoder=actor.encoder)`: one network's part is an argument of another's constructor."""
    argument = project.parent(given)
    call = project.parent(argument) if isinstance(argument, cst.Arg) else None
    if call is None or not _is_part(project, network):
        return False
    return bool(defined.methods(project, defined.classes_of(project, call), "forward"))


def _is_part(project: Project, node: cst.BaseExpression) -> bool:
    return isinstance(node, cst.Attribute) and not defined.self_class(project, node.value)


def parameters_under(names: Names, attribute: str) -> Parameters:
    """Those of all the networks that end in this name."""
    found: set[int] = set()
    for path, named in names.items():
        if named.role in HOLDING and (path == attribute or path.endswith(f".{attribute}")):
            found |= named.parameters
    return frozenset(found)
