"""Whether an option may make two networks share a layer or a parameter that they did not share in the run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names.values import is_layer, values
from depinplace_codemods.analysis.optional import is_optional
from depinplace_codemods.edits import Obstacle
from depinplace_codemods.facts.training import Names, Parameters, Role
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source

HOLDING = (Role.NETWORK, Role.PARAMETER, Role.PARAMETER_LIST)
_PLACING = operations.ADD_ONE | operations.ADD_MANY | {"add_module", "register_module", "register_parameter"}
_WITHOUT_WEIGHTS = {*operations.LAYER_FLAG_POSITION, "GELU", "Identity", "Sigmoid", "Tanh"}


def may_tie(project: Project, names: Names) -> Obstacle | None:
    """Where code that may not have run puts an existing network or parameter in the place of a new one."""
    words = {syntax.last_name(path) for path, named in names.items() if named.role in HOLDING}
    for word in sorted(words):
        for source in project.loaded_with(word):
            for node in (*source.attributes(word), *source.occurrences(word)):
                is_tied = _replaces_another(project, names, node, word) and is_optional(project, node)
                if is_tied or _is_given_or_built(project, node):
                    reason = f"an option may share `{source.code(node)}` between two networks"
                    return Obstacle(reason, source.site_of(node))
    return _repeated_item(project, names) or _borrowed_item(project, names) or _placed_twice(project, names)


def _placed_twice(project: Project, names: Names) -> Obstacle | None:
    """A layer that goes into a network, though it lies in another: `Sequential(body if shared else Linear())`."""
    for source in project.loaded_with("torch"):
        places: dict[tuple[cst.CSTNode, str], list[cst.BaseExpression]] = defaultdict(list)
        for part in _parts_placed(project, source):
            earlier = places[source.scope(part), source.code(part)]
            if _is_tied(project, names, part, earlier):
                reason = f"an option may share `{source.code(part)}` between two networks"
                return Obstacle(reason, source.site_of(part))
            earlier.append(part)
    return None


def _parts_placed(project: Project, source: Source) -> Iterator[cst.BaseExpression]:
    """The existing objects that are given to the constructor of a layer, or stored in an attribute."""
    for call in source.find(source.module, cst.Call):
        if syntax.callee(call)[:1].isupper() and is_layer(project, call):
            for argument in call.args:
                yield from _existing(argument.value)
    for assignment in source.find(source.module, cst.Assign):
        for target, value in syntax.bindings(assignment):
            if isinstance(target, cst.Attribute):
                yield from _existing(value)


def _existing(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    match node:
        case cst.IfExp():
            parts = [node.body, node.orelse]
        case cst.BooleanOperation() | cst.BinaryOperation():
            parts = [node.left, node.right]
        case cst.List() | cst.Tuple() | cst.Dict():
            parts = [element.value for element in node.elements]
        case _:
            is_path = isinstance(node, cst.Name | cst.Attribute | cst.Subscript)
            return [node] if is_path and not syntax.is_constant(node) else []
    return [each for part in parts for each in _existing(part)]


def _is_tied(
    project: Project, names: Names, part: cst.BaseExpression, earlier: list[cst.BaseExpression]
) -> bool:
    source = project.source_of(part)
    if isinstance(part, cst.Subscript) and _is_network(names, part.value):
        return is_optional(project, part)
    others = [other for other in earlier if not _exclude_each_other(source, part, other)]
    if not others or not any(_may_have_weights(project, value) for value in values(project, part)):
        return False
    return any(is_optional(project, each) for each in (part, *others))


def _is_network(names: Names, node: cst.BaseExpression) -> bool:
    """Or a part of one, as `self.actor.body` is."""
    networks = {syntax.last_name(path) for path, named in names.items() if named.role is Role.NETWORK}
    while isinstance(node, cst.Attribute | cst.Subscript):
        if isinstance(node, cst.Attribute) and node.attr.value in networks:
            return True
        node = node.value
    return isinstance(node, cst.Name) and node.value != "self" and node.value in networks


def _exclude_each_other(source: Source, first: cst.CSTNode, second: cst.CSTNode) -> bool:
    """They stand in two arms of one choice."""
    own, others = source.branches_around(first), source.branches_around(second)
    choices = {source.parent(branch) for branch in own - others}
    return any(source.parent(branch) in choices for branch in others - own)


def _may_have_weights(project: Project, value: defined.Value) -> bool:
    if not isinstance(value, cst.Call):
        return False
    name = syntax.last_name(defined.installed_name(project, value.func))
    return name == "Parameter" or (is_layer(project, value) and name not in _WITHOUT_WEIGHTS)


def _repeated_item(project: Project, names: Names) -> Obstacle | None:
    """`actors = [actors[0]] * agents`, which holds one network several times."""
    for source in project.loaded_with("torch", r"\]\s*\*|\[[\w.\[\]]+ for "):
        for product in source.find(source.module, cst.BaseExpression):
            if not _is_repetition(source, product) or not is_optional(project, product):
                continue
            for target, _ in syntax.bindings(source.enclosing(product, cst.Assign) or product):
                if _holds_parameters(names, syntax.last_name(syntax.dotted(target) or "")):
                    return Obstacle(
                        "an option may put one network in the place of several", source.site_of(product)
                    )
    return None


def _is_repetition(source: Source, node: cst.BaseExpression) -> bool:
    """`[actor] * agents` or `[actor for _ in agents]`."""
    if isinstance(node, cst.ListComp) and not source.find(node.elt, cst.Call):
        varying = {name.value for name in source.find(node.for_in.target, cst.Name)}
        return varying.isdisjoint(name.value for name in source.find(node.elt, cst.Name))
    if not isinstance(node, cst.BinaryOperation):
        return False
    return isinstance(node.operator, cst.Multiply) and isinstance(node.left, cst.List)


def _borrowed_item(project: Project, names: Names) -> Obstacle | None:
    """`critic[0] = actor[0]` or `critic.append(actor[0])`: a layer without a name goes into another network."""
    words = {syntax.last_name(path) for path, named in names.items() if named.parameters}
    for word in sorted(word for word in words if word.isidentifier()):
        for source in project.loaded_with(word):
            for name in source.occurrences(word):
                statement = source.enclosing(name, cst.BaseSmallStatement)
                for place, part in _placements(statement) if statement else ():
                    is_borrowed = _lies_in_network(names, place) and _lies_in_network(names, part)
                    if is_borrowed and is_optional(project, part):
                        reason = f"an option may share `{source.code(part)}` between two networks"
                        return Obstacle(reason, source.site_of(part))
    return None


def _placements(statement: cst.BaseSmallStatement) -> list[tuple[cst.BaseExpression, cst.BaseExpression]]:
    """Each container or attribute that the statement fills, with what it puts there."""
    if isinstance(statement, cst.Expr) and isinstance(statement.value, cst.Call):
        call = statement.value
        owner = syntax.receiver(call)
        if owner is not None and call.args and syntax.callee(call) in _PLACING:
            return [(owner, call.args[-1].value)]
        if syntax.dotted(call.func) == "setattr" and call.args:
            return [(call.args[0].value, call.args[-1].value)]
    placed: list[tuple[cst.BaseExpression, cst.BaseExpression]] = []
    for target, value in syntax.bindings(statement):
        has_index = syntax.dotted(target) is None or syntax.dotted(value) is None
        if has_index and isinstance(target, cst.Attribute | cst.Subscript):
            placed.append((target, value))
    return placed


def _lies_in_network(names: Names, node: cst.BaseExpression) -> bool:
    """`actors[0].body`, if the run found parameters under one of these names. `.data` and `.grad` are values."""
    while isinstance(node, cst.Attribute | cst.Subscript):
        if isinstance(node, cst.Attribute) and node.attr.value in ("data", "grad"):
            return False
        if isinstance(node, cst.Attribute) and _holds_parameters(names, node.attr.value):
            return True
        node = node.value
    return isinstance(node, cst.Name) and node.value != "self" and _holds_parameters(names, node.value)


def _holds_parameters(names: Names, word: str) -> bool:
    return any(named.parameters and syntax.last_name(path) == word for path, named in names.items())


def _is_given_or_built(project: Project, node: cst.BaseExpression) -> bool:
    """`actor or Actor()`, where some caller gives one. It may give the same to several."""
    choice = project.parent(node)
    if not isinstance(choice, cst.BooleanOperation) or not isinstance(choice.right, cst.Call):
        return False
    return node is choice.left and any(isinstance(value, cst.Call) for value in values(project, node))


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
