"""`f(x)` becomes `f(x.clone())` where `f` saves `x`. The write stays, and everybody still sees it."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.sharing import is_seen, saves_shared_operand
from depinplace_codemods.edits import Edit, Splice
from depinplace_codemods.facts.faults import Fault, Frame, Kind
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source

_OPERATIONS = (cst.Call, cst.BinaryOperation, cst.Subscript, cst.AugAssign)
_PER_LOOP = 0.1  # a copy outside a loop is made once


def copy_operand(fault: Fault, project: Project) -> Iterator[Edit]:
    write_sites = {frame.site.span for frame in fault.written}
    for depth, frame in enumerate(fault.saved):
        source = project[frame.site.unit]
        nodes = [node for node in source.nodes_at(frame.site) if isinstance(node, _OPERATIONS)]
        is_exact = frame.site.column is not None
        if (
            frame.site.span in write_sites
            and is_exact
            and not (depth == 0 and nodes and _writes_itself(nodes[0]))
        ):
            return  # the write is inside this call, and a copy of its argument would hide it
        if nodes and saves_shared_operand(fault, project, nodes[0], depth):
            return
        operands = [
            operand for node in nodes if is_exact or not _only_views(node) for operand in _operands(node)
        ]
        holders = frame.holders if frame.holders is not None else _holders_by_write(fault, project, frame)
        named = [operand for operand in operands if _holds(operand, holders)]
        loops = len(source.loops_around(nodes[0])) if nodes else 0
        # A parameter is better updated later than copied at every step.
        rank = (3.9 if fault.kind is Kind.ORDER else 2.5 if fault.saved_result else 2) + min(
            loops, 3
        ) * _PER_LOOP
        if named:
            copies = tuple(change for operand in named for change in _copy(source, operand, holders))
            yield Edit(
                copies, f"let the operation save a copy of `{source.brief(named[0])}`", rank + depth / 100
            )
            yield from _at_definition(fault, source, named, rank + 0.02)
        elif wrapped := next(filter(_wraps_array, operands), None):
            yield Edit(
                source.call_method(wrapped, "clone()"),
                f"let the operation save a copy of `{source.brief(wrapped)}`",
                2.7,
            )
        elif depth == 0 and not fault.saved_result and not (fault.write and fault.write.is_update):
            for operand in operands:
                if isinstance(syntax.base(operand), cst.Call) or (
                    frame.holders is None and _may_be_tensor(operand)
                ):
                    description = f"let the operation save a copy of `{source.brief(operand)}`"
                    yield Edit(source.call_method(operand, "clone()"), description, 2.8)


def _writes_itself(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.AugAssign) or (isinstance(node, cst.Call) and syntax.is_in_place(node))


def _only_views(node: cst.CSTNode) -> bool:
    return (
        isinstance(node, cst.BaseExpression) and syntax.viewed(node) is not None and not _writes_itself(node)
    )


def _wraps_array(operand: cst.BaseExpression | None) -> bool:
    """The run finds no names for numpy's memory."""
    while operand is not None:
        if isinstance(operand, cst.Call) and syntax.callee(operand) in ("from_numpy", "as_tensor"):
            return True
        operand = syntax.viewed(operand)
    return False


def _may_be_tensor(operand: cst.BaseExpression) -> bool:
    return syntax.dotted(syntax.base(operand)) not in (None, "self", "True", "False", "None")


def _operands(node: cst.CSTNode) -> Iterator[cst.BaseExpression]:
    """What an operation reads. The tensor that it writes is not among them."""
    given: list[cst.BaseExpression] = []
    match node:
        case cst.Call():
            skipped = syntax.subject(node) if syntax.is_in_place(node) else None
            receiver = [node.func.value] if isinstance(node.func, cst.Attribute) else []
            arguments = (
                a.value for a in node.args if not a.star and not (a.keyword and a.keyword.value == "out")
            )
            given = [operand for operand in (*receiver, *arguments) if operand is not skipped]
        case cst.BinaryOperation():
            given = [node.left, node.right]
        case cst.AugAssign():
            given = [node.value]
        case cst.Subscript():
            given = [element.slice.value for element in node.slice if isinstance(element.slice, cst.Index)]
    for operand in given:
        yield from syntax.targets(operand)


def _holders_by_write(fault: Fault, project: Project, saving: Frame) -> frozenset[str]:
    """Where the run has no names, as in TorchScript, the write's own target is the best guess."""
    found: set[str] = set()
    for frame in fault.written:
        if (frame.site.unit, frame.site.function) != (saving.site.unit, saving.site.function):
            continue
        found |= frame.holders or set()
        for node in project[frame.site.unit].nodes_at(frame.site):
            written: list[cst.BaseExpression] = [
                target for target, _ in syntax.bindings(node) if isinstance(target, cst.Subscript)
            ]
            if isinstance(node, cst.AugAssign):
                written.append(node.target)
            elif isinstance(node, cst.Call) and syntax.is_in_place(node):
                written.append(node)
            found.update(syntax.dotted(syntax.base(target)) or "" for target in written)
    return frozenset(found)


def _holds(operand: cst.BaseExpression, holders: frozenset[str]) -> bool:
    name = syntax.dotted(syntax.base(operand))
    return name is not None and bool({name, f"{name}[]"} & holders)


def _copy(source: Source, operand: cst.BaseExpression, holders: frozenset[str]) -> tuple[Splice, ...]:
    if f"{syntax.dotted(operand)}[]" in holders:
        return source.prefix(operand, "tuple(t.clone() for t in "), source.suffix(operand, ")")
    return source.call_method(operand, "clone()")


def _at_definition(
    fault: Fault, source: Source, operands: list[cst.BaseExpression], rank: float
) -> Iterator[Edit]:
    """A named view that several operations save is copied once, if it is not used after the write."""
    scope = source.scope(operands[0])
    sites = (frame.site for frame in fault.written if frame.site.unit == source.unit)
    write = next((n for site in sites for n in source.nodes_at(site)[:1] if source.scope(n) is scope), None)
    name = syntax.dotted(syntax.base(operands[0]))
    defined = flow.definition(source, operands[0], name) if name else None
    if (
        write is None
        or name is None
        or defined is None
        or len(operands) > 1
        or syntax.viewed(defined[1]) is None
    ):
        return
    statement = source.enclosing(write, cst.BaseSmallStatement) or write
    written = statement.target if isinstance(statement, cst.AugAssign) else write
    is_piece = isinstance(defined[1], cst.Call) and syntax.callee(defined[1]) in syntax.PIECES
    if not is_piece and name not in flow.reads(source, written) and not is_seen(source, statement, name):
        yield Edit(source.call_method(defined[1], "clone()"), f"make `{name}` a copy instead of a view", rank)
