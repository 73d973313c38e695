"""What the verifier reads of modules, tensors and autocast, without running any of the user's code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from depinplace.runtime.autograd import private
from depinplace.runtime.python.patches import replaced

write_count: Callable[[torch.Tensor], int] = private.getter("Tensor._version")
_TENSOR_BASE = private.fetch("_C.TensorBase")
_without_autocast = private.fetch("_C._DisableAutocast")
_around_engine = private.patcher("autograd._engine_run_backward")


def _table(module: torch.nn.Module, name: str) -> dict[str, Any]:
    # A scripted module keeps its tables in objects that only have `items`.
    table = vars(module).get(name)
    if table is None:
        return {}
    return {key: value for key, value in table.items() if value is not None}


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers, without those of its children."""
    return _table(module, "_parameters") | _table(module, "_buffers")


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return _table(module, "_modules")


def plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    bookkeeping = _module_bookkeeping()
    return {name: value for name, value in vars(module).items() if name not in bookkeeping}


@functools.cache
def _module_bookkeeping() -> frozenset[str]:
    return frozenset(torch.nn.Module.__annotations__)


def autocast_dtype(context: torch.autocast) -> torch.dtype | None:
    """None if the context switches autocast off."""
    if not getattr(context, "_enabled", False):
        return None
    dtype: torch.dtype = context.fast_dtype
    return dtype


def set_values(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """`tensor.data = values`, past the tracer's patch of `data`."""
    _TENSOR_BASE.data.__set__(tensor, values)


class _Grad(property):
    """An older Dynamo looks at the descriptors of Tensor as it is imported, and expects these of each."""

    __name__ = "grad"
    __objclass__ = _TENSOR_BASE


def on_gradient_read(note: Callable[[torch.Tensor], None]) -> AbstractContextManager[None]:
    """Tells each tensor whose `.grad` is read. The reader's frame is the second above `note`."""
    descriptor = _TENSOR_BASE.grad

    def read(tensor: torch.Tensor) -> Any:
        note(tensor)
        return descriptor.__get__(tensor)

    return replaced(torch.Tensor, "grad", _Grad(read, descriptor.__set__, descriptor.__delete__))


@contextmanager
def inference() -> Iterator[None]:
    """No graph, no autocast, and a backward pass raises, so that nothing counts it as part of the run."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError("a backward pass during inference")

    with _around_engine(refuse), _without_autocast(), torch.no_grad():
        yield
