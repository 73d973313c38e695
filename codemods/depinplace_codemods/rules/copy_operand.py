"""`f(x)` becomes `f(x.clone())` where `f` saves `x`. The write stays, and everybody still sees it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from depinplace_codemods.analysis import flow, tensors
from depinplace_codemods.analysis.memory import hooks, sharing
from depinplace_codemods.analysis.memory.behaviour import behaviour
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names.values import values
from depinplace_codemods.edits import Change, Edit, Obstacle
from depinplace_codemods.facts.faults import Fault, Frame, Kind
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Statement

_OPERATIONS = (cst.Call, cst.BinaryOperation, cst.Subscript, cst.AugAssign)
_HOLDS = "every write stays as it is, and the operation neither writes, keeps nor returns what is copied"


def copy_operand(fault: Fault, project: Project) -> Iterator[Edit]:
    write_sites = {frame.site.span for frame in fault.written}
    for depth, frame in enumerate(fault.saved):
        source = project[frame.site.unit]
        nodes = [node for node in source.nodes_at(frame.site) if isinstance(node, _OPERATIONS)]
        is_exact = frame.site.column is not None
        is_the_write = depth == 0 and nodes and _writes_itself(nodes[0])
        if is_exact and frame.site.span in write_sites and not is_the_write:
            return  # the write is inside this call, and a copy of its argument would hide it
        operands: dict[cst.BaseExpression, cst.CSTNode] = {}
        for node in nodes:
            if is_exact or not _only_views(node):
                operands.update(dict.fromkeys(_operands(node), node))
        yield from _in_frame(fault, project, frame, operands, depth)


def _in_frame(
    fault: Fault, project: Project, frame: Frame, operands: dict[cst.BaseExpression, cst.CSTNode], depth: int
) -> Iterator[Edit]:
    holders = frame.holders if frame.holders is not None else _holders_by_write(fault, project, frame)
    named = {operand: node for operand, node in operands.items() if _holds(operand, holders)}
    if named:
        rank = Rank.COPY_PARAMETER if fault.kind is Kind.ORDER else Rank.COPY
        rank = Rank.LIKELY_COPY if fault.saved_result else rank
        yield _edit(project, named, holders, rank)
        if len(named) == 1:
            yield from _at_definition(fault, project, next(iter(named)), rank)
        return
    is_update = fault.write is not None and fault.write.is_update
    may_guess = depth == 0 and not fault.saved_result and not is_update
    for operand, node in operands.items():
        is_unnamed = isinstance(syntax.base(operand), cst.Call)
        is_unnamed |= frame.holders is None and _may_be_tensor(operand)
        if _wraps_array(operand) or (may_guess and is_unnamed):
            yield _edit(project, {operand: node}, holders, Rank.LIKELY_COPY)


def _edit(
    project: Project, operands: dict[cst.BaseExpression, cst.CSTNode], holders: frozenset[str], rank: Rank
) -> Edit:
    first = next(iter(operands))
    source = project.source_of(first)
    changes: list[Change] = []
    obstacle = None
    for operand, node in operands.items():
        obstacle = obstacle or _obstacle(project, node, operand)
        name = source.code(operand)
        if f"{syntax.dotted(operand)}[]" in holders:
            changes += _copy_items(project, operand)
            rank = max(rank, Rank.GUARDED_COPY)
        elif tensors.is_tensor(project, operand):
            changes += source.call_method(operand, "clone()")
        elif source.is_one_line(operand) and not source.find(operand, cst.Call):
            changes += _guarded(source, operand, f".clone() if torch.is_tensor({name}) else {name}")
            rank = max(rank, Rank.GUARDED_COPY)
        else:
            changes += source.call_method(operand, "clone()")
            obstacle = obstacle or Obstacle(
                f"`{source.brief(operand)}` may be no tensor", source.site_of(operand)
            )
    description = f"let the operation save a copy of `{source.brief(first)}`"
    return Edit(tuple(changes), description, rank, _HOLDS, obstacle, loops=len(source.loops_around(first)))


def _guarded(source: Source, operand: cst.BaseExpression, tail: str) -> tuple[Change, ...]:
    if isinstance(source.parent(operand), cst.Arg | cst.Element):
        return *source.import_torch(), source.suffix(operand, tail)
    return *source.import_torch(), source.prefix(operand, "("), source.suffix(operand, f"{tail})")


def _copy_items(project: Project, container: cst.BaseExpression) -> tuple[Change, ...]:
    source = project.source_of(container)
    name = source.code(container)
    made = values(project, container)
    if made and all(isinstance(value, cst.Dict | cst.DictComp) for value in made):
        opening, closing = "{k: t.clone() for k, t in ", ".items()}"
    elif made and all(isinstance(value, cst.List | cst.ListComp) for value in made):
        opening, closing = "[t.clone() for t in ", "]"
    elif all(isinstance(value, cst.Tuple) for value in made):
        opening, closing = "tuple(t.clone() for t in ", ")"
    else:  # a recurrent state is often None at first
        opening, closing = "tuple(t.clone() for t in ", f") if isinstance({name}, tuple) else {name}"
    return source.prefix(container, opening), source.suffix(container, closing)


def _obstacle(project: Project, node: cst.CSTNode, operand: cst.BaseExpression) -> Obstacle | None:
    """A copy would hide what the call does to the operand, or hide later writes from what it hands on."""
    if not isinstance(node, cst.Call):
        return None
    source = project.source_of(node)
    does = behaviour(project, node)
    spellings = set(source.ancestors(operand))  # an operand may stand in a tuple
    name = source.brief(operand)
    if does.writes & spellings:
        return Obstacle(f"the call may write to `{name}`", source.site_of(node))
    if does.keeps & spellings:
        return Obstacle(f"the call may keep `{name}`", source.site_of(node))
    if does.returns & spellings and not _is_used_up(project, node):
        return Obstacle(f"the call may return `{name}` itself", source.site_of(node))
    if registration := hooks.hook_that_keeps(project, node, only_input=True):
        return Obstacle(f"a forward hook may keep `{name}`", project.site_of(registration))
    return None


def _is_used_up(project: Project, node: cst.BaseExpression) -> bool:
    """Whether the code around an expression only computes with it."""
    parent = project.parent(node)
    if isinstance(parent, cst.BinaryOperation | cst.AugAssign):
        return True
    if isinstance(parent, cst.Assign):  # a slice takes the values, and not the tensor
        targets = [assigned.target for assigned in parent.targets]
        return all(isinstance(target, cst.Subscript) and syntax.has_slice(target) for target in targets)
    if isinstance(parent, cst.Subscript | cst.Tuple | cst.List):
        return _is_used_up(project, parent)
    outer = project.parent(parent) if isinstance(parent, cst.Arg | cst.Attribute | cst.Element) else None
    if isinstance(outer, cst.Tuple | cst.List):
        return _is_used_up(project, outer)
    if not isinstance(outer, cst.Call):
        return False
    does = behaviour(project, outer)
    if node in does.writes | does.keeps:
        return False
    return node not in does.returns or _is_used_up(project, outer)


def _writes_itself(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.AugAssign) or (isinstance(node, cst.Call) and syntax.is_in_place(node))


def _only_views(node: cst.CSTNode) -> bool:
    is_view = isinstance(node, cst.BaseExpression) and syntax.viewed(node) is not None
    return is_view and not _writes_itself(node)


def _wraps_array(operand: cst.BaseExpression | None) -> bool:
    """The run finds no names for numpy's memory."""
    while operand is not None:
        if isinstance(operand, cst.Call) and syntax.callee(operand) in ("from_numpy", "as_tensor"):
            return True
        operand = syntax.viewed(operand)
    return False


