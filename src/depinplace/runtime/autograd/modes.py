"""Torch's switches: the tracer's dispatch key, and the modes that our own arithmetic has to stay out of."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from depinplace.runtime.autograd import private

KEY_NAME = "TESTING_ONLY_GenericWrapper"  # a spare dispatch key above autograd and torch.func
_KEY = private.fetch("_C._parse_dispatch_key")(KEY_NAME)
_KEY_SET = private.fetch("_C.DispatchKeySet")(_KEY)

# Context managers, each for the current thread.
with_kernels = functools.partial(private.fetch("_C._IncludeDispatchKeyGuard"), _KEY)
without_kernels = functools.partial(private.fetch("_C._ExcludeDispatchKeyGuard"), _KEY_SET)
no_torch_function = private.fetch("_C.DisableTorchFunction")
no_transforms = private.fetch("_C._DisableFuncTorch")
_no_torch_dispatch = private.fetch("_C._DisableTorchDispatch")
_no_autocast = private.fetch("_C._DisableAutocast")

# The same as `without_kernels` in a quarter of the time, for the hot paths.
are_kernels_suspended = functools.partial(private.fetch("_C._dispatch_tls_is_dispatch_key_excluded"), _KEY)
suspend_kernels = functools.partial(private.fetch("_C._dispatch_tls_set_dispatch_key_excluded"), _KEY)

_set_deterministic = private.fetch("_C._set_deterministic_algorithms")


@contextmanager
def unobserved() -> Iterator[None]:
    """Our own arithmetic: hidden from autograd, autocast, the tracer and the user's modes."""
    with (
        without_kernels(),
        no_torch_function(),
        _no_torch_dispatch(),
        _no_autocast(),
        no_transforms(),
        torch.no_grad(),
    ):
        yield


@contextmanager
def deterministic(fill_uninitialized: bool) -> Iterator[None]:
    """The public switch imports Inductor, which takes seconds."""
    was_on = torch.are_deterministic_algorithms_enabled()
    was_warning = torch.is_deterministic_algorithms_warn_only_enabled()
    _set_deterministic(True, warn_only=True)
    try:
        with _filling(fill_uninitialized):
            yield
    finally:
        _set_deterministic(was_on, warn_only=was_warning)


@contextmanager
def _filling(fills: bool) -> Iterator[None]:
    switch = private.optional("_C._set_deterministic_fill_uninitialized_memory")
    if switch is None:  # torch 2.1 always fills
        yield
        return
    was_filling = private.fetch("_C._get_deterministic_fill_uninitialized_memory")()
    switch(fills)
    try:
        yield
    finally:
        switch(was_filling)


def force_eager() -> None:
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:
        private.fetch("_dynamo.config").disable = True  # fetched late, as importing Dynamo takes seconds
