"""What an expression may be in any configuration of the project.

This goes on where `definitions` stops: from a parameter to the arguments of all its callers, and from an item
to all that its container is given.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import libcst as cst

from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import mentions, uses
from depinplace_codemods.analysis.names.definitions import ANYTHING, UNKNOWN, Installed, Item, Unknown, Value
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.tree import Function, remembered_or

_LITERALS = (cst.List, cst.Tuple, cst.Set, cst.Dict, cst.BaseComp)
_DEEPEST_ITEM = 4


class Member(NamedTuple):
    value: Value
    branches: frozenset[cst.CSTNode]  # those that have to be taken for the container to get it


@dataclass(frozen=True)
class _Row(Unknown):
    """One item of `zip`, `enumerate` or `items()`."""

    call: cst.Call


@remembered_or(ANYTHING)
def values(project: Project, value: Value) -> frozenset[Value]:
    return defined.closure(value, lambda current: _step(project, current))


def _step(project: Project, value: Value) -> Iterable[Value] | None:
    following = defined.step(project, value)
    if following is not None:
        return following
    match value:
        case cst.Param():
            return _given_to(project, value)
        case cst.Attribute():
            return defined.field(project, values(project, value.value), value)
        case Item():
            return _items(project, value)
        case cst.Call() if syntax.callee(value) in operations.CASTS and (owner := syntax.receiver(value)):
            # `layer.to(device)` is the layer, and `x.to(dtype)` is another tensor.
            layers = [each for each in values(project, owner) if is_layer(project, each)]
            return [owner] if layers else None
    return None


def is_layer(project: Project, value: Value) -> bool:
    if not isinstance(value, cst.Call):
        return isinstance(value, defined.Instance)
    name = defined.installed_name(project, value.func)
    is_class = syntax.last_name(name)[:1].isupper()
    is_torchs = name.startswith("torch.nn.") and is_class and not name.endswith("Parameter")
    return is_torchs or bool(defined.classes_of(project, value))


def _given_to(project: Project, parameter: cst.Param) -> list[Value]:
    function = project.source_of(parameter).scope(parameter)
    assert isinstance(function, Function)
    if parameter.star:
        return [UNKNOWN]
    callers = uses.callers(project, function)
    found: list[Value] = [parameter.default] if parameter.default else []
    if callers.lost_at or not callers.calls:
        found.append(UNKNOWN)
    for use in callers.calls:
        for argument in uses.arguments_for(project, parameter, use):
            found.append(UNKNOWN if argument.star else argument.value)
    return found


def _items(project: Project, item: Item) -> list[Value]:
    if _depth(item) > _DEEPEST_ITEM:  # `state = state[0]` would go on for ever
        return [UNKNOWN]
    found: list[Value] = []
    for container in values(project, item.container):
        if isinstance(container, _Row):
            found.append(_in_row(container.call, item.index))
        elif isinstance(container, cst.Call) and syntax.callee(container) in ("zip", "enumerate", "items"):
            found.append(_Row(container))
        elif isinstance(container, cst.Tuple) and _has_index(container, item.index):
            found.append(container.elements[item.index or 0].value)
        elif is_container(project, container):
            found += [member.value for member in members(project, container)]
        elif isinstance(container, cst.Call) and syntax.callee(container) in operations.READ_ITEMS:
            found.append(Item(syntax.receiver(container) or UNKNOWN))
        elif isinstance(container, cst.Call | cst.BinaryOperation) and not is_layer(project, container):
            found.append(container)  # an item of a tensor is a tensor
        elif not isinstance(container, cst.AugAssign):
            found.append(UNKNOWN)
    return found


def _depth(value: Value) -> int:
    return 1 + _depth(value.container) if isinstance(value, Item) else 0


def _has_index(row: cst.Tuple, index: int | None) -> bool:
    is_plain = all(isinstance(element, cst.Element) for element in row.elements)
    return is_plain and index is not None and index < len(row.elements)


def _in_row(call: cst.Call, index: int | None) -> Value:
    name = syntax.callee(call)
    if index is None or any(argument.star for argument in call.args):
        return UNKNOWN
    if name == "zip" and index < len(call.args):
        return Item(call.args[index].value)
    if name == "enumerate" and index == 1 and call.args:
        return Item(call.args[0].value)
    if name == "items" and index == 1:
        return Item(syntax.receiver(call) or UNKNOWN)
    return UNKNOWN


def is_container(project: Project, value: Value) -> bool:
    if isinstance(value, cst.Call):
        return syntax.last_name(defined.installed_name(project, value.func)) in operations.COLLECTIONS
    if isinstance(value, cst.BinaryOperation):
        return isinstance(value.left, _LITERALS) or isinstance(value.right, _LITERALS)
    return isinstance(value, _LITERALS)


@remembered_or([Member(UNKNOWN, frozenset())])
def members(project: Project, container: Value) -> list[Member]:
    """What a container is made with, and then what is added to it, in the order of the source."""
    assert isinstance(container, cst.CSTNode)
    found = [*_initial_members(project, container), *_added_members(project, container)]
    own_branches = _conditions(project, container)
    found = [Member(member.value, member.branches - own_branches) for member in found]
    if all(_loses_nothing(project, node) for node in _names_of(project, container)):
        return found
    # Any of them may be gone, so each gets a branch of its own.
    return [Member(member.value, member.branches | {cst.Pass()}) for member in found]


@remembered_or(True)
def _loses_nothing(project: Project, node: cst.CSTNode) -> bool:
    """False if the code around a container's name may replace or remove a member."""
    source = project.source_of(node)
    part = source.parent(node)
    if isinstance(part, cst.Assign | cst.Arg):
        return all(_loses_nothing(project, access) for access in _under_other_names(project, part))
    if not isinstance(part, cst.Subscript | cst.Attribute) or part.value is not node:
        return True
    if isinstance(part, cst.Attribute) and part.attr.value in ("pop", "remove", "clear", "_modules"):
        return False
    return not defined.is_target(source, part)


