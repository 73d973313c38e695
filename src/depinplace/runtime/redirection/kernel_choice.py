"""Lets the CPU compute what it has no kernel for under the settings that a program chose for a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from depinplace.runtime.autograd import devices
from depinplace.runtime.python.patches import wrapped


def without_capturable_optimizers() -> AbstractContextManager[None]:
    """`capturable=True` prepares a step for a CUDA graph, and refuses the CPU. The update is the same without."""

    def initialize(original: Any, optimizer: Any, params: Any, defaults: dict[str, Any]) -> None:
        if defaults.get("capturable"):
            defaults = defaults | {"capturable": False}
        original(optimizer, params, defaults)

    return wrapped(torch.optim.Optimizer, "__init__", initialize)


def for_call(name: str) -> AbstractContextManager[None]:
    if name == "scaled_dot_product_attention":  # the program may allow only the fused kernels
        cuda = torch.backends.cuda
        return _switched(cuda.enable_math_sdp, before=cuda.math_sdp_enabled(), during=True)
    if name == "lstm" and devices.cpu_autocast_dtype():  # oneDNN has half LSTMs on few processors
        return _switched(_enable_onednn, before=bool(torch.backends.mkldnn.enabled), during=False)
    return nullcontext()


def _enable_onednn(enabled: bool) -> None:
    torch.backends.mkldnn.enabled = enabled  # type: ignore[assignment]


@contextmanager
def _switched(switch: Callable[[bool], None], before: bool, during: bool) -> Iterator[None]:
    switch(during)
    try:
        yield
    finally:
        switch(before)
