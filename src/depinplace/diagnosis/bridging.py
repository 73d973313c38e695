"""Repeats the traced run with the bridges that the last one showed to be needed, until one gets past every fault."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from depinplace.protocol.tracing import MOST_SNAPSHOTS, TracePlan
from depinplace.targets.runs import Run
from depinplace_codemods.facts.faults import Fault, Kind

_MOST_RUNS = 10
# What PyTorch raises where a run with shortcuts has no kernel or no bridge.
_REFUSALS = (
    "has been modified inplace",
    "is being modified inplace",
    "is being used in an in-place operation",
    "refers to a single memory location",
)
_INFERENCE_SAVED = "Inference tensors cannot be saved for backward"
_HAVE_OWN_BRIDGE = (Kind.FREED, Kind.INFERENCE_WRITE)


def bridged_run(run_with: Callable[[TracePlan], Run]) -> tuple[Run, list[Fault]]:
    plan = TracePlan()
    run = run_with(plan)
    freed: list[Fault] = []
    for _ in range(_MOST_RUNS - 1):
        freed = freed or [fault for fault in run.faults if fault.kind is Kind.FREED and not fault.bridged]
        needed = _needed(plan, run)
        if needed == plan:
            break
        further = run_with(needed)
        if needed.inside_transforms and not plan.inside_transforms and _is_worse(further, run):
            break  # PyTorch does not support hooks inside a transform, so ours may be the cause
        plan, run = needed, further
    return run, [*run.faults, *_not_found_again(freed, run)]


def _needed(plan: TracePlan, run: Run) -> TracePlan:
    traces = [outcome.trace for outcome in run.outcomes]
    unbridged = {fault.kind for fault in run.faults if not fault.bridged}
    last_words = run.output if run.status else ""
    if unbridged.difference(_HAVE_OWN_BRIDGE) or any(text in last_words for text in _REFUSALS):
        plan = replace(plan, thorough=True)
    lacks_carrier = any(fault.kind is Kind.STALE and not fault.carriers for fault in run.faults)
    if lacks_carrier and run.plan.record and run.backwards > MOST_SNAPSHOTS:
        plan = replace(plan, thorough=True)
    if Kind.FREED in unbridged:
        plan = replace(plan, keep_graphs=True)
    if _INFERENCE_SAVED in last_words or any(fault.kind is Kind.INFERENCE_WRITE for fault in run.faults):
        plan = replace(plan, bridge_inference=True)
    if any(trace.raised or trace.wrote_in_transform for trace in traces):
        plan = replace(plan, inside_transforms=True)
    for trace in traces:
        plan = replace(plan, bridge_expands=plan.bridge_expands | trace.expands)
    return plan


def _is_worse(further: Run, run: Run) -> bool:
    return bool(further.failure) and len(further.faults) <= len(run.faults) and not _asks_for_more(further)


def _asks_for_more(run: Run) -> bool:
    return run.plan.trace is not None and _needed(run.plan.trace, run) != run.plan.trace


def _not_found_again(freed: list[Fault], run: Run) -> list[Fault]:
    """A node that saves no tensor can be freed too, as that of `buffer[i] = x` is. No hook sees its reuse."""
    if any(fault.kind is Kind.FREED or fault.graph_was_freed for fault in run.faults):
        return []
    return [replace(fault, bridged=True) for fault in freed]
