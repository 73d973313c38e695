"""Starts a run again with the CPU in the place of a GPU, when it failed for want of one.

A program that falls back to the CPU by itself is left to do so.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from depinplace.protocol.programs import Entry, Guess, ListModules
from depinplace.protocol.run import Plan
from depinplace.targets.result import Run
from depinplace.targets.target import Target

# What torch raises where the device is missing. The runtime sees most of CUDA's refusals itself.
_REFUSALS = {
    "cuda": re.compile(
        "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|without ATen_cuda|deserialize object on a CUDA"
        r"|dummy base class|no attribute '_cuda_|NCCL built in|NCCL is only supported with GPUs"
        "|support for cuda devices|Cannot access accelerator device|CUDA driver version is insufficient"
    ),
    "mps": re.compile(
        "support for mps devices|the 'MPS' backend|MPS backend is supported|without MPS backend"
        "|no attribute '_mps_|without ATen_mps|Device type MPS is not supported"
    ),
}


class MissingGpus:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._missing: dict[str, str] = {}  # the type of GPU, by the name of a target
        self._not_helped: set[str] = set()

    def run(self, target: Target, plan: Plan, attempt: Callable[[Plan], Run]) -> Run:
        if gpu_type := self._missing.get(target.name):
            return attempt(_redirected(plan, gpu_type))
        first = attempt(plan)
        if plan.replay or first.interrupted:
            return first
        refused = _refused(first)
        gpu_type = refused or _looked_for(first)
        if not gpu_type or (not refused and target.name in self._not_helped):
            return first
        second = attempt(_redirected(plan, gpu_type))
        if not refused and not _got_further(second, first):
            self._not_helped.add(target.name)
            return first
        self._missing[target.name] = gpu_type
        self._note(
            f"{target.name} asks for {gpu_type.upper()}, and there is none here, so it ran on the CPU."
        )
        return second


def _refused(run: Run) -> str:
    """The type of GPU that a failed run tried to use, and that is not there."""
    processes = [outcome.process for outcome in run.outcomes]
    if not run.failure or any(process.device not in ("", "cpu") for process in processes):
        return ""
    if any(process.was_refused_cuda for process in processes):
        return "cuda"
    for gpu_type, refusal in _REFUSALS.items():
        if refusal.search(run.output) or refusal.search(run.failure):
            return gpu_type
    return ""


def _looked_for(run: Run) -> str:
    """The type of GPU that a run looked for in vain, if it then ended before it trained."""
    should_train = not isinstance(run.plan.program, Guess | ListModules)
    if run.backwards or run.faults or run.status is None or not (run.failure or should_train):
        return ""
    asked_for: set[str] = set()
    for outcome in run.outcomes:
        asked_for |= outcome.process.asked_for
    return min(asked_for, default="")


def _got_further(second: Run, first: Run) -> bool:
    if second.backwards or second.faults or second.interrupted:
        return True
    if first.failure and not second.failure:
        return True
    return bool(first.failure) and second.last_error != first.last_error


def _redirected(plan: Plan, gpu_type: str) -> Plan:
    """A model that names a GPU expects its parameters and its inputs to be there."""
    if isinstance(plan.program, Entry) and plan.device is None:
        plan = replace(plan, device=gpu_type)
    return replace(plan, missing_gpu=gpu_type)
