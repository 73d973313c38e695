"""Builds a model and calls it once, and records what happened."""

import copy
import math
import re
import traceback
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import nn

from depinplace.runtime.inputs.guess.budget import Budget, OverBudget
from depinplace.runtime.inputs.guess.candidate import Shape
from depinplace.runtime.inputs.guess.checks import compared_sizes
from depinplace.runtime.inputs.guess.memory import limited_memory
from depinplace.runtime.inputs.guess.model_code import installed_package
from depinplace.runtime.inputs.guess.reading import functions_of, read
from depinplace.runtime.inputs.guess.watcher import (
    AttemptWatcher,
    FailedOperation,
    Operand,
    WeightlessWatcher,
    tensors_in,
)
from depinplace.runtime.inputs.recipe import SpecError
from depinplace.runtime.inputs.specs import build, make_inputs

_IN_PLACE_ERRORS = (
    "modified by an inplace operation",
    "leaf Variable that requires grad is being used in an in-place operation",
    "leaf Variable that requires grad has been used in an in-place operation",
    "is a view and is being modified inplace",
    "is being modified inplace with grad mode enabled",
    "its base or another view of its base has been modified inplace",
    "more than one element of the written-to tensor refers to a single memory location",
    "with out=... arguments don't support automatic differentiation",
)
_MAX_GUESSED_ELEMENTS = 350_000_000
_REBUILD_BELOW = 1_000_000
_OTHER_SEEDS = range(1, 9)


class FarEnough(BaseException):
    """Ends a call as a success, from within."""


@dataclass
class TrialResult:
    built: bool
    progress: int = 0
    error: BaseException | None = None
    operation: FailedOperation | None = None
    lines: Sequence[tuple[CodeType, int]] = ()
    """The model's own lines in the traceback, innermost first."""
    flattened: Shape = ()
    flaws: set[str] = field(default_factory=set)
    """Reasons to look further although the call returned."""
    data_dependent: bool = False
    compared: Sequence[tuple[Shape, Shape]] = ()
    """The sizes or shapes that a check in the model's own code found unequal."""
    unlucky: "TrialResult | None" = None
    """How it failed on other random values."""

    @property
    def message(self) -> str:
        text = str(self.error)
        if "TorchScript" in text:  # it puts a listing of the source before the error
            return text.rsplit("Error: ", 1)[-1]
        return text[:1000]

    @property
    def operands(self) -> tuple[Operand, ...]:
        if self.operation is None:
            return ()
        return self.operation.operands

    @property
    def is_sound(self) -> bool:
        """Whether it ran, and not just by luck."""
        return self.error is None and self.unlucky is None

    def says(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.message))


