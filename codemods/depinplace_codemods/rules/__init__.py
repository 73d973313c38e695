"""The rules, in the order that breaks ties between edits of one rank."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace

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
    gradients_per_term,
    hook_return,
    inference_mode,
    layer_flag,
    limit_backward,
    move_update,
    no_grad,
    out_argument,
    recompute_forward,
    retain_graph,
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
_WRITES = {Kind.OVERWRITTEN, Kind.SILENT, Kind.LEAF, Kind.VIEW, Kind.EXPANDED, Kind.INFERENCE_WRITE}

RULES: tuple[tuple[Rule, set[Kind]], ...] = (
    (hook_return.hook_return, _WRITES),
    (augmented_assignment.augmented_assignment, _WRITES),
    (underscore_method.underscore_method, _WRITES),
    (functional_flag.functional_flag, _WRITES),
    (layer_flag.layer_flag, _WRITES),
    (out_argument.out_argument, _WRITES),
    (copy_operand.copy_operand, _SAVED | {Kind.INFERENCE_SAVED}),
    (copy_result.copy_result, _SAVED | {Kind.VIEW, Kind.EXPANDED}),
    (copy_leaf.copy_leaf, {Kind.LEAF}),
    (copy_before_write.copy_before_write, _WRITES),
    (write_back.write_back, {Kind.OVERWRITTEN}),
    (writable_views.writable_views, {Kind.VIEW}),
    (inference_mode.inference_mode, {Kind.INFERENCE_WRITE, Kind.INFERENCE_SAVED}),
    (retain_graph.retain_graph, {Kind.FREED}),
    (detach_foreign.detach_foreign, _SAVED | {Kind.FREED}),
    (limit_backward.limit_backward, _SAVED),
    (move_update.move_update, _SAVED),
    (split_loop.split_loop, _SAVED),
    (gradients_first.gradients_first, _SAVED),
    (gradients_per_term.gradients_per_term, _SAVED),
    (split_backward.split_backward, _SAVED),
    (saved_tensor_hooks.saved_tensor_hooks, _SAVED),
    (cut_graph.cut_graph, {Kind.STALE, Kind.FREED, Kind.ORDER}),
    (recompute_forward.recompute_forward, {Kind.ORDER, Kind.SILENT}),
    (no_grad.no_grad, {Kind.PARAMETER}),
)


def name_of(rule: Rule) -> str:
    return rule.__name__.replace("_", "-")


@deep_recursion()
def candidates(fault: Fault, project: Project) -> list[Edit]:
    """Every edit that might repair a fault, best first. Those with an obstacle are not proved."""
    edits = []
    for rule, kinds in RULES:
        if fault.kind in kinds:
            edits += _edits_of(rule, fault, project)
    edits.sort(key=lambda edit: (edit.rank, edit.loops, edit.obstacle is not None))
    return list(dict.fromkeys(edits))


def _edits_of(rule: Rule, fault: Fault, project: Project) -> list[Edit]:
    """A rule that fails is reported, and leaves the fault to the others."""
    try:
        return [replace(edit, rule=name_of(rule)) for edit in rule(fault, project)]
    except Exception as error:
        project.answers.clear()  # some are only half worked out
        place = traceback.extract_tb(error.__traceback__)[-1]
        project.failures.append(
            f"The rule {name_of(rule)} was left out, as it failed on this code with {error!r} "
            f"({os.path.basename(place.filename)}:{place.lineno}). That is a bug in depinplace."
        )
        return []
