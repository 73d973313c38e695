"""What another network made is detached in the loss that is not meant to train that network."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.training import cutting, freezing, optimizers, recomputing, tying
from depinplace_codemods.analysis.training.effects import Action
from depinplace_codemods.edits import Edit, Obstacle
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source

_WITHOUT_GRADIENT = operations.METADATA | {"detach", "data", "item"}
_NOTE = "The gradient that went through {names} is dropped. No step uses it, and nothing reads it."


def detach_foreign(fault: Fault, project: Project) -> Iterator[Edit]:
    if fault.backward is None or fault.backward.training.needs_saved or not fault.backward.training.wanted:
        return
    training = fault.backward.training
    for frame, foreign, names in zip(fault.backward.stack, training.foreign, training.names, strict=False):
        source = project[frame.site.unit]
        call = source.node_at(frame.site, cst.Call)
        entries = list(_entries(source, call, foreign)) if call else []
        if call is None or not entries:
            continue
        spelled = ", ".join(dict.fromkeys(f"`{source.code(entry)}`" for entry in entries))
        is_own = all(_serves_only(project, entry, call) for entry in entries)
        obstacle = (
            cutting.obstacle(project, fault.backward, names, call, training.wanted | training.frozen)
            or optimizers.may_gain(project, training, names, among=None)
            or tying.may_tie(project, names)
            or freezing.may_freeze_some(project, names, training.wanted)
            or _optional_graph(project, call, foreign)
            or _optional_query(project, entries[0], call)
        )
        yield Edit(
            tuple(source.suffix(entry, ".detach()") for entry in entries),
            f"detach {spelled}",
            Rank.DETACH if is_own and not _has_optional_part(project, entries) else Rank.DETACH_EARLIER,
            cutting.HOLDS,
            obstacle or _other_loss(source, entries, is_own) or _has_optional_part(project, entries),
            note=_NOTE.format(names=spelled),
            limits_backward=True,
        )


def _optional_query(project: Project, entry: cst.BaseExpression, backward: cst.Call) -> Obstacle | None:
    """A gradient penalty asks for the gradient of the very tensor that would be detached."""
    source = project.source_of(entry)
    own_branches = source.branches_around(backward)
    for around in source.statements_around(entry):
        for statement in (around, *flow.statements_after(source, around)):
            if source.start(statement) > source.start(backward):
                break
            for query in recomputing.effects(project, statement).does(Action.QUERY):
                if not query.branches <= own_branches:
                    return Obstacle("this may need the graph that would be cut", project.site_of(query.node))
    return None


def _optional_graph(project: Project, backward: cst.Call, foreign: frozenset[str]) -> Obstacle | None:
    """Without the detached tensors, the loss needs a graph of its own in every configuration."""
    source = project.source_of(backward)
    for value in _loss_values(source, backward, foreign):
        for method in source.find(value, cst.Attribute):
            is_optional = bool(source.branches_around(method) - source.branches_around(backward))
            if is_optional and method.attr.value in ("detach", "data"):
                return Obstacle("this may leave the loss without a graph", source.site_of(method))
    for word in ("enable_grad", "inference_mode", "no_grad", "set_grad_enabled"):
        for other in project.loaded_with(word):
            for name in other.occurrences(word):
                block = other.enclosing(name, cst.With)
                if _is_chosen(other, name) and (block is None or backward not in other.walk(block)):
                    return Obstacle("this may leave the loss without a graph", other.site_of(name))
    return None


def _is_chosen(source: Source, mode: cst.Name) -> bool:
    """`set_grad_enabled(flag)`, or `no_grad() if flag else nullcontext()`."""
    call = source.enclosing(mode, cst.Call)
    has_flag = call is not None and not all(syntax.is_constant(given.value) for given in call.args)
    return has_flag or source.enclosing(mode, cst.IfExp) is not None


def _other_loss(source: Source, entries: Sequence[cst.BaseExpression], is_own: bool) -> Obstacle | None:
    if is_own:
        return None
    return Obstacle("another loss may be computed from the same statement", source.site_of(entries[0]))


def _has_optional_part(project: Project, entries: Sequence[cst.BaseExpression]) -> Obstacle | None:
    """In the run the tensor led to no wanted parameter. With several definitions, it may on another path."""
    for entry in entries:
        source = project.source_of(entry)
        name = syntax.dotted(entry) or ""
        reason = f"`{name}` is made in more than one way"
        if made := flow.definition(source, entry, name):
            statement, value = made
            if source.find(value, (cst.IfExp, cst.BooleanOperation)):
                return Obstacle(reason, source.site_of(statement))
        elif isinstance(entry, cst.Name):
            ways = defined.definitions(project, entry)
            if len(ways) > 1 and not any(isinstance(way, cst.Param) for way in ways):
                return Obstacle(reason, source.site_of(entry))
    return None


def _serves_only(project: Project, entry: cst.BaseExpression, backward: cst.Call) -> bool:
    """Whether no other backward pass is given what is computed from this use of the tensor."""
    source = project.source_of(entry)
    statement = source.statement_of(entry)
    assert statement is not None
    derived = recomputing.effects(project, statement).stores
    for around in source.statements_around(entry):
        for later in flow.statements_after(source, around):
            for line in source.find(later, cst.SimpleStatementLine):
                does = recomputing.effects(project, line)
                if does.loads.isdisjoint(derived):
                    derived -= {name for name in does.stores if later is line and flow.binds(line, name)}
                    continue
                if backward not in source.walk(line) and does.does(Action.ADD):
                    return False
                derived |= does.stores
    return True


def _entries(source: Source, call: cst.Call, foreign: frozenset[str]) -> Iterator[cst.BaseExpression]:
    """Where the foreign tensors enter the statements that compute the loss."""
    for value in _loss_values(source, call, foreign):
        for node in source.find(value, cst.BaseExpression):
            if syntax.dotted(node) in foreign and _passes_gradient(source, node):
                yield node


def _loss_values(source: Source, call: cst.Call, foreign: frozenset[str]) -> Iterator[cst.BaseExpression]:
    """The right sides of the assignments that compute the loss, back to the foreign tensors."""
    needed = set(flow.reads(source, call))
    for statement in flow.earlier_statements(source, call):
        for assignment in reversed(source.find(statement, (cst.Assign, cst.AugAssign))):
            pairs = syntax.bindings(assignment)
            if isinstance(assignment, cst.AugAssign):
                pairs = [(assignment.target, assignment.value)]
            made = [value for target, value in pairs if syntax.dotted(target) in needed - foreign]
            if isinstance(assignment, cst.Assign) and isinstance(statement, cst.SimpleStatementLine):
                needed -= {syntax.dotted(target) for target, _ in pairs}
            for value in dict.fromkeys(made):
                needed |= flow.reads(source, value)
                yield value


def _passes_gradient(source: Source, node: cst.BaseExpression) -> bool:
    parent = source.parent(node)
    if isinstance(parent, cst.Attribute):
        return parent.attr is not node and parent.attr.value not in _WITHOUT_GRADIENT
    if isinstance(parent, cst.Arg):
        call = source.parent(parent)
        takes_only_shape = isinstance(call, cst.Call) and syntax.callee(call) in operations.LIKE
        return parent.keyword is not node and not takes_only_shape
    return True