def _under_other_names(project: Project, handing: cst.Assign | cst.Arg) -> Iterator[cst.CSTNode]:
    """The uses of the variable or the parameter that takes a value."""
    if isinstance(handing, cst.Assign):
        for assigned in handing.targets:
            yield from mentions.accesses(project, assigned.target)
        return
    call = project.parent(handing)
    if not isinstance(call, cst.Call) or handing.star:
        return
    for function in defined.definitions(project, call.func):
        if isinstance(function, Function):
            for parameter in syntax.parameter_nodes(function):
                if uses.arguments_for(project, parameter, uses.Use(call, tuple(call.args))) == [handing]:
                    yield from mentions.accesses(project, parameter)


def _conditions(project: Project, node: cst.CSTNode) -> frozenset[cst.CSTNode]:
    """The branches around a node, and the loops that may run no round."""
    source = project.source_of(node)
    loops = [loop for loop in source.loops_around(node) if not _runs(project, loop)]
    return source.branches_around(node) | set(loops)


def _runs(project: Project, loop: cst.For | cst.While | cst.CompFor) -> bool:
    if isinstance(loop, cst.While):
        return False
    return all(_has_items(project, iterated) for iterated in values(project, loop.iter))


def _has_items(project: Project, iterated: Value) -> bool:
    if isinstance(iterated, cst.List | cst.Tuple):
        return any(isinstance(element, cst.Element) for element in iterated.elements)
    if (
        not isinstance(iterated, cst.Call)
        or syntax.dotted(iterated.func) != "range"
        or len(iterated.args) != 1
    ):
        return False
    counts = values(project, iterated.args[0].value)
    return all(isinstance(count, cst.Integer) and count.evaluated_value > 0 for count in counts)


def _member(project: Project, node: cst.CSTNode) -> Member:
    return Member(node, _conditions(project, node))


def _spread(project: Project, node: cst.BaseExpression) -> Iterator[Member]:
    """The members that `*node` stands for."""
    containers = [value for value in values(project, node) if not isinstance(value, cst.AugAssign)]
    branches = _conditions(project, node)
    for container in containers:
        own = branches
        if syntax.is_sliced(node):
            own |= {node}
        if len(containers) > 1 and isinstance(container, cst.CSTNode):
            own |= {container}
        if is_container(project, container):
            for member in members(project, container):
                yield Member(member.value, member.branches | own)
        else:
            yield Member(Item(container), own | {node})


