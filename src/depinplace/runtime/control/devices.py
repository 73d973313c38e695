"""Sets up the device that a run computes on, and notices when the program asks for a GPU that is not there.

The program's own determinism settings stay as they are: they change what autograd saves.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from depinplace.protocol.programs import Entry
from depinplace.protocol.run import Outcome, Plan
from depinplace.runtime.autograd import devices, gpu_saves
from depinplace.runtime.python.patches import replaced, wrapped
from depinplace.runtime.python.sites import Sites, is_machinery
from depinplace.runtime.redirection import assembly, queries

_WAYS_TO_ASK = (
    ("cuda", torch.cuda, "is_available"),
    ("cuda", torch.cuda, "device_count"),
    ("mps", torch.backends.mps, "is_available"),
    ("mps", torch.backends.mps, "is_built"),
    ("mps", torch.mps, "is_available"),
)


class Devices:
    def __init__(self, plan: Plan, outcome: Outcome, sites: Sites, before_saving: Callable[[], None]) -> None:
        self._plan, self._outcome, self._sites = plan, outcome, sites
        self._before_saving = before_saving
        self._stack = ExitStack()
        self._saves_as_gpu = False

    def configured(self) -> ExitStack:
        plan, enter = self._plan, self._stack.enter_context
        # Benchmarking may choose another algorithm in each process. The program still reads back what it sets.
        enter(replaced(type(torch.backends.cudnn), "benchmark", torch.backends.cudnn.benchmark))
        if plan.redirects:
            enter(assembly.to_cpu(plan.missing_gpu or "cuda", self._sites))
        elif not plan.compiled:
            enter(devices.around_cuda_start(self._start_cuda))
        if plan.missing_gpu != "mps" and (plan.redirects or isinstance(plan.program, Entry)):
            self._save_as_gpu()
        if plan.missing_gpu or not plan.compiled:  # Dynamo knows these functions by their identity
            for gpu_type, owner, name in _WAYS_TO_ASK:
                if hasattr(owner, name):
                    enter(wrapped(owner, name, partial(self._ask, gpu_type)))
        return self._stack

    def _ask(self, gpu_type: str, original: Callable[[], Any]) -> Any:
        answer = original()
        if answer or is_machinery(sys._getframe(2).f_code.co_filename):
            return answer
        if gpu_type == self._plan.missing_gpu:
            return True if answer is False else queries.device_count()
        self._outcome.process.asked_for.add(gpu_type)
        if gpu_type == "cuda" and not self._plan.missing_gpu:
            self._save_as_gpu()
        return answer

    def _start_cuda(self, original: Callable[[], None]) -> None:
        try:
            original()
        except (AssertionError, RuntimeError):
            self._outcome.process.was_refused_cuda = not torch.cuda.is_available()
            raise

    def _save_as_gpu(self) -> None:
        if not self._saves_as_gpu and not self._plan.compiled:  # a compiled graph chooses for itself
            self._saves_as_gpu = True
            self._stack.enter_context(gpu_saves.installed(self._before_saving))
