"""Watches one attempt: how far it gets, which operation stops it, and that it stays within bounds.

Python's trace function counts the model's lines, and a torch function mode sees its operations. Each tensor is
marked with the inputs that it was computed from, so that a failure tells which input to change.
"""

import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, is_dataclass, replace
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from depinplace.runtime.inputs.guess import budget as rates
from depinplace.runtime.inputs.guess.budget import Budget, OverBudget
from depinplace.runtime.inputs.guess.candidate import Shape
from depinplace.runtime.inputs.guess.memory import limited_memory
from depinplace.runtime.inputs.guess.model_code import EVALUATED_TEXT, installed_package, is_model_code
from depinplace.runtime.python import line_events

_MAX_ACTIVATION = 100_000_000
_TOO_MUCH_MEMORY = "the attempt asked for too much memory"
_READS_VALUES = {"long", "int", "type", "item", "tolist", "nonzero", "__bool__", "__int__", "__index__"}
_FACTORIES = {"empty", "zeros", "ones", "rand", "randn", "full", "new_empty", "new_zeros", "new_ones"}
_RESHAPES = {"flatten", "view", "reshape"}
_PRODUCTS = {"matmul", "mm", "bmm", "__matmul__", "einsum", "scaled_dot_product_attention"}


@dataclass(frozen=True)
class Operand:
    shape: Shape
    sources: frozenset[int]
    """The input tensors that it was computed from."""


@dataclass(frozen=True)
class FailedOperation:
    name: str
    operands: tuple[Operand, ...]
    key: str | None = None
    """The string with which a tensor was indexed, as if it were a dict."""

    def renumbered(self, numbers: Sequence[int]) -> "FailedOperation":
        operands = []
        for operand in self.operands:
            sources = frozenset(numbers[source] for source in operand.sources if source < len(numbers))
            operands.append(Operand(operand.shape, sources))
        return replace(self, operands=tuple(operands))


def tensors_in(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item, depth - 1)
    elif depth and isinstance(value, dict):
        yield from tensors_in(list(dict.values(value)), depth)
    elif depth and is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            yield from tensors_in(getattr(value, field.name, None), depth - 1)


class AttemptWatcher(TorchFunctionMode):
    def __init__(self, budget: Budget, max_elements: float, packages: frozenset[str] = frozenset()) -> None:
        super().__init__()
        self.reached: set[object] = set()
        """Lines, call sites and layers, each counted once so that a longer loop is no progress."""
        self.failed: FailedOperation | None = None
        self.flattened: Shape = ()
        """The last feature map that was flattened."""
        self.flaws: set[str] = set()
        self.data_dependent = False
        """Whether it made integers or truth values from its input, so that other values might fail."""
        self.is_bounded = max_elements < math.inf
        self._budget = budget
        self._packages = packages
        self._elements_left = max_elements
        self._importing = False
        self._sources: dict[int, tuple[weakref.ref[torch.Tensor], frozenset[int]]] = {}

    def is_own(self, code: CodeType) -> bool:
        """Lines of another library are no progress: einops runs far more of them before it has cached."""
        return is_model_code(code.co_filename) and installed_package(code.co_filename) in self._packages

    def mark(self, tensor: torch.Tensor, sources: frozenset[int]) -> None:
        self._sources[id(tensor)] = weakref.ref(tensor), sources

    def sources(self, tensor: torch.Tensor) -> frozenset[int]:
        known = self._sources.get(id(tensor))
        if known and known[0]() is tensor:
            return known[1]
        return frozenset()

    def watching(self) -> ExitStack:
        stack = ExitStack()
        if self.is_bounded:
            stack.enter_context(limited_memory())
        stack.enter_context(self)
        stack.enter_context(line_events.tracing(self._on_call))
        return stack

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if self._importing:
            return None
        if code.co_name == "<module>" and not code.co_filename.startswith(EVALUATED_TEXT):
            # A lazy import happens once, so it is no progress, and stopping it halfway would break it.
            self._importing, frame.f_trace_lines = True, False
            return self._on_import
        if code.co_name == "forward":
            self.reached.add(id(frame.f_locals.get("self")))
        if self.is_own(code):
            return self._on_line
        return None

    def _on_import(self, frame: FrameType, event: str, arg: Any) -> Any:
        self._importing = event != "return"
        return self._on_import

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "line":
            self.reached.add((frame.f_code, frame.f_lineno))
            self._spend(1 / rates.LINES_PER_ATTEMPT)
        return self._on_line

    def _spend(self, attempts: float) -> None:
        self._budget.spend(attempts)
        if self._budget.is_spent:
            raise OverBudget("the attempt took too long")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if self._importing or name in ("__get__", "__set__", "size", "dim"):
            return func(*args, **kwargs)
        if name in _FACTORIES:
            self._elements_left -= _requested(name, args, kwargs)
            if self._elements_left < 0:
                raise OverBudget(_TOO_MUCH_MEMORY)
        operands = list(tensors_in([*args, *kwargs.values()]))
        if name in _RESHAPES and operands and self.sources(operands[0]) and operands[0].dim() > 2:
            self.flattened = _shape(operands[0])
        try:
            result = func(*args, **kwargs)
        except Exception:
            self._note_failure(name, args, operands)
            raise
        results = list(tensors_in(result))
        self._spend(_cost(name, operands, results))
        if sources := frozenset[int]().union(*map(self.sources, operands)):
            self._note_progress(name, operands, results, sources)
        return result

    def _note_failure(self, name: str, args: Any, operands: list[torch.Tensor]) -> None:
        described = tuple(Operand(_shape(tensor), self.sources(tensor)) for tensor in operands)
        self.failed = FailedOperation(name, described)
        if name == "__getitem__" and isinstance(args[1], str):
            self.failed = replace(self.failed, key=args[1])

    def _note_progress(
        self, name: str, operands: list[torch.Tensor], results: list[torch.Tensor], sources: frozenset[int]
    ) -> None:
        self.reached.add(self._call_site())
        if flaw := _flaw(name, operands):
            self.flaws.add(flaw)
        self.data_dependent |= name in _READS_VALUES
        for tensor in results:
            self.mark(tensor, sources)
            self.data_dependent |= tensor.dtype in (torch.int64, torch.bool)
            if tensor.numel() > _MAX_ACTIVATION and self.is_bounded:
                raise OverBudget(_TOO_MUCH_MEMORY)

    def _call_site(self) -> tuple[CodeType, int, None] | None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if self.is_own(frame.f_code):
                return frame.f_code, frame.f_lasti, None
            frame = frame.f_back
        return None


