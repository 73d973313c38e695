"""Where a function binds and reads its names, on all its paths."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from depinplace_codemods.source import syntax
from depinplace_codemods.source.tree import LOOPS, Statement, Tree, remembered


@remembered
def reads(source: Tree, node: cst.CSTNode) -> frozenset[str]:
    """The plain names whose values a piece of code may read. Asking for a shape reads none."""
    return reads_outside(source, node, None)


def reads_outside(source: Tree, node: cst.CSTNode, skip: cst.CSTNode | None) -> frozenset[str]:
    found, pending = set(), [node]
    while pending:
        match current := pending.pop():
            case _ if current is skip:
                pass
            case cst.Name(value=name):
                found.add(name)
            case cst.Attribute(value=cst.Name(), attr=cst.Name(value=name)) if name in syntax.METADATA:
                pass
            case cst.Attribute(value=value) | cst.Arg(value=value):
                pending.append(value)
            case cst.AssignTarget(target=target):
                pending += (part for part in syntax.targets(target) if not isinstance(part, cst.Name))
            case cst.FunctionDef() | cst.Lambda():
                found |= _free_names(source, current)
            case _:
                pending += source.children(current)
    return frozenset(found)


def _free_names(source: Tree, function: cst.FunctionDef | cst.Lambda) -> frozenset[str]:
    declared = (n for n in source.walk(function.body) if isinstance(n, cst.NameItem))
    return (reads(source, function.body) - own_names(source, function)) | {
        item.name.value for item in declared
    }


@remembered
def own_names(source: Tree, scope: cst.CSTNode) -> frozenset[str]:
    """The names that a scope binds."""
    found = set(syntax.parameters(scope)) if isinstance(scope, cst.FunctionDef | cst.Lambda) else set()
    for node in source.walk(scope):
        if isinstance(node, cst.AssignTarget | cst.AnnAssign | cst.AugAssign | cst.For | cst.CompFor):
            found.update(
                target.value for target in syntax.targets(node.target) if isinstance(target, cst.Name)
            )
    return frozenset(found)


@remembered
def local_names(source: Tree, scope: cst.CSTNode) -> frozenset[str]:
    """Those that it binds, and does not declare global or nonlocal."""
    declared = {node.name.value for node in source.walk(scope) if isinstance(node, cst.NameItem)}
    return own_names(source, scope) - declared


@remembered
def _captured(source: Tree, scope: cst.CSTNode) -> frozenset[str]:
    """The names that the functions inside a scope may read, whenever they are called."""
    inner = (n for n in source.walk(scope) if isinstance(n, cst.FunctionDef | cst.Lambda) and n is not scope)
    return frozenset().union(*(_free_names(source, function) for function in inner))


def binds(statement: cst.CSTNode, name: str) -> bool:
    """Whether a statement is sure to give the name another value."""
    if isinstance(statement, cst.SimpleStatementLine):
        return any(binds(small, name) for small in statement.body)
    if isinstance(statement, cst.With):
        return any(binds(inner, name) for inner in statement.body.body)
    return any(syntax.dotted(target) == name for target, _ in syntax.bindings(statement))


def first_use(source: Tree, statements: Sequence[cst.CSTNode], name: str) -> bool | None:
    """True if the name may be read first, False if it is sure not to be, None if the code falls through."""
    for statement in statements:
        nests = isinstance(statement, cst.With | cst.For | cst.While | cst.If)
        if name in reads(source, statement) and (not nests or _reads_first(source, statement, name)):
            return True
        last = statement.body[-1] if isinstance(statement, cst.SimpleStatementLine) else statement
        if binds(statement, name) or isinstance(last, cst.Return | cst.Raise):
            return False
    return None


def _reads_first(source: Tree, compound: cst.CSTNode, name: str) -> bool:
    rebinds = isinstance(compound, cst.For) and name in map(syntax.dotted, syntax.targets(compound.target))
    for part in source.children(compound):
        if isinstance(part, cst.BaseSuite):
            if not rebinds and first_use(source, part.body, name):
                return True
        elif isinstance(part, cst.Else | cst.If):
            if _reads_first(source, part, name):
                return True
        elif part is not getattr(compound, "target", None) and name in reads(source, part):
            return True
    return False


def is_read_after(source: Tree, start: cst.CSTNode, name: str) -> bool:
    """Whether any path on from a statement, or round a loop, may read a name before rebinding it."""
    scope = source.scope(start)
    if name in _captured(source, scope):
        return True
    for node in source.ancestors(start):
        parent = source.parent(node)
        if node is scope:
            break
        if isinstance(node, LOOPS) and node is not start and _read_in_next_round(source, node, name):
            return True
        if isinstance(parent, cst.BaseSuite | cst.Module | cst.SimpleStatementLine):
            index = _positions(source, parent).get(node)
            later = () if index is None else parent.body[index + 1 :]
            if (used := first_use(source, later, name)) is not None and (
                used or not _may_jump(source, later)
            ):
                return used
    return False


def _may_jump(source: Tree, statements: Sequence[cst.CSTNode]) -> bool:
    """A `break` or `continue` can skip the statement that would rebind a name."""
    in_loop = bool(statements) and bool(source.loops_around(statements[0]))
    return in_loop and any(
        isinstance(n, cst.Break | cst.Continue) for s in statements for n in source.walk(s)
    )


@remembered
def _positions(source: Tree, block: cst.CSTNode) -> dict[cst.CSTNode, int]:
    return {statement: index for index, statement in enumerate(getattr(block, "body", ()))}


def _read_in_next_round(source: Tree, loop: cst.For | cst.While, name: str) -> bool:
    if isinstance(loop, cst.While):
        return name in reads(source, loop.test) or bool(first_use(source, loop.body.body, name))
    rebinds = name in map(syntax.dotted, syntax.targets(loop.target))
    return not rebinds and bool(first_use(source, loop.body.body, name))


def earlier_statements(source: Tree, node: cst.CSTNode) -> Iterator[Statement]:
    """The statements that are sure to have run before a node, nearest first."""
    for statement in source.statements_around(node):
        index = _positions(source, source.parent(statement) or statement)[statement]
        yield from reversed(source.block_of(statement)[:index])


def definition(source: Tree, node: cst.CSTNode, name: str) -> tuple[Statement, cst.BaseExpression] | None:
    """The assignment that gives a name its value at a node, and that value. None if there may be several."""
    for statement in earlier_statements(source, node):
        if not assigns(source, statement, name):
            continue
        while isinstance(statement, cst.With) and isinstance(statement.body, cst.IndentedBlock):
            statement = next(s for s in reversed(statement.body.body) if assigns(source, s, name))  # type: ignore[assignment]
        if not isinstance(statement, cst.SimpleStatementLine):
            return None
        pairs = (pair for small in statement.body for pair in syntax.bindings(small))
        return statement, next(value for target, value in pairs if syntax.dotted(target) == name)
    return None


def assigns(source: Tree, statement: cst.CSTNode, name: str) -> bool:
    """Whether a statement holds an assignment to the name, on any path."""
    return name in _assigned(source, statement)


@remembered
def _assigned(source: Tree, statement: cst.CSTNode) -> set[str | None]:
    return {syntax.dotted(target) for node in source.walk(statement) for target, _ in syntax.bindings(node)}
