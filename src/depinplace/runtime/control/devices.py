"""Sets up the device that a run computes on, and notices when the program asks for a GPU that is not there.

The program's own determinism settings stay as they are: they change what autograd saves.
"""

from __future__ import annotations

import os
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
from depinplace.runtime.redirection import assembly

_WAYS_TO_ASK = ("is_available", "is_built", "device_count", "current_accelerator")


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
            self._watch_questions()
        return self._stack

    def _watch_questions(self) -> None:
        gpu_types = {torch.cuda: "cuda", torch.backends.mps: "mps", torch.mps: "mps"}
        if hasattr(torch, "accelerator"):  # since torch 2.6
            gpu_types[torch.accelerator] = self._plan.missing_gpu or "cuda"
        for module, gpu_type in gpu_types.items():
            for name in _WAYS_TO_ASK:
                if hasattr(module, name):
                    self._stack.enter_context(wrapped(module, name, partial(self._ask, gpu_type, name)))

    def _ask(self, gpu_type: str, question: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Torch itself is always told the truth, or it would start the GPU."""
        answer = original(*args, **kwargs)
        if answer or is_machinery(sys._getframe(2).f_code.co_filename):
            return answer
        if gpu_type == self._plan.missing_gpu:
            return _as_if_present(gpu_type, question)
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


def _as_if_present(gpu_type: str, question: str) -> Any:
    if question == "device_count":
        return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)  # one for each process that torchrun starts here
    if question == "current_accelerator":
        return torch.device(gpu_type)
    return True