class WeightlessWatcher(AttemptWatcher):
    """Leaves out the in-place operations on parameters, with which a constructor initialises them."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        target = next(tensors_in([args, kwargs]), None)
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place and isinstance(target, torch.nn.Parameter) and not self._importing:
            return target
        return super().__torch_function__(func, types, args, kwargs)


def _flaw(name: str, operands: list[torch.Tensor]) -> str | None:
    """What is wrong with inputs that this operation took without an error."""
    arrived = _shape(operands[0])
    if name.startswith("conv") and len(operands) > 1:
        weight = _shape(operands[1])
        if len(arrived) < len(weight):
            return "unbatched"
        if math.prod(arrived[2:]) == 1 < math.prod(weight[2:]) and "transpose" not in name:
            return "collapsed"
    if name in ("multi_head_attention_forward", "scaled_dot_product_attention") and len(arrived) == 2:
        return "unbatched"
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu") and 1 in arrived[:2]:
        return "unbatched"  # the layer has added the missing dimension by now
    return None


def _cost(name: str, operands: list[torch.Tensor], results: list[torch.Tensor]) -> float:
    """In attempts."""
    if name == "empty":
        results = []
    written = sum(map(_size, results))
    read = sum(map(_size, operands))
    products = 0
    if len(operands) > 1 and (name.startswith("conv") or name == "linear"):
        products = written * math.prod(_shape(operands[1])[1:])
    elif operands and name in _PRODUCTS:
        products = written * math.prod(_shape(operands[0])[-1:])
    return (
        1 / rates.OPERATIONS_PER_ATTEMPT
        + (read + written) / rates.ELEMENTS_PER_ATTEMPT
        + products / rates.PRODUCTS_PER_ATTEMPT
    )


def _shape(tensor: torch.Tensor) -> Shape:
    if tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        return ()
    return tuple(tensor.shape)


def _size(tensor: torch.Tensor) -> int:
    # A sparse, expanded or meta tensor may claim any size, and cost nothing.
    return min(math.prod(_shape(tensor)), _MAX_ACTIVATION)


def _requested(name: str, args: Any, kwargs: dict[str, Any]) -> int:
    if name.startswith("new_"):
        args = args[1:]
    sizes = kwargs.get("size", args)
    if sizes and isinstance(sizes[0], list | tuple):
        sizes = sizes[0]
    return math.prod(size for size in sizes if isinstance(size, int) and size >= 0)