class Trials:
    """Runs attempts on one entry, and charges them to `budget`."""

    def __init__(
        self, entry: Any, namespace: Mapping[str, Any], training: bool | None, budget: Budget
    ) -> None:
        self.entry = entry
        self.namespace = namespace
        self.training = training
        self.budget = budget
        installed = [installed_package(code.co_filename) for code in functions_of(entry)]
        self._packages = frozenset(["", *installed])
        self._kept: tuple[str, nn.Module] | None = None

    def construct(self, init: str, *, guessed: bool) -> nn.Module | TrialResult:
        """A model that no failed call has left state in, unless it is too large to make again."""
        self.budget.spend(1)
        if self._kept and self._kept[0] == init:
            return self._kept[1]
        self._kept = None
        model = self._build(init, self._watcher(guessed=guessed), grad=True)
        if isinstance(model, TrialResult) and _is_in_place_error(model.error):
            model = self._build(init, self._watcher(guessed=guessed), grad=False)
        if isinstance(model, TrialResult):
            return model
        if sum(_sizes_of_parameters(model)) > _REBUILD_BELOW:
            self._kept = init, model
        elif isinstance(self.entry, nn.Module):
            with suppress(Exception):  # it may hold a non-leaf tensor or a lock
                return copy.deepcopy(model)
        return model

    def builds_without_weights(self, init: str) -> bool:
        """Runs the constructor but leaves the weights unset, which is most of its time."""
        self.budget.spend(1)
        watcher = WeightlessWatcher(self.budget, _MAX_GUESSED_ELEMENTS, self._packages)
        return not isinstance(self._build(init, watcher, grad=False), TrialResult)

    def _watcher(self, *, guessed: bool) -> AttemptWatcher:
        if guessed:
            return AttemptWatcher(self.budget, _MAX_GUESSED_ELEMENTS, self._packages)
        # A model that the user asked for is as large as it is.
        return AttemptWatcher(Budget(math.inf), math.inf, self._packages)

    def _build(self, init: str, watcher: AttemptWatcher, *, grad: bool) -> nn.Module | TrialResult:
        torch.default_generator.manual_seed(0)
        try:
            with torch.set_grad_enabled(grad), watcher.watching():
                model = build(self.entry, self.namespace, init)
                if self.training is not None:
                    model.train(self.training)
        except (Exception, SystemExit, OverBudget) as error:
            if isinstance(error, SpecError) and not (watcher.is_bounded and error.__cause__):
                raise
            return _failure(False, error, watcher)
        return model

    def call(self, model: nn.Module, specs: Sequence[str], *, guessed: bool = True) -> TrialResult:
        if not guessed:
            make_inputs(specs, self.namespace, model)  # a typing mistake is a SpecError, not a failed guess
        result = self._past_faults(model, specs, 0, self.budget)
        # A float that is cast to an index, say, is in range only by luck.
        if guessed and result.data_dependent and self._kept is None:
            for seed in _OTHER_SEEDS:
                other = self._past_faults(model, specs, seed, self.budget)
                if other.error:
                    result.unlucky = other
                    result.flaws.add("lucky")
                    break
        return result

    def call_offered(self, model: nn.Module, specs: Sequence[str]) -> TrialResult:
        """Leaves attempts for a search, in case these inputs are far too large."""
        return self._past_faults(model, specs, 0, self.budget.part(2 / 3))

    def _past_faults(self, model: nn.Module, specs: Sequence[str], seed: int, budget: Budget) -> TrialResult:
        result = self._call(model, specs, seed, budget, grad=True)
        faulty = _is_in_place_error(result.error)
        if not (faulty or result.says("that requires grad")):
            return result
        # The fault is what the user came for, and says nothing against the shapes.
        result = self._call(model, specs, seed, budget, grad=False)
        if _is_in_place_error(result.error) or (faulty and result.says("require grad")):
            return TrialResult(True, result.progress)
        return result

    def _call(
        self, model: nn.Module, specs: Sequence[str], seed: int, budget: Budget, *, grad: bool
    ) -> TrialResult:
        watcher = AttemptWatcher(budget, _MAX_GUESSED_ELEMENTS, self._packages)
        torch.default_generator.manual_seed(seed)
        try:
            with warnings.catch_warnings(record=True) as caught, torch.set_grad_enabled(grad):
                warnings.simplefilter("always")
                with watcher, limited_memory():
                    args, kwargs = make_inputs(specs, self.namespace, model)
                for index, tensor in enumerate(tensors_in((args, kwargs))):
                    watcher.mark(tensor, frozenset([index]))
                    if grad and tensor.is_floating_point() and tensor.layout == torch.strided:
                        tensor.add_(torch.zeros((), requires_grad=True))  # a non-leaf, as inside a network
                with watcher.watching():
                    output = model(*args, **kwargs)
        except FarEnough:
            return TrialResult(True, len(watcher.reached))
        except (Exception, SystemExit, OverBudget) as error:
            return _failure(True, error, watcher)
        flaws = watcher.flaws | _output_flaws(output, grad=grad)
        if any("target size" in str(warning.message) for warning in caught):
            flaws.add("broadcast")
        if 0 in _sizes_of_parameters(model):
            flaws.add("empty")
        return TrialResult(True, len(watcher.reached), flaws=flaws, data_dependent=watcher.data_dependent)


def _sizes_of_parameters(model: nn.Module) -> list[int]:
    return [parameter.numel() for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]


def _is_in_place_error(error: BaseException | None) -> bool:
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _IN_PLACE_ERRORS)


def _output_flaws(output: Any, *, grad: bool) -> set[str]:
    if output is None:
        return {"no output"}
    flaws = set()
    tensors = list(tensors_in(output))
    if grad and tensors and not any(tensor.requires_grad for tensor in tensors):
        flaws.add("no gradient")
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            continue
        if tensor.is_floating_point() and not tensor.detach().float().isfinite().all():
            flaws.add("not finite")
        if tensor.numel() == 0:
            flaws.add("empty")
    return flaws


def _failure(built: bool, error: BaseException, watcher: AttemptWatcher) -> TrialResult:
    if isinstance(error, SpecError) and error.__cause__:
        error = error.__cause__
    frames = list(traceback.walk_tb(error.__traceback__))
    lines = [(frame.f_code, line) for frame, line in reversed(frames) if watcher.is_own(frame.f_code)]
    compared = []
    if lines:
        code, line = lines[0]
        for raising in read(code).raising.get(line, ()):  # reaching a `raise` is no step forward
            watcher.reached.discard((code, raising))
        compared = compared_sizes(*frames[-1])
    traceback.clear_frames(error.__traceback__)  # or every failed attempt would keep its tensors alive
    progress = len(watcher.reached)
    return TrialResult(built, progress, error, watcher.failed, lines, watcher.flattened, compared=compared)
