"""The argument for `inputs=` and `detach()`: nothing that the project can run wants the gradient that is cut.

The run vouches for the steps that it saw, in the order in which it saw them. So this looks for a step that it
did not see, and for a path round the loop on which a gradient is used before it is cleared.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import uses
from depinplace_codemods.analysis.optional import is_optional
from depinplace_codemods.analysis.training import optimizers
from depinplace_codemods.analysis.training.effect_reader import effects_of
from depinplace_codemods.analysis.training.effects import BACKWARDS, Action, Event, total
from depinplace_codemods.analysis.training.holdings import Variables
from depinplace_codemods.analysis.training.steps import is_optimizer, stepped_by
from depinplace_codemods.edits import Obstacle
from depinplace_codemods.facts.faults import Backward
from depinplace_codemods.facts.training import Names, Parameters, Role, Training
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import LOOPS, Function, remembered

HOLDS = "no step that the project can take uses a gradient that is cut"
_HOOKING = (
    *sorted(operations.GRADIENT_HOOKS),
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "fully_shard",
)


def obstacle(
    project: Project,
    backward: Backward,
    names: Names,
    call: cst.Call,
    kept: Parameters,
    served: Collection[cst.Call] = (),
) -> Obstacle | None:
    """For a backward call that will give gradients only to the parameters `kept`, and to the steps `served`."""
    for step, optimizer in open_steps(project, names, call):
        if step not in served and (found := _unseen(project, backward.training, step, optimizer)):
            return found
    if method := _step_as_value(project):
        reason = "this step may be called anywhere, and want a gradient that would be cut"
        return Obstacle(reason, project.site_of(method))
    if registration := _optional_hook(project, names, call, kept):
        return Obstacle("this hook may read a gradient that would be cut", project.site_of(registration))
    for use in uses_of_leftovers(project, backward, names, call):
        is_kept = use.target.is_known and use.target.parameters <= kept
        if not is_kept or _may_mean_another_item(project, use, served):
            return Obstacle("this may use a gradient that would be cut", project.site_of(use.node))
    return None


def _may_mean_another_item(project: Project, use: Event, served: Collection[cst.Call]) -> bool:
    """`optimizers[i]` stands for all the items, and yet serves only the uses with this index, in this round."""
    indices: set[str] = set()
    for step in served:
        source = project.source_of(step)
        for index in source.find(stepped_by(project, step) or step, cst.Index):
            indices |= flow.reads(source, index)
    if use.is_in_later_round:
        return bool(indices)
    return not indices <= flow.reads(project.source_of(use.node), use.node)


def _optional_hook(project: Project, names: Names, call: cst.Call, kept: Parameters) -> cst.Call | None:
    """A hook on gradients that the run may not have had, unless it is on what keeps its gradients."""
    variables = Variables(project, names, project.source_of(call).scope(call))
    for word in sorted(operations.GRADIENT_HOOKS):
        for source in project.loaded_with(word):
            for registration in source.method_calls(word):
                hooked = variables.holding_of(syntax.receiver(registration) or registration)
                is_kept = hooked.is_known and bool(hooked.parameters) and hooked.parameters <= kept
                if not is_kept and is_optional(project, registration):
                    return registration
    return None


def _step_as_value(project: Project) -> cst.Attribute | None:
    """`optimizer.step` without a call, as in a list of callbacks."""
    for source in project.loaded_with("step"):
        for method in source.attributes("step"):
            is_called = isinstance(source.parent(method), cst.Call)
            if (
                not is_called
                and not defined.is_target(source, method)
                and is_optimizer(project, method.value)
            ):
                return method
    return None


def gradient_hook(project: Project) -> Obstacle | None:
    """A hook on gradients runs once for each backward pass, and some never for `autograd.grad`.

    Edits that turn one pass into several, or into `autograd.grad`, need a program that has none.
    """
    for word in _HOOKING:
        for source in project.loaded_with(word):
            if names := source.occurrences(word):
                return Obstacle("a hook on gradients would run differently", source.site_of(names[0]))
    return None


def uses_of_leftovers(
    project: Project, backward: Backward, names: Names, node: cst.CSTNode
) -> Iterator[Event]:
    """The uses that may find the gradients as `node` leaves them: later in its function, or in any caller."""
    yield from _uses_after(project, names, node, has_run=True)
    names_at: dict[cst.CSTNode | None, Names] = {}
    for frame, own_names in zip(backward.stack, backward.training.names, strict=False):
        names_at[project[frame.site.unit].node_at(frame.site, cst.Call)] = own_names
    for call in _calls_leading_to(project, project.source_of(node).scope(node)):
        yield from _uses_after(project, names_at.get(call, {}), call, has_run=call in names_at)


def _uses_after(project: Project, names: Names, node: cst.CSTNode, has_run: bool) -> Iterator[Event]:
    """Follows the code outward from a node: to the end of each block, and round each loop on the way."""
    source = project.source_of(node)
    around = source.statements_around(node)
    own, following = _split_at(_events_in(project, names, around[:1]), node)
    if not own:
        return
    paths = []
    taken = source.branches_around(node)  # in this round, so what else they hold is sure to run
    for statement in around:
        for event in _events_in(project, names, flow.statements_after(source, statement)):
            following.append(replace(event, branches=event.branches - taken))
        loop = source.parent(source.parents[statement])
        if isinstance(loop, LOOPS):
            paths.append([*following, *_later_events(project, names, [loop])])
    scope = source.scope(node)
    if isinstance(scope, cst.FunctionDef) and not paths:  # it is taken to be called again
        following += _later_events(project, names, scope.body.body)
    for path in (*paths, following):
        for use in _uncleared(path):
            # The run has checked what follows on every path.
            is_checked = has_run and always_accompanies(project, use, node, own[-1].branches)
            if not is_checked or (use.target.is_known and use.action is Action.USE):
                yield use


def always_accompanies(
    project: Project, event: Event, node: cst.CSTNode, branches: frozenset[cst.CSTNode]
) -> bool:
    """Whether an event is sure to have happened in a run of the node. A list of callbacks may have been empty."""
    own_loops = set(project.source_of(node).loops_around(node))
    for call in event.calls:
        if not own_loops.issuperset(project.source_of(call).loops_around(call)):
            return False
    return event.branches <= branches


def _events_in(project: Project, names: Names, statements: Sequence[cst.CSTNode]) -> list[Event]:
    return total(effects_of(project, names, statement, unrolled=True) for statement in statements).events


def _later_events(project: Project, names: Names, statements: Sequence[cst.CSTNode]) -> list[Event]:
    return [replace(event, is_in_later_round=True) for event in _events_in(project, names, statements)]


def _split_at(events: list[Event], node: cst.CSTNode) -> tuple[list[Event], list[Event]]:
    """A node's own events, and those after it."""
    own = [index for index, event in enumerate(events) if node in (event.node, *event.calls)]
    if not own:
        return [], []
    return events[own[0] : own[-1] + 1], events[own[-1] + 1 :]


