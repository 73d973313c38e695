"""Sets up the device that a run computes on."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from depinplace.protocol.run import Outcome, Plan
from depinplace.runtime.autograd import modes
from depinplace.runtime.control import on_cpu


def configured(plan: Plan, outcome: Outcome) -> AbstractContextManager[Any]:
    if plan.device == "cpu":
        return on_cpu.redirecting()
    if torch.version.cuda:
        return modes.deterministic(fill_uninitialized=False)
    return nullcontext()
