"""Whether a fork of this process could still use the GPU."""

from __future__ import annotations

import os

import torch

from depinplace.runtime.autograd import private

_is_in_bad_fork = private.fetch("cuda._is_in_bad_fork")


def is_poisoned() -> bool:
    """Only a fork can tell, so one is made and thrown away."""
    if not (torch.version.cuda or torch.version.hip):
        return False
    child = os.fork()
    if child == 0:
        os._exit(int(_is_in_bad_fork()))
    return os.waitpid(child, 0)[1] != 0
