"""The argument for `inputs=` and `detach()`: nothing that the project can run wants the gradient that is cut.

The run vouches for the steps that it saw, in the order in which it saw them. So this looks for a step that it
did not see, and for a path round the loop on which a gradient is used before it is cleared.
"""

from __future__ import annotations

import libcst as cst

from depinplace_codemods.analysis import definitions as defined
from depinplace_codemods.analysis import flow, uses
from depinplace_codemods.analysis.effects import BACKWARDS, Action, Event, effects_of, stepped_by
from depinplace_codemods.analysis.references import Variables
from depinplace_codemods.analysis.values import values
from depinplace_codemods.edits import Obstacle
from depinplace_codemods.facts.training import Names, Parameters, Role, Training
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Function, remembered

HOLDS = "every other step that the project can take clears its gradients first"


def obstacle(
    project: Project, training: Training, names: Names, call: cst.Call, kept: Parameters
) -> Obstacle | None:
    """For a backward call that will give gradients only to the parameters `kept`."""
    return _unseen_step(project, training, names, call) or _use_round_the_loop(project, names, call, kept)


def _use_round_the_loop(project: Project, names: Names, call: cst.Call, kept: Parameters) -> Obstacle | None:
    source = project.source_of(call)
    loops = source.loops_around(call)
    scope = source.scope(call)
    # A function that holds no loop is taken to be called again.
    body = loops[-1].body if loops else scope if isinstance(scope, cst.Module) else scope.body
    events: list[Event] = []
    for statement in getattr(body, "body", ()):
        events += effects_of(project, names, statement).events
    position = next((index for index, event in enumerate(events) if event.node is call), None)
    if position is None:
        return None
    following = events[position + 1 :]
    if loops or not isinstance(scope, cst.Module):
        following += events[:position]
    for index, use in enumerate(following):
        is_cleared = any(earlier.clears_for(use) for earlier in following[:index])
        if not is_cleared and _may_want_others(use, events[position], kept):
            return Obstacle("this may use a gradient that would be cut", project.site_of(use.node))
    return None


def _may_want_others(use: Event, backward: Event, kept: Parameters) -> bool:
    if use.action is not Action.USE:
        return False
    if use.target.is_known:
        return not use.target.parameters <= kept
    # The run has checked what follows the pass on every path, and `_unseen_step` checks the steps.
    return use.optimizer is None and not use.branches <= backward.branches


def _unseen_step(project: Project, training: Training, names: Names, call: cst.Call) -> Obstacle | None:
    leading_here = _calls_leading_to(project, project.source_of(call).scope(call))
    sources = {project[unit] for unit in project.units_with("step") if unit in project.loaded}
    sources |= {project.source_of(node) for node in (call, *leading_here)}
    ordered = sorted(sources, key=lambda source: (source.unit.path, source.unit.cell or 0))
    for source in ordered:
        for step in source.method_calls("step"):
            optimizer = stepped_by(project, step)
            if optimizer is None or _is_scheduler(project, names, call, optimizer):
                continue
            if _has_own_gradients(source, step, optimizer, {call, *leading_here}):
                continue
            if (source.unit, source.end(step)[0]) not in training.lines_stepped:
                return Obstacle(
                    "this step did not run, and may want a gradient that would be cut", source.site_of(step)
                )
            if _is_one_of_several(project, optimizer) and (unbuilt := unbuilt_optimizers(project, training)):
                reason = "this optimizer was not built, and may want a gradient that would be cut"
                return Obstacle(reason, project.site_of(unbuilt[0]))
    return None


def _is_scheduler(project: Project, names: Names, call: cst.Call, stepped: cst.BaseExpression) -> bool:
    """By what the run found under the same variable, or under an attribute of the same name."""
    if Variables(project, names, project.source_of(call).scope(call)).refer(stepped).role is Role.SCHEDULER:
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
        for call in calls if isinstance(statement, cst.SimpleStatementLine) else ():
            owner = syntax.receiver(call)
            if owner is None or syntax.callee(call) != "zero_grad":
                continue
            if has_backward or source.code(owner) == source.code(optimizer):
                return True
    return False


@remembered
def _calls_leading_to(project: Project, scope: cst.CSTNode) -> set[cst.Call]:
    found: set[cst.Call] = set()
    pending, seen = [scope], {scope}
    while pending:
        function = pending.pop()
        for use in uses.callers(project, function).calls if isinstance(function, Function) else ():
            found.add(use.call)
            caller = project.source_of(use.call).scope(use.call)
            if caller not in seen:
                seen.add(caller)
                pending.append(caller)
    return found


def unbuilt_optimizers(project: Project, training: Training) -> list[cst.Call]:
    """The calls in the program's own files that build an optimizer, and did not run."""
    found = []
    for unit in project.units_with("optim"):
        for call in _constructions(project, project[unit]) if unit in project.loaded else ():
            if (unit, project[unit].end(call)[0]) not in training.lines_built:
                found.append(call)
    return found


@remembered
def _constructions(project: Project, source: Source) -> list[cst.Call]:
    found = []
    for call in source.find(source.module, cst.Call):
        if call.args and syntax.callee(call)[:1].isupper():
            names = [
                value.name for value in values(project, call.func) if isinstance(value, defined.Installed)
            ]
            if any(name.startswith("torch.optim.") and ".lr_scheduler." not in name for name in names):
                found.append(call)
    return found
