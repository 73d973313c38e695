"""Where a function binds and reads its names, on all its paths."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.tree import LOOPS, Function, Loop, Statement, Tree, remembered

_READS_ALL_NAMES = {"locals", "vars", "eval", "exec", "globals"}


@remembered
def reads(source: Tree, node: cst.CSTNode) -> frozenset[str]:
    """The plain names whose values a piece of code may read. Asking for a shape reads none."""
    return reads_outside(source, node, None)


def reads_outside(source: Tree, node: cst.CSTNode, skip: cst.CSTNode | None) -> frozenset[str]:
    found: set[str] = set()
    pending = [node]
    while pending:
        current = pending.pop()
        if current is skip:
            continue
        match current:
            case cst.Name(value=name):
                found.add(name)
            case cst.Attribute(value=cst.Name(), attr=cst.Name(value=name)) if name in operations.METADATA:
                pass
            case cst.Attribute(value=value) | cst.Arg(value=value):
                pending.append(value)
            case cst.AssignTarget(target=target):
                pending += [part for part in syntax.targets(target) if not isinstance(part, cst.Name)]
            case cst.FunctionDef() | cst.Lambda():
                found |= _free_names(source, current)
            case cst.Call(func=cst.Name(value=name)) if _reads_all_names(name, current):
                found |= own_names(source, source.scope(current))
            case _:
                pending += source.children(current)
    return frozenset(found)


def _reads_all_names(name: str, call: cst.Call) -> bool:
    return name in _READS_ALL_NAMES and (name != "vars" or not call.args)


def _free_names(source: Tree, function: Function) -> frozenset[str]:
    defaults: set[str] = set()
    for parameter in syntax.parameter_nodes(function):
        if parameter.default:
            defaults |= reads(source, parameter.default)
    return (reads(source, function.body) - local_names(source, function)) | defaults


@remembered
def own_names(source: Tree, scope: cst.CSTNode) -> frozenset[str]:
    """The variables that a scope binds."""
    found = set(syntax.parameters(scope)) if isinstance(scope, Function) else set()
    for node in source.find(scope, (cst.AssignTarget, cst.AnnAssign, cst.AugAssign, cst.For, cst.CompFor)):
        assert hasattr(node, "target")
        if source.scope(node) is scope:
            found.update(
                target.value for target in syntax.targets(node.target) if isinstance(target, cst.Name)
            )
    return frozenset(found)


@remembered
def local_names(source: Tree, scope: cst.CSTNode) -> frozenset[str]:
    """Those that it binds, and does not declare global or nonlocal."""
    declared = {item.name.value for item in source.find(scope, cst.NameItem) if source.scope(item) is scope}
    return own_names(source, scope) - declared


@remembered
def captured(source: Tree, scope: cst.CSTNode) -> frozenset[str]:
    """The names that the functions and stored generators inside a scope may use, whenever they run."""
    found: set[str] = set()
    for inner in source.find(scope, (cst.FunctionDef, cst.Lambda, cst.GeneratorExp)):
        if inner is scope or source.enclosing(source.parents[inner], (cst.FunctionDef, cst.Lambda)) not in (
            scope,
            None,
        ):
            continue
        if isinstance(inner, Function):
            found |= _free_names(source, inner)
            found.update(item.name.value for item in source.find(inner, cst.NameItem))
        elif isinstance(source.parent(inner), cst.Assign):
            found |= reads(source, inner)
    return frozenset(found)


def binds(statement: cst.CSTNode, name: str) -> bool:
    """Whether a statement is sure to give the name another value."""
    if isinstance(statement, cst.With):
        return any(binds(inner, name) for inner in statement.body.body)
    return any(syntax.dotted(target) == name for target, _ in syntax.bindings(statement))


def _first_use(source: Tree, statements: Sequence[cst.CSTNode], name: str) -> cst.CSTNode | bool:
    """The statement that may read the name first. Else whether the code may fall through with it as it is."""
    for statement in statements:
        if name in reads(source, statement):
            nests = isinstance(statement, cst.With | cst.For | cst.While | cst.If)
            if reader := _inner_reader(source, statement, name) if nests else statement:
                return reader
        last = statement.body[-1] if isinstance(statement, cst.SimpleStatementLine) else statement
        if binds(statement, name) or isinstance(last, cst.Return | cst.Raise):
            return False
    return True


def first_reader(source: Tree, statements: Sequence[cst.CSTNode], name: str) -> cst.CSTNode | None:
    """The statement that may read a name before any other has bound it."""
    use = _first_use(source, statements, name)
    return None if isinstance(use, bool) else use


def _inner_reader(source: Tree, compound: cst.CSTNode, name: str) -> cst.CSTNode | None:
    for part in source.children(compound):
        reader = None
        if isinstance(part, cst.BaseSuite):
            reader = None if _is_loop_variable(compound, name) else first_reader(source, part.body, name)
        elif isinstance(part, cst.Else | cst.If):
            reader = _inner_reader(source, part, name)
        elif part is not getattr(compound, "target", None) and name in reads(source, part):
            reader = part
        if reader:
            return reader
    return None


def _is_loop_variable(loop: cst.CSTNode, name: str) -> bool:
    return isinstance(loop, cst.For) and name in map(syntax.dotted, syntax.targets(loop.target))


def reader_after(source: Tree, start: cst.CSTNode, name: str) -> cst.CSTNode | None:
    """Code that may read a name, on a path on from a statement or round a loop, before it is bound again."""
    scope = source.scope(start)
    if name in captured(source, scope):
        return _capturing(source, scope, name)
    if handler := _handler_reading(source, start, name):
        return handler
    for node in source.ancestors(start):
        if node is scope:
            break
        if isinstance(node, LOOPS) and node is not start and (reader := _next_round(source, node, name)):
            return reader
        later = statements_after(source, node)
        use = _first_use(source, later, name)
        if not isinstance(use, bool):
            return use
        if not use and not _may_skip(source, later):
            return None
    return None


def _capturing(source: Tree, scope: cst.CSTNode, name: str) -> cst.CSTNode:
    for occurrence in source.occurrences(name):
        inner = source.scope(occurrence)
        if inner is not scope and scope in source.ancestors(inner) and name not in local_names(source, inner):
            return occurrence
    return scope


def _handler_reading(source: Tree, start: cst.CSTNode, name: str) -> cst.CSTNode | None:
    """An exception may skip any binding, and so reach the handlers or the code below them."""
    for around in source.statements_around(start):
        if isinstance(around, cst.Try | cst.TryStar):
            later = statements_after(source, around)
            for part in (*around.handlers, around.orelse, around.finalbody, *later):
                if part is not None and name in reads(source, part):
                    return part
    return None


def _may_skip(source: Tree, statements: Sequence[cst.CSTNode]) -> bool:
    """A `break` or `continue` can skip the statement that would bind a name."""
    if not source.loops_around(statements[0]):
        return False
    return any(source.find(statement, (cst.Break, cst.Continue)) for statement in statements)


def _next_round(source: Tree, loop: Loop, name: str) -> cst.CSTNode | None:
    if isinstance(loop, cst.While) and name in reads(source, loop.test):
        return loop.test
    if loop.orelse and name in reads(source, loop.orelse):
        return loop.orelse
    return None if _is_loop_variable(loop, name) else first_reader(source, loop.body.body, name)


@remembered
def _positions(source: Tree, block: cst.CSTNode) -> dict[cst.CSTNode, int]:
    if not isinstance(block, cst.BaseSuite | cst.Module | cst.SimpleStatementLine):
        return {}
    return {statement: index for index, statement in enumerate(block.body)}


def statements_after(source: Tree, statement: cst.CSTNode) -> Sequence[Statement]:
    """The rest of its block."""
    index = _positions(source, source.parent(statement) or statement).get(statement)
    return () if index is None else source.block_of(statement)[index + 1 :]


def earlier_statements(source: Tree, node: cst.CSTNode) -> Iterator[Statement]:
    """The statements that are sure to have run before a node, nearest first."""
    for statement in source.statements_around(node):
        index = _positions(source, source.parents[statement])[statement]
        yield from reversed(source.block_of(statement)[:index])


def definition(source: Tree, node: cst.CSTNode, name: str) -> tuple[Statement, cst.BaseExpression] | None:
    """The assignment that gives a name its value at a node, and that value. None if there may be several."""
    for statement in earlier_statements(source, node):
        if assigns(source, statement, name):
            return _last_assignment(source, statement, name)
    return None


def _last_assignment(
    source: Tree, statement: cst.CSTNode, name: str
) -> tuple[Statement, cst.BaseExpression] | None:
    if isinstance(statement, cst.With):
        inner = [line for line in statement.body.body if assigns(source, line, name)]
        return _last_assignment(source, inner[-1], name)
    if isinstance(statement, cst.SimpleStatementLine):
        for target, value in syntax.bindings(statement):
            if syntax.dotted(target) == name:
                return statement, value
    return None


def assigns(source: Tree, statement: cst.CSTNode, name: str) -> bool:
    """Whether a statement holds an assignment to the name, on any path."""
    return name in _assigned(source, statement)


@remembered
def _assigned(source: Tree, statement: cst.CSTNode) -> set[str | None]:
    found: set[str | None] = set()
    for assignment in source.find(statement, (cst.Assign, cst.AnnAssign)):
        found.update(syntax.dotted(target) for target, _ in syntax.bindings(assignment))
    return found


def may_jump(source: Tree, statement: cst.CSTNode) -> bool:
    """Whether control may leave a statement other than at its end, or by an exception."""
    inside = set(source.walk(statement))
    for node in inside:
        if isinstance(node, cst.Break | cst.Continue) and source.enclosing(node, LOOPS) not in inside:
            return True
        if isinstance(node, cst.Return | cst.Yield) and source.scope(node) not in inside:
            return True
    return False


def rest_of_block(source: Tree, node: cst.CSTNode) -> range:
    """The lines from a node to the end of its block."""
    statement = source.statement_of(node)
    if statement is None:
        return range(0)
    return range(source.start(node)[0], source.end(source.block_of(statement)[-1])[0] + 1)
