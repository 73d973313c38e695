"""Follows values through a function, on all its paths, to tell which names may share a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable

import libcst as cst

from depinplace_codemods.source import syntax
from depinplace_codemods.source.tree import LOOPS, Scope, Tree, remembered

# Where a value came from: the expression that made it, or the name by which it entered the function.
Origins = frozenset[cst.CSTNode | str]
Names = dict[str, Origins]
_ITEMS = "<items>"
_COLLECTING = {"append", "extend", "insert", "appendleft", "update", "setdefault", "put"}


def origins(source: Tree, value: cst.BaseExpression) -> Origins:
    flow = _flow(source, source.scope(value))
    return flow.origins(value, flow.before(value))


def aliases(source: Tree, value: cst.BaseExpression) -> set[str]:
    """The names that may hold a value's tensor, among them those that nothing has bound yet."""
    names, made_by = _flow(source, source.scope(value)).before(value), origins(source, value)
    entered = {origin for origin in made_by - {_ITEMS} if isinstance(origin, str) and origin not in names}
    return entered | {name for name, held in names.items() if held & made_by}


@remembered
def _flow(source: Tree, scope: Scope) -> _Flow:
    return _Flow(source, scope, functools.partial(may_pass_on, source))


def may_pass_on(source: Tree, call: cst.Call) -> bool:
    """Whether a call may return the very tensor that it is given first."""
    helpers = source.functions.get(syntax.callee(call), ())
    return _torch_passes_on(source, call) or any(_returns_argument(source, helper) for helper in helpers)


def _torch_passes_on(source: Tree, call: cst.Call) -> bool:
    if isinstance(call.func, cst.Subscript):  # `self.ops[i](x)` may be any layer of the file
        return _builds_identity(source, source.module)
    return syntax.may_return_input(call) or syntax.callee(call) in _passing_layers(source, source.module)


@remembered
def _builds_identity(source: Tree, module: cst.Module) -> bool:
    return any(syntax.callee(call) == "Identity" for call in source.calls)


@remembered
def _passing_layers(source: Tree, module: cst.Module) -> set[str]:
    """By their last name: `act` for `self.act = nn.ReLU(inplace=True)`."""
    return {
        name.rpartition(".")[2]
        for node in source.walk(module)
        for target, value in syntax.bindings(node)
        if (name := syntax.dotted(target))
        for part in syntax.shared_parts(value)
        if isinstance(part, cst.Call) and syntax.callee(part)[:1].isupper() and syntax.may_return_input(part)
    }


@remembered
def _returns_argument(source: Tree, function: cst.FunctionDef) -> bool:
    """It does not look into the helpers of a helper, so recursion cannot trap it."""
    flow = _Flow(source, function, functools.partial(_torch_passes_on, source))
    results = (node.value for node in source.walk(function) if isinstance(node, cst.Return) and node.value)
    arguments = set(syntax.parameters(function)) - {"self", "cls"}
    return any(flow.origins(result, flow.before(result)) & arguments for result in results)


class _Flow:
    """What each name of a scope may hold before each of its statements."""

    def __init__(self, source: Tree, scope: Scope, passes_on: Callable[[cst.Call], bool]) -> None:
        self._source, self._passes_on = source, passes_on
        self._states: dict[cst.CSTNode, Names] = {}
        if not isinstance(scope, cst.Lambda):
            self._run(scope if isinstance(scope, cst.Module) else scope.body, {})

    def before(self, node: cst.CSTNode) -> Names:
        return next((self._states[n] for n in self._source.ancestors(node) if n in self._states), {})

    def origins(self, value: cst.CSTNode, names: Names) -> Origins:
        found: set[cst.CSTNode | str] = set()
        for part in syntax.shared_parts(value):
            path = syntax.dotted(part)
            if path not in ("None", "True", "False") and not isinstance(
                part, cst.BaseNumber | cst.BaseString
            ):
                found |= names.get(path, {path}) if path else {part}
            if isinstance(part, cst.Call) and part.args and self._passes_on(part):
                found |= self.origins(part.args[0].value, names)
        return frozenset(found)

    def _run(self, node: cst.CSTNode, names: Names) -> Names:
        if isinstance(node, cst.FunctionDef | cst.ClassDef | cst.BaseExpression):
            return names
        self._states[node] = names
        if isinstance(node, cst.BaseSmallStatement):
            return self._after(node, names)
        if isinstance(node, cst.If):
            return _merged(
                self._run(node.body, names), self._run(node.orelse, names) if node.orelse else names
            )
        if isinstance(node, LOOPS):
            for _ in range(2 if len(self._source.loops_around(node)) < 4 else 1):
                entering = dict(names)
                if isinstance(node, cst.For):  # the loop's items belong to whatever it runs over
                    held = self.origins(node.iter, names) | {_ITEMS}
                    entering.update(
                        (syntax.dotted(target) or "", held) for target in syntax.targets(node.target)
                    )
                names = _merged(names, self._run(node.body, entering))
            return self._run(node.orelse, names) if node.orelse else names
        for child in self._source.children(node):
            after = self._run(child, names)
            names = _merged(names, after) if isinstance(child, cst.ExceptHandler | cst.MatchCase) else after
        return names

    def _after(self, statement: cst.BaseSmallStatement, names: Names) -> Names:
        changed: Names = {}

        def add(container: cst.BaseExpression, value: cst.CSTNode) -> None:
            if path := syntax.dotted(syntax.base(container)):
                changed[path] = names.get(path, frozenset([path])) | self.origins(value, names)

        for target, value in syntax.bindings(statement):
            if path := syntax.dotted(target):
                made_by = self.origins(value, names)
                # The results that one call returns together are different tensors.
                alone = isinstance(statement, cst.Assign) and len(statement.targets) == 1
                changed[path] = made_by - {value} | {target} if alone and value in made_by else made_by
            elif isinstance(target, cst.Subscript) and self._is_container(target, names):
                add(target, value)
        match statement:
            case cst.AugAssign(value=cst.Tuple() | cst.List()):
                add(statement.target, statement.value)
            case cst.Expr(value=cst.Call(func=cst.Attribute() as method, args=arguments)):
                for argument in arguments if method.attr.value in _COLLECTING else ():
                    add(method.value, argument.value)
        return {**names, **changed} if changed else names

    def _is_container(self, item: cst.Subscript, names: Names) -> bool:
        """Assigning to an item of a tensor copies the value. A list or a dict keeps it."""
        key = item.slice[0].slice
        empty = not self.origins(item.value, names) and syntax.dotted(item.value) in names
        return empty or (isinstance(key, cst.Index) and isinstance(key.value, cst.BaseString))


def _merged(first: Names, second: Names) -> Names:
    return {
        name: first.get(name, frozenset([name])) | second.get(name, frozenset([name]))
        for name in first | second
    }