def _uncleared(events: list[Event]) -> Iterator[Event]:
    for index, use in enumerate(events):
        earlier = events[:index]
        if not _reads_gradients(use) or any(clear.clears_for(use) for clear in earlier):
            continue
        # Of what the run has not named, `_unseen` checks the steps, and a later pass has its own.
        has_own_pass = any(event.action is Action.ADD for event in earlier)
        if use.target.is_known or not (use.optimizer or has_own_pass):
            yield use


def _reads_gradients(event: Event) -> bool:
    """A function that is given a list of parameters may clip them. A class, such as an optimizer, only keeps it."""
    if event.action is not Action.EXPOSE or event.target.role is not Role.PARAMETER_LIST:
        return event.action is Action.USE
    return isinstance(event.node, cst.Call) and not syntax.callee(event.node)[:1].isupper()


def open_steps(
    project: Project, names: Names, call: cst.Call
) -> Iterator[tuple[cst.Call, cst.BaseExpression]]:
    """The steps of the program that may use the gradients of a backward call, each with its optimizer."""
    leading_here = _calls_leading_to(project, project.source_of(call).scope(call))
    sources = set(project.loaded_with("step"))
    sources |= {project.source_of(node) for node in (call, *leading_here)}
    ordered = sorted(sources, key=lambda source: (source.unit.path, source.unit.cell or 0))
    for source in ordered:
        for step in source.method_calls("step"):
            optimizer = stepped_by(project, step)
            if optimizer is None or _is_scheduler(project, names, call, optimizer):
                continue
            if not _has_own_gradients(source, step, optimizer, {call, *leading_here}):
                yield step, optimizer


def _unseen(
    project: Project, training: Training, step: cst.Call, optimizer: cst.BaseExpression
) -> Obstacle | None:
    if not optimizers.has_run(project, training.lines_stepped, step):
        reason = "this step did not run, and may want a gradient that would be cut"
        return Obstacle(reason, project.site_of(step))
    if _is_one_of_several(project, optimizer) and (unbuilt := optimizers.unbuilt(project, training)):
        reason = "this optimizer was not built, and may want a gradient that would be cut"
        return Obstacle(reason, project.site_of(unbuilt[0]))
    return None


def _is_scheduler(project: Project, names: Names, call: cst.Call, stepped: cst.BaseExpression) -> bool:
    """By what the run found under the same variable, or under an attribute of the same name."""
    variables = Variables(project, names, project.source_of(call).scope(call))
    if variables.holding_of(stepped).role is Role.SCHEDULER:
        return True
    if not isinstance(stepped, cst.Attribute):
        return False
    roles = {named.role for path, named in names.items() if path.endswith(f".{stepped.attr.value}")}
    return roles == {Role.SCHEDULER}


def _is_one_of_several(project: Project, optimizer: cst.BaseExpression) -> bool:
    """Whether it is taken from a container or given as an argument, so that another may take its place."""
    return any(
        isinstance(value, defined.Item | cst.Param) for value in defined.definitions(project, optimizer)
    )


def _has_own_gradients(
    source: Source, step: cst.Call, optimizer: cst.BaseExpression, ours: set[cst.Call]
) -> bool:
    """Whether gradients are cleared and made afresh before a step, with no call of ours in between."""
    has_backward = False
    for statement in flow.earlier_statements(source, step):
        calls = source.find(statement, cst.Call)
        if not ours.isdisjoint(calls):
            return False
        has_backward |= any(syntax.callee(call) in BACKWARDS for call in calls)
        if not isinstance(statement, cst.SimpleStatementLine):
            continue  # it may clear on one branch only
        for call in calls:
            owner = syntax.receiver(call)
            if owner is None or syntax.callee(call) != "zero_grad":
                continue
            if has_backward or source.code(owner) == source.code(optimizer):
                return True
    return False


@remembered
def _calls_leading_to(project: Project, scope: cst.CSTNode) -> list[cst.Call]:
    found: list[cst.Call] = []
    pending, seen = [scope], {scope}
    while pending:
        function = pending.pop()
        if not isinstance(function, Function):
            continue
        for use in uses.callers(project, function).calls:
            found.append(use.call)
            caller = project.source_of(use.call).scope(use.call)
            if caller not in seen:
                seen.add(caller)
                pending.append(caller)
    return found
