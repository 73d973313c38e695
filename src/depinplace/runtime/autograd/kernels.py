"""Python kernels for the aten operators that write, on a spare dispatch key.

Operators that do not write never enter Python. A TorchDispatchMode would see them all, costs six times as
much on small operators, and changes what it observes: foreach operators stop bumping versions under it.

The kernels run only in a thread that has entered `modes.with_kernels`. Registering them takes as long as a
few training steps, so that is done once, and they lie dormant between one trace and the next.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from depinplace.runtime.autograd import private
from depinplace.runtime.autograd.modes import KEY_NAME, no_torch_function, suspend_kernels, without_kernels

_all_schemas = private.fetch("_C._jit_get_all_schemas")
_dispatched_names = private.fetch("_C._dispatch_get_all_op_names")
_has_kernel = private.fetch("_C._dispatch_has_kernel_for_dispatch_key")
_new_library = private.fetch("_C._dispatch_library")

# Their schemas say that they write, but they change neither values nor versions.
_BOOKKEEPING = {"requires_grad_", "detach_", "record_stream", "retain_grad", "rename_", "_coalesced_"}
# These update their running statistics, though no schema says so.
BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
# torch's own operators call these on their temporaries all the time, and programs hardly ever.
RESHAPING = ("resize_", "as_strided_")
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

Handler = Callable[["Call"], Any]
_handlers: list[Handler] = []
_lasting_libraries: list[Any] = []  # a library's kernels go when it does


class Operator:
    """One overload: which arguments it writes, and how to call it again."""

    def __init__(self, schema: Any) -> None:
        self.name: str = schema.name.partition("::")[2]
        self.is_batch_norm = self.name in BATCH_NORMS
        self.results = len(schema.returns)
        self._packet = getattr(torch.ops.aten, self.name)
        self._overload = getattr(self._packet, schema.overload_name or "default").op
        self._written_positions: list[int] = []
        self._written_keywords: list[str] = []
        self._operands: list[int] = []  # the positions of the tensors that it only reads
        for position, argument in enumerate(schema.arguments):
            is_written = argument.alias_info and argument.alias_info.is_write
            if is_written and argument.kwarg_only:
                self._written_keywords.append(argument.name)
            elif is_written:
                self._written_positions.append(position)
            elif str(argument.type) in ("Tensor", "Optional[Tensor]"):
                self._operands.append(position)
        writes_only_first = self._written_positions == [0] and not self._written_keywords
        self._writes_self = writes_only_first and str(schema.arguments[0].type) == "Tensor"

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if self._writes_self:
            return [args[0]]
        if self.is_batch_norm:
            mean, variance, is_training = args[3:6]
            return [mean, variance] if is_training and mean is not None else []
        values = [args[position] for position in self._written_positions if position < len(args)]
        values += map(kwargs.get, self._written_keywords)
        found = []
        for value in values:
            if isinstance(value, torch.Tensor):
                found.append(value)
            elif isinstance(value, list | tuple):
                found += value
        return found

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for position in self._operands:
            if position < len(args) and type(args[position]) in _NUMBERS:
                return self._call_with_numbers(args, kwargs)
        return self._overload(*args, **kwargs)

    def _call_with_numbers(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A wrapped number arrives as a Python scalar. The packet finds the overload that takes scalars."""
        try:
            return self._packet(*args, **kwargs)
        except RuntimeError as error:
            if "schema" not in str(error).lower() and "Expected a value of type" not in str(error):
                raise
        tensors = list(args)
        for position, value in enumerate(args):
            if position in self._operands and type(value) in _NUMBERS:
                tensors[position] = torch.tensor(value, dtype=_NUMBERS[type(value)])
        return self._overload(*tensors, **kwargs)


class Call:
    """One call of an operator that writes."""

    __slots__ = ("args", "kwargs", "operator", "targets")

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs
        self.targets = operator.targets(args, kwargs)

    def result_in_place(self) -> Any:
        """What the call returns: the tensors that it writes, if anything."""
        if self.operator.results == 1:
            return self.targets[0]
        return tuple(self.targets[: self.operator.results]) or None


def _kernel(schema: Any) -> Callable[..., Any]:
    operator = None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal operator
        if operator is None:
            operator = Operator(schema)
        suspend_kernels(True)
        try:
            with no_torch_function():
                if _handlers:
                    return _handlers[-1](Call(operator, args, kwargs))
                return operator.call(args, kwargs)
        finally:
            suspend_kernels(False)

    return kernel


@functools.cache
def writing_schemas() -> dict[str, Any]:
    """By overload name, such as `add_.Tensor`."""
    found = {}
    dispatched = set(_dispatched_names())
    for schema in _all_schemas():
        namespace, _, name = schema.name.partition("::")
        if namespace != "aten" or name in _BOOKKEEPING or not (schema.is_mutable or name in BATCH_NORMS):
            continue
        overload = f"{name}.{schema.overload_name}".rstrip(".")
        qualified = f"aten::{overload}"
        # A composite operator writes through the operators that it calls.
        if qualified in dispatched and not _has_kernel(qualified, "CompositeImplicitAutograd"):
            found[overload] = schema
    return found


def _library_of(kernels: dict[str, Callable[..., Any]]) -> Any:
    library = _new_library("IMPL", "aten", "")
    for overload, kernel in kernels.items():
        library.impl(f"aten::{overload}", KEY_NAME, kernel)
    return library


@contextmanager
def _registered(kernels: dict[str, Callable[..., Any]]) -> Iterator[None]:
    library = _library_of(kernels)
    try:
        yield
    finally:
        library.reset()


def _kernels(reshaping: bool) -> dict[str, Callable[..., Any]]:
    kernels = {}
    for overload, schema in writing_schemas().items():
        if (overload.partition(".")[0] in RESHAPING) == reshaping:
            kernels[overload] = _kernel(schema)
    return kernels


def install() -> None:
    if _lasting_libraries:
        return
    fallback = _new_library("IMPL", "_", "")  # `Library.fallback` is new in torch 2.5
    fallback.fallback_fallthrough(KEY_NAME)
    _lasting_libraries.extend([fallback, _library_of(_kernels(reshaping=False))])


def for_reshaping() -> AbstractContextManager[None]:
    return _registered(_kernels(reshaping=True))


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    install()
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)


def intercepted(kernels: dict[str, Callable[..., Any]]) -> AbstractContextManager[None]:
    """Gives further aten operators a kernel, by overload name."""

    def guarded(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with without_kernels(), no_torch_function():
                return kernel(*args, **kwargs)

        return call

    return _registered({name: guarded(kernel) for name, kernel in kernels.items()})