def _may_be_tensor(operand: cst.BaseExpression) -> bool:
    return syntax.base_name(operand) not in (None, "self", "True", "False", "None")


def _operands(node: cst.CSTNode) -> Iterator[cst.BaseExpression]:
    """What an operation reads. The tensor that it writes is not among them."""
    given: list[cst.BaseExpression | None] = []
    match node:
        case cst.Call():
            given = [syntax.receiver(node)]
            given += [
                each.value for each in node.args if not each.star and syntax.dotted(each.keyword) != "out"
            ]
            if syntax.is_in_place(node):
                given = [operand for operand in given if operand is not syntax.subject(node)]
        case cst.BinaryOperation():
            given = [node.left, node.right]
        case cst.AugAssign():
            given = [node.value]
        case cst.Subscript():
            given = [element.slice.value for element in node.slice if isinstance(element.slice, cst.Index)]
    for operand in filter(None, given):
        yield from syntax.targets(operand)


def _holders_by_write(fault: Fault, project: Project, saving: Frame) -> frozenset[str]:
    """Where the run has no names, as in TorchScript, the write's own target is the best guess."""
    found: set[str] = set()
    for frame in fault.written:
        if (frame.site.unit, frame.site.function) != (saving.site.unit, saving.site.function):
            continue
        found |= frame.holders or set()
        for node in project[frame.site.unit].nodes_at(frame.site):
            written = [target for target, _ in syntax.bindings(node) if isinstance(target, cst.Subscript)]
            found.update(syntax.base_name(target) or "" for target in written)
            if isinstance(node, cst.AugAssign):
                found.add(syntax.base_name(node.target) or "")
            elif isinstance(node, cst.Call) and syntax.is_in_place(node):
                found.add(syntax.base_name(node) or "")
    return frozenset(found)


