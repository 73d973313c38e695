"""Follows values through a function, on all its paths, to tell which names may share a tensor."""

from __future__ import annotations

import libcst as cst

from depinplace_codemods import syntax
from depinplace_codemods.tree import LOOPS, Scope, Tree, remembered

# Where a value came from: the expression that made it, or the name by which it entered the function.
Origins = frozenset[cst.CSTNode | str]
Names = dict[str, Origins]
_COLLECTING = {"append", "extend", "insert", "appendleft", "update", "setdefault", "put"}


def origins(value: cst.CSTNode, names: Names) -> Origins:
    found: set[cst.CSTNode | str] = set()
    for part in syntax.shared_parts(value):
        path = syntax.dotted(part)
        if path not in ("None", "True", "False") and not isinstance(part, cst.BaseNumber | cst.BaseString):
            found |= names.get(path, {path}) if path else {part}
    return frozenset(found)


def names_before(source: Tree, statement: cst.BaseSmallStatement) -> Names:
    return _states(source, source.scope(statement)).get(statement, {})


@remembered
def _states(source: Tree, scope: Scope) -> dict[cst.CSTNode, Names]:
    states: dict[cst.CSTNode, Names] = {}
    if not isinstance(scope, cst.Lambda):
        _interpret(source, scope if isinstance(scope, cst.Module) else scope.body, {}, states)
    return states


def _merged(first: Names, second: Names) -> Names:
    return {
        name: first.get(name, frozenset([name])) | second.get(name, frozenset([name]))
        for name in first | second
    }


def _interpret(source: Tree, node: cst.CSTNode, names: Names, states: dict[cst.CSTNode, Names]) -> Names:
    if isinstance(node, cst.BaseSmallStatement):
        states[node] = names
        return _after(node, names)
    if isinstance(node, cst.FunctionDef | cst.ClassDef | cst.BaseExpression):
        return names
    if isinstance(node, cst.If):
        taken = _interpret(source, node.body, names, states)
        return _merged(taken, _interpret(source, node.orelse, names, states) if node.orelse else names)
    if isinstance(node, LOOPS):
        for _ in range(2 if len(source.loops_around(node)) < 4 else 1):
            entering = dict(names)
            if isinstance(node, cst.For):  # the loop's items belong to whatever it runs over
                held = origins(node.iter, names) | {"<items>"}
                entering.update((syntax.dotted(target) or "", held) for target in syntax.targets(node.target))
            names = _merged(names, _interpret(source, node.body, entering, states))
        return _interpret(source, node.orelse, names, states) if node.orelse else names
    for child in source.children(node):
        after = _interpret(source, child, names, states)
        names = _merged(names, after) if isinstance(child, cst.ExceptHandler | cst.MatchCase) else after
    return names


def _after(statement: cst.BaseSmallStatement, names: Names) -> Names:
    changed: Names = {}

    def add(container: cst.BaseExpression, value: cst.CSTNode) -> None:
        if path := syntax.dotted(syntax.base(container)):
            changed[path] = names.get(path, frozenset([path])) | origins(value, names)

    for target, value in syntax.bindings(statement):
        if path := syntax.dotted(target):
            made_by = origins(value, names)
            # The results that one call returns together are different tensors.
            unpacked = (
                made_by == {value} and isinstance(statement, cst.Assign) and len(statement.targets) == 1
            )
            changed[path] = frozenset([target]) if unpacked else made_by
        elif isinstance(target, cst.Subscript) and _is_container(target, names):
            add(target, value)
    match statement:
        case cst.AugAssign(value=cst.Tuple() | cst.List()):
            add(statement.target, statement.value)
        case cst.Expr(value=cst.Call(func=cst.Attribute() as method) as call) if (
            method.attr.value in _COLLECTING
        ):
            for argument in call.args:
                add(method.value, argument.value)
    return {**names, **changed} if changed else names


def _is_container(item: cst.Subscript, names: Names) -> bool:
    """Assigning to an item of a tensor copies the value. A list or a dict keeps it."""
    key = item.slice[0].slice
    made_by = origins(item.value, names)
    empty = not made_by and syntax.dotted(item.value) in names
    return empty or (isinstance(key, cst.Index) and isinstance(key.value, cst.BaseString))
