"""The rules, in the order that breaks ties between edits of one rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from depinplace_codemods.analysis import crossing, ordering
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault, Kind
from depinplace_codemods.rules import (
    augmented_assignment,
    copy_before_write,
    copy_leaf,
    copy_operand,
    copy_result,
    cut_graph,
    detach_foreign,
    functional_flag,
    gradients_first,
    hook_return,
    layer_flag,
    limit_backward,
    move_update,
    no_grad,
    out_argument,
    saved_tensor_hooks,
    split_backward,
    split_loop,
    underscore_method,
    writable_views,
    write_back,
)
from depinplace_codemods.source.project import Project, deep_recursion

Rule = Callable[[Fault, Project], Iterator[Edit]]

_SAVED = {Kind.OVERWRITTEN, Kind.SILENT, Kind.ORDER}
_WRITES = {Kind.OVERWRITTEN, Kind.SILENT, Kind.LEAF, Kind.VIEW, Kind.EXPANDED}

RULES: tuple[tuple[Rule, set[Kind]], ...] = (
    (hook_return.hook_return, _WRITES),
    (augmented_assignment.augmented_assignment, _WRITES),
    (underscore_method.underscore_method, _WRITES),
    (functional_flag.functional_flag, _WRITES),
    (layer_flag.layer_flag, _WRITES),
    (out_argument.out_argument, _WRITES),
    (copy_operand.copy_operand, _SAVED),
    (copy_result.copy_result, _SAVED | {Kind.VIEW, Kind.EXPANDED}),
    (copy_leaf.copy_leaf, {Kind.LEAF}),
    (copy_before_write.copy_before_write, _WRITES),
    (write_back.write_back, {Kind.OVERWRITTEN}),
    (writable_views.writable_views, {Kind.VIEW}),
    (detach_foreign.detach_foreign, _SAVED),
    (limit_backward.limit_backward, _SAVED),
    (move_update.move_update, _SAVED),
    (split_loop.split_loop, _SAVED),
    (gradients_first.gradients_first, _SAVED),
    (split_backward.split_backward, _SAVED),
    (saved_tensor_hooks.saved_tensor_hooks, _SAVED),
    (cut_graph.cut_graph, {Kind.STALE}),
    (no_grad.no_grad, {Kind.PARAMETER}),
)


def name_of(rule: Rule) -> str:
    return rule.__name__.replace("_", "-")


@deep_recursion()
def candidates(fault: Fault, project: Project) -> list[Edit]:
    """Every edit that might repair a fault, best first."""
    edits = [
        replace(e, rule=name_of(rule))
        for rule, kinds in RULES
        if fault.kind in kinds
        for e in rule(fault, project)
    ]
    if any(edit.limits_backward for edit in edits) and _may_lose_gradients(fault, project):
        edits = [edit for edit in edits if not edit.limits_backward]
    return list(dict.fromkeys(sorted(edits, key=lambda edit: edit.rank)))


def _may_lose_gradients(fault: Fault, project: Project) -> bool:
    """Whether a step on another path may use what a limited backward pass leaves out."""
    found = ordering.meeting(fault, project)
    if found and crossing.may_accumulate(fault, found.source, found.block, found.block[found.write]):
        return True
    return ordering.feeds_unreached_step(fault, project)