def _holds(operand: cst.BaseExpression, holders: frozenset[str]) -> bool:
    name = syntax.base_name(operand)
    return name is not None and (name in holders or f"{name}[]" in holders)


def _at_definition(fault: Fault, project: Project, operand: cst.BaseExpression, rank: Rank) -> Iterator[Edit]:
    """A named view that several operations save is copied once, if all that follows up to the write only computes."""
    source = project.source_of(operand)
    name = syntax.base_name(operand)
    made = flow.definition(source, operand, name) if name else None
    if name is None or made is None:
        return
    definition, view = made
    if not isinstance(view, cst.Subscript) or not syntax.has_slice(view):
        return
    block = source.block_of(definition)
    write = _statement_in(project, fault, block)
    if (
        write is None
        or block.index(write) <= block.index(definition)
        or sharing.reader_of(project, write, name)
    ):
        return
    for statement in block[block.index(definition) + 1 : block.index(write) + 1]:
        if statement is not write and not _only_computes(project, statement):
            return
        reads = [node for node in source.find(statement, cst.Name) if node.value == name]
        if not all(_is_used_up(project, node) and not defined.is_target(source, node) for node in reads):
            return
    holds = f"`{name}` is only computed with, before the write"
    changes = source.call_method(view, "clone()")
    yield Edit(
        changes,
        f"make `{name}` a copy instead of a view",
        rank,
        holds,
        loops=len(source.loops_around(view)),
    )


def _statement_in(
    project: Project, fault: Fault, block: Sequence[Statement]
) -> cst.SimpleStatementLine | None:
    site = fault.written[0].site if fault.written else None
    write = project[site.unit].first_node_at(site) if site else None
    statement = project.source_of(write).statement_of(write) if write else None
    return statement if isinstance(statement, cst.SimpleStatementLine) and statement in block else None


def _only_computes(project: Project, statement: Statement) -> bool:
    source = project.source_of(statement)
    if not isinstance(statement, cst.SimpleStatementLine) or source.find(statement, cst.AugAssign):
        return False
    if any(not isinstance(target, cst.Name) for target, _ in syntax.bindings(statement)):
        return False
    calls = [behaviour(project, call) for call in source.find(statement, cst.Call)]
    return not any(does.writes or does.reaches_state for does in calls)