def _initial_members(project: Project, container: cst.CSTNode) -> Iterator[Member]:
    match container:
        case cst.List() | cst.Tuple() | cst.Set() | cst.Dict():
            for element in container.elements:
                if isinstance(element, cst.StarredElement | cst.StarredDictElement):
                    yield from _spread(project, element.value)
                else:
                    yield _member(project, element.value)
        case cst.ListComp() | cst.SetComp() | cst.GeneratorExp() | cst.DictComp():
            made = container.value if isinstance(container, cst.DictComp) else container.elt
            member = _member(project, made)
            loop = container.for_in
            is_sure = _runs(project, loop) and not loop.ifs and not loop.inner_for_in
            yield member if is_sure else Member(member.value, member.branches | {loop})
        case cst.BinaryOperation():
            yield from _spread(project, container.left)
            if isinstance(container.operator, cst.Add):
                yield from _spread(project, container.right)
        case cst.Call():
            yield from _constructor_members(project, container)


def _constructor_members(project: Project, call: cst.Call) -> Iterator[Member]:
    name = syntax.last_name(defined.installed_name(project, call.func))
    for argument in call.args:
        is_one_layer = name == "Sequential" and not any(
            is_container(project, value) and not is_layer(project, value)
            for value in values(project, argument.value)
        )
        if argument.keyword or (is_one_layer and not argument.star):
            yield _member(project, argument.value)
            continue
        for member in _spread(project, argument.value):
            is_pair = name in ("OrderedDict", "dict", "ModuleDict") and isinstance(member.value, cst.Tuple)
            yield Member(Item(member.value, 1), member.branches) if is_pair else member


def _added_members(project: Project, container: cst.CSTNode) -> Iterator[Member]:
    additions: list[tuple[cst.BaseExpression, bool]] = []
    for node in _names_of(project, container):
        additions += _addition(project, node)
    additions.sort(key=lambda addition: project.source_of(addition[0]).start(addition[0]))
    home = project.source_of(container)
    for value, is_many in additions:
        elsewhere = project.source_of(value) is not home or home.scope(value) is not home.scope(container)
        for member in _spread(project, value) if is_many else [_member(project, value)]:
            yield Member(member.value, member.branches | {value}) if elsewhere else member


def _names_of(project: Project, container: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """The uses of the variable or attribute that a container is assigned to."""
    for target, value in syntax.bindings(project.parent(container) or container):
        if value is container:
            yield from mentions.accesses(project, target)
            yield from _augmented(project, target)


def _augmented(project: Project, target: cst.BaseExpression) -> list[cst.CSTNode]:
    """The targets of `layers += [...]`, which libcst counts as no read."""
    source = project.source_of(target)
    name = syntax.dotted(target)
    statements = source.find(source.scope(target), cst.AugAssign)
    return [statement.target for statement in statements if syntax.dotted(statement.target) == name]


def _addition(project: Project, node: cst.CSTNode) -> list[tuple[cst.BaseExpression, bool]]:
    """What the code around a container's name adds to it, and whether that is many items."""
    parent = project.parent(node)
    if isinstance(parent, cst.AugAssign) and parent.target is node:
        return [(parent.value, True)]
    outer = project.parent(parent) if parent else None
    if isinstance(parent, cst.Attribute) and isinstance(outer, cst.Call) and outer.args:
        method = parent.attr.value
        if method in operations.ADD_ONE | operations.ADD_MANY:
            return [(outer.args[-1].value, method in operations.ADD_MANY)]
    if isinstance(parent, cst.Subscript) and isinstance(outer, cst.AssignTarget):
        assignment = project.parent(outer)
        assert isinstance(assignment, cst.Assign)
        return [(assignment.value, False)]
    return []


def constructors(project: Project, call: cst.Call) -> Iterator[tuple[Value, list[cst.Arg]]]:
    """What a call may call, each with its arguments. A `partial` adds its own."""
    for value in values(project, call.func):
        if isinstance(value, cst.Call) and is_partial(project, value):
            for inner in values(project, value.args[0].value):
                yield inner, [*call.args, *value.args[1:]]
        else:
            yield value, list(call.args)


def is_partial(project: Project, call: cst.Call) -> bool:
    return bool(call.args) and defined.installed_name(project, call.func) == "functools.partial"


def is_torch(value: Value) -> bool:
    return isinstance(value, Installed) and syntax.root(value.name) == "torch"
