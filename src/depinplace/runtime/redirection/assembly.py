"""Puts the parts of the redirection together."""

from __future__ import annotations

from contextlib import ExitStack

from depinplace.runtime.python.sites import Sites
from depinplace.runtime.redirection import (
    distributed,
    kernel_choice,
    legacy_types,
    loading,
    mixed_precision,
    operations,
    queries,
)
from depinplace.runtime.redirection.placement import Placement


def to_cpu(gpu_type: str, sites: Sites) -> ExitStack:
    placement = Placement(gpu_type)
    stack = ExitStack()
    stack.enter_context(queries.redirected(placement))
    stack.enter_context(legacy_types.redirected())
    stack.enter_context(loading.redirected(placement))
    stack.enter_context(mixed_precision.redirected())
    stack.enter_context(kernel_choice.without_capturable_optimizers())
    stack.enter_context(distributed.redirected())
    stack.enter_context(operations.redirected(placement, sites))
    return stack
