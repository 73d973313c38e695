"""Watches one attempt: how far it gets, which operation stops it, and that it stays within bounds."""

import math
import os
import re
import sys
import sysconfig
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from depinplace.runtime.inputs.guess.candidate import Shape
from depinplace.runtime.inputs.guess.memory import limited_memory

_MAX_ACTIVATION = 100_000_000
_READS_VALUES = {"long", "int", "type", "item", "tolist", "nonzero", "__bool__", "__int__", "__index__"}
_FACTORIES = {"empty", "zeros", "ones", "rand", "randn", "full", "new_empty", "new_zeros", "new_ones"}
_LIBRARY = (os.path.dirname(torch.__file__) + os.sep, str(Path(__file__).parents[2]) + os.sep)


class OverBudget(BaseException):
    """Not an Exception, so that the model's own `except Exception` cannot swallow it."""


@dataclass(frozen=True)
class Operand:
    shape: Shape
    dtype: torch.dtype
    sources: frozenset[int]
    """The input tensors that it was computed from."""


@dataclass(frozen=True)
class Operation:
    name: str
    operands: tuple[Operand, ...]
    key: str | None = None
    """The string with which a tensor was indexed, as if it were a dict."""

    def renumbered(self, numbers: Sequence[int]) -> "Operation":
        operands = [
            replace(operand, sources=frozenset(numbers[s] for s in operand.sources if s < len(numbers)))
            for operand in self.operands
        ]
        return replace(self, operands=tuple(operands))


@cache
def is_model_code(filename: str) -> bool:
    standard = filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename
    return not (standard or filename.startswith((*_LIBRARY, "<frozen", "<string>", "<--")))


@cache
def installed_package(filename: str) -> str:
    """Empty for a file that is not installed."""
    match = re.search(r"-packages[/\\](\w+)|[/\\](einops)[/\\]", filename)
    return match[1] or match[2] if match else ""


def tensors_in(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item, depth - 1)
    elif depth and isinstance(value, dict):
        yield from tensors_in(list(dict.values(value)), depth)
    elif depth and is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name, None) for field in fields(value)], depth)


class Watcher(TorchFunctionMode):
    def __init__(self, deadline: float, max_elements: float, packages: frozenset[str] = frozenset()) -> None:
        super().__init__()
        self.packages = packages
        self.deadline = deadline
        self.elements_left = max_elements
        self.reached: set[object] = set()
        """Lines, call sites and layers, each counted once so that a longer loop is no progress."""
        self.failed: Operation | None = None
        self.flattened: Shape = ()
        """The last feature map that was flattened."""
        self.flaws: set[str] = set()
        self.data_dependent = False
        """Whether it made integers or truth values from its input, so that other values might fail."""
        self._importing = False
        self._sources: dict[int, tuple[weakref.ref[torch.Tensor], frozenset[int]]] = {}

    def is_own(self, code: CodeType) -> bool:
        """Lines of another library are no progress: einops runs far more of them before it has cached."""
        return is_model_code(code.co_filename) and installed_package(code.co_filename) in self.packages

    def mark(self, tensor: torch.Tensor, sources: frozenset[int]) -> None:
        self._sources[id(tensor)] = weakref.ref(tensor), sources

    def sources(self, tensor: torch.Tensor) -> frozenset[int]:
        known = self._sources.get(id(tensor))
        return known[1] if known and known[0]() is tensor else frozenset()

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            with self, limited_memory() if self.elements_left < math.inf else nullcontext():
                yield
        finally:
            sys.settrace(previous)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if self._importing:
            return None
        if code.co_name == "<module>" and code.co_filename != "<string>" and code.co_filename[:3] != "<--":
            # A lazy import happens once, so it is no progress, and stopping it halfway would break it.
            self._importing, frame.f_trace_lines = True, False
            return self._on_import
        if code.co_name == "forward":
            self.reached.add(id(frame.f_locals.get("self")))
        return self._on_line if self.is_own(code) else None

    def _on_import(self, frame: FrameType, event: str, arg: Any) -> Any:
        self._importing = event != "return"
        return self._on_import

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "line":
            self.reached.add((frame.f_code, frame.f_lineno))
            self._check_time()
        return self._on_line

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OverBudget("the attempt took too long")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if self._importing or name in ("__get__", "__set__", "size", "dim"):
            return func(*args, **kwargs)
        self._check_time()
        if name in _FACTORIES:
            self._allocate(_requested(name, args, kwargs))
        operands = list(tensors_in([*args, *kwargs.values()]))
        if name in ("flatten", "view", "reshape") and operands and self.sources(operands[0]):
            self.flattened = _shape(operands[0]) if operands[0].dim() > 2 else self.flattened
        try:
            result = func(*args, **kwargs)
        except Exception:
            described = [Operand(_shape(t), t.dtype, self.sources(t)) for t in operands]
            key = args[1] if name == "__getitem__" and isinstance(args[1], str) else None
            self.failed = Operation(name, tuple(described), key)
            raise
        if sources := frozenset[int]().union(*map(self.sources, operands)):
            self.reached.add(self._call_site())
            self._note_flaws(name, operands)
            self.data_dependent |= name in _READS_VALUES
            for tensor in tensors_in(result):
                self.mark(tensor, sources)
                self.data_dependent |= tensor.dtype in (torch.int64, torch.bool)
                if tensor.numel() > _MAX_ACTIVATION and self.elements_left < math.inf:
                    raise OverBudget("the attempt asked for too much memory")
        return result

    def _call_site(self) -> tuple[CodeType, int, None] | None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not self.is_own(frame.f_code):
            frame = frame.f_back
        return (frame.f_code, frame.f_lasti, None) if frame else None

    def _allocate(self, elements: int) -> None:
        self.elements_left -= elements
        if self.elements_left < 0:
            raise OverBudget("the attempt asked for too much memory")

    def _note_flaws(self, name: str, operands: list[torch.Tensor]) -> None:
        shapes = [_shape(tensor) for tensor in operands[:2]]
        if name.startswith("conv") and len(shapes) == 2:
            if len(shapes[0]) < len(shapes[1]):
                self.flaws.add("unbatched")
            elif math.prod(shapes[0][2:]) == 1 < math.prod(shapes[1][2:]) and "transpose" not in name:
                self.flaws.add("collapsed")
        elif name in ("multi_head_attention_forward", "scaled_dot_product_attention") and len(shapes[0]) == 2:
            self.flaws.add("unbatched")
        elif name in ("lstm", "gru", "rnn_tanh", "rnn_relu") and 1 in shapes[0][:2]:
            self.flaws.add("unbatched")  # the layer has added the missing dimension by now


def _shape(tensor: torch.Tensor) -> Shape:
    return () if tensor.is_nested or torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def _requested(name: str, args: Any, kwargs: dict[str, Any]) -> int:
    sizes = kwargs.get("size", args[1:] if name.startswith("new_") else args)
    if sizes and isinstance(sizes[0], list | tuple):
        sizes = sizes[0]
    return math.prod(size for size in sizes if isinstance(size, int) and size >= 0)
