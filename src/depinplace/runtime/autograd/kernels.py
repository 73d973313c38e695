"""Python kernels for the aten operators that write, on a spare dispatch key.

Operators that do not write never enter Python. A TorchDispatchMode would see them all, costs six times as
much on small operators, and changes what it observes: foreach operators stop bumping versions under it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from depinplace.runtime.autograd.internals import (
    KEY,
    KEY_NAME,
    KEY_SET,
    exclude_keys,
    include_key,
    no_torch_function,
)

# Their schemas say that they write, but they change neither values nor versions.
_BOOKKEEPING = {"requires_grad_", "detach_", "record_stream", "retain_grad", "rename_", "_coalesced_"}
# These update their running statistics, though no schema says so.
BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
# torch's own operators call these on their temporaries all the time, and programs hardly ever.
_RESHAPING = {"aten::resize_", "aten::as_strided_"}
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

Handler = Callable[["Operator", tuple[Any, ...], dict[str, Any]], Any]
_handlers: list[Handler] = []


class Operator:
    """One overload: which arguments it writes, and how to call it again."""

    def __init__(self, schema: Any) -> None:
        self.name: str = schema.name.partition("::")[2]
        self._packet = getattr(torch.ops.aten, self.name)
        self._overload = getattr(self._packet, schema.overload_name or "default")
        arguments = list(enumerate(schema.arguments))
        self._written = [
            (argument.name if argument.kwarg_only else index)
            for index, argument in arguments
            if argument.alias_info and argument.alias_info.is_write
        ]
        self._tensors = [i for i, a in arguments if str(a.type) in ("Tensor", "Optional[Tensor]")]
        self.is_batch_norm = self.name in BATCH_NORMS

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if self.is_batch_norm:
            return [statistic for statistic in args[3:5] if args[5] and statistic is not None]
        found = []
        for place in self._written:
            value = (
                kwargs.get(place) if isinstance(place, str) else args[place] if place < len(args) else None
            )
            if isinstance(value, torch.Tensor):
                found.append(value)
            elif isinstance(value, list | tuple):
                found += value
        return found

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        numbers = [i for i in self._tensors if i < len(args) and type(args[i]) in _NUMBERS]
        if not numbers:
            return self._overload(*args, **kwargs)
        # A wrapped number arrives as a Python scalar. The packet finds the overload that takes scalars.
        try:
            return self._packet(*args, **kwargs)
        except RuntimeError as error:
            if "schema" not in str(error).lower() and "Expected a value of type" not in str(error):
                raise
        tensors = [
            torch.tensor(a, dtype=_NUMBERS[type(a)]) if i in numbers else a for i, a in enumerate(args)
        ]
        return self._overload(*tensors, **kwargs)


def _kernel(schema: Any) -> Callable[..., Any]:
    operator = None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal operator
        operator = operator or Operator(schema)
        with exclude_keys(KEY_SET), no_torch_function():
            return _handlers[-1](operator, args, kwargs) if _handlers else operator(args, kwargs)

    return kernel


def _full_name(schema: Any) -> str:
    return f"{schema.name}.{schema.overload_name}".rstrip(".")


@functools.cache
def writing_schemas() -> list[Any]:
    found = []
    dispatched = set(torch._C._dispatch_get_all_op_names())
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for schema in torch._C._jit_get_all_schemas():
        namespace, _, name = schema.name.partition("::")
        if namespace != "aten" or name in _BOOKKEEPING or not (schema.is_mutable or name in BATCH_NORMS):
            continue
        full = _full_name(schema)
        # A composite operator writes through the operators that it calls.
        if full in dispatched and not has_kernel(full, "CompositeImplicitAutograd"):
            dispatched.remove(full)
            found.append(schema)
    return found


@contextmanager
def _library(namespace: str) -> Iterator[torch.library.Library]:
    library = torch.library.Library(namespace, "IMPL")
    try:
        yield library
    finally:
        library._destroy()


class _Shared:
    """A context that may be nested. The first user enters it, and the last one leaves."""

    def __init__(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        self._context, self._stack = context, ExitStack()
        self._users, self._lock = 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._context())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


@contextmanager
def _registered(reshaping: bool) -> Iterator[None]:
    with _library("_") as everything, _library("aten") as aten:
        if not reshaping:
            everything.fallback(torch.library.fallthrough_kernel, KEY_NAME)
        for schema in writing_schemas():
            if (schema.name in _RESHAPING) == reshaping:
                aten.impl(_full_name(schema), _kernel(schema), KEY_NAME)
        yield


# The kernels lie dormant until a thread enters `enabled`.
installed = _Shared(functools.partial(_registered, reshaping=False))
installed_for_reshaping = _Shared(functools.partial(_registered, reshaping=True))


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    with installed:
        _handlers.append(handler)
        try:
            yield
        finally:
            _handlers.remove(handler)


def enabled() -> Any:
    return include_key(KEY)


@contextmanager
def intercepted(kernels: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Gives further aten operators a kernel, by overload name."""

    def guarded(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with exclude_keys(KEY_SET), no_torch_function():
                return kernel(*args, **kwargs)

        return call

    with _library("aten") as aten:
        for name, kernel in kernels.items():
            aten.impl(name, guarded(kernel), KEY_NAME)
        yield
