"""Builds a model and calls it once, and records what happened."""

import copy
import math
import time
import traceback
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import nn

from depinplace.runtime.inputs.guess.candidate import Shape
from depinplace.runtime.inputs.guess.checks import compared_sizes
from depinplace.runtime.inputs.guess.memory import limited_memory
from depinplace.runtime.inputs.guess.reading import functions_of, read
from depinplace.runtime.inputs.guess.watcher import (
    Operation,
    OverBudget,
    Watcher,
    installed_package,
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


@dataclass
class Outcome:
    built: bool
    progress: int = 0
    error: BaseException | None = None
    operation: Operation | None = None
    lines: Sequence[tuple[CodeType, int]] = ()
    """The model's own lines in the traceback, innermost first."""
    flattened: Shape = ()
    flaws: set[str] = field(default_factory=set)
    """Reasons to look further although the call returned."""
    data_dependent: bool = False
    compared: Sequence[tuple[Shape, Shape]] = ()
    """The sizes or shapes that a check in the model's own code found unequal."""
    unlucky: "Outcome | None" = None
    """How it failed on other random values."""

    @property
    def message(self) -> str:
        text = str(self.error)
        # TorchScript puts a listing of the source before the error.
        return text.rsplit("Error: ", 1)[-1] if "TorchScript" in text else text[:1000]


class Trials:
    """Runs attempts on one entry until `deadline`."""

    def __init__(
        self, entry: Any, namespace: Mapping[str, Any], training: bool | None, deadline: float
    ) -> None:
        self.entry = entry
        self.namespace = namespace
        self.training = training
        self.deadline = deadline
        functions = functions_of(type(entry) if isinstance(entry, nn.Module) else entry)
        self._packages = frozenset(["", *(installed_package(code.co_filename) for code in functions)])
        self._kept: tuple[str, nn.Module] | None = None

    @property
    def time_left(self) -> float:
        return self.deadline - time.monotonic()

    def _watcher(self) -> Watcher:
        return Watcher(self.deadline, _MAX_GUESSED_ELEMENTS, self._packages)

    def construct(self, init: str, *, guessed: bool) -> nn.Module | Outcome:
        """A model that no failed call has left state in, unless it is too large to make again."""
        if self._kept and self._kept[0] == init:
            return self._kept[1]
        self._kept = None
        start = time.monotonic()
        for grad in (True, False):
            # A model that the user asked for is as large as it is; only a size that we can change is refused.
            watcher = self._watcher() if guessed else Watcher(math.inf, math.inf, self._packages)
            torch.default_generator.manual_seed(0)
            try:
                with torch.set_grad_enabled(grad), watcher.watching():
                    model: nn.Module = build(self.entry, self.namespace, init)
                    if self.training is not None:
                        model.train(self.training)
                break
            except (Exception, SystemExit, OverBudget) as error:
                if isinstance(error, SpecError) and not (guessed and error.__cause__):
                    raise
                if not (grad and _is_in_place_error(error)):
                    return _failure(False, error, watcher)
        if sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p)) > _REBUILD_BELOW:
            self._kept = init, model
            if not guessed:  # built only this once, however long it takes
                self.deadline += time.monotonic() - start
        elif isinstance(self.entry, nn.Module):
            with suppress(Exception):  # it may hold a non-leaf tensor or a lock
                return copy.deepcopy(model)
        return model

    def call(self, model: nn.Module, specs: Sequence[str], *, guessed: bool = True) -> Outcome:
        if not guessed:
            make_inputs(specs, self.namespace, model)  # a typing mistake is a SpecError, not a failed guess
        outcome = self._past_faults(model, specs, seed=0)
        # A float that is cast to an index, say, is in range only by luck.
        doubtful = guessed and outcome.data_dependent and self._kept is None
        others = (self._past_faults(model, specs, seed) for seed in range(1, 9) if doubtful)
        outcome.unlucky = next((other for other in others if other.error), None)
        if outcome.unlucky:
            outcome.flaws.add("lucky")
        return outcome

    def call_offered(self, model: nn.Module, specs: Sequence[str]) -> Outcome:
        """Leaves time for a search, in case these inputs are too large for this machine."""
        deadline, self.deadline = self.deadline, self.deadline - self.time_left / 3
        try:
            return self._past_faults(model, specs, seed=0)
        finally:
            self.deadline = deadline

    def _past_faults(self, model: nn.Module, specs: Sequence[str], seed: int) -> Outcome:
        outcome = self._call(model, specs, seed, grad=True)
        if outcome.error is None:
            return outcome
        faulty = _is_in_place_error(outcome.error)
        if not (faulty or "that requires grad" in outcome.message):
            return outcome
        # The fault is what the user came for, and says nothing against the shapes.
        outcome = self._call(model, specs, seed, grad=False)
        needs_grad = faulty and "require grad" in outcome.message
        if outcome.error and (needs_grad or _is_in_place_error(outcome.error)):
            return Outcome(True, outcome.progress)
        return outcome

    def _call(self, model: nn.Module, specs: Sequence[str], seed: int, *, grad: bool) -> Outcome:
        watcher = self._watcher()
        torch.default_generator.manual_seed(seed)
        try:
            with (
                warnings.catch_warnings(record=True, action="always") as caught,
                torch.set_grad_enabled(grad),
            ):
                with watcher, limited_memory():
                    inputs = make_inputs(specs, self.namespace, model)
                for index, tensor in enumerate(tensors_in(inputs)):
                    watcher.mark(tensor, frozenset([index]))
                    if grad and tensor.is_floating_point() and tensor.layout == torch.strided:
                        tensor.add_(torch.zeros((), requires_grad=True))  # a non-leaf, as inside a network
                with watcher.watching():
                    output = model(*inputs[0], **inputs[1])
        except (Exception, SystemExit, OverBudget) as error:
            return _failure(True, error, watcher)
        flaws = watcher.flaws | _output_flaws(output)
        if any("target size" in str(warning.message) for warning in caught):
            flaws.add("broadcast")
        if any(not nn.parameter.is_lazy(p) and p.numel() == 0 for p in model.parameters()):
            flaws.add("empty")
        if grad and (outputs := list(tensors_in(output))) and not any(t.requires_grad for t in outputs):
            flaws.add("no gradient")
        return Outcome(True, len(watcher.reached), flaws=flaws, data_dependent=watcher.data_dependent)


def _is_in_place_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _IN_PLACE_ERRORS)


def _output_flaws(output: Any) -> set[str]:
    if output is None:
        return {"no output"}
    dense = [t for t in tensors_in(output) if t.layout == torch.strided and not (t.is_nested or t.is_meta)]
    flaws = set()
    if any(t.is_floating_point() and not t.detach().float().isfinite().all() for t in dense):
        flaws.add("not finite")
    if any(t.numel() == 0 for t in dense):
        flaws.add("empty")
    return flaws


def _failure(built: bool, error: BaseException, watcher: Watcher) -> Outcome:
    if isinstance(error, SpecError) and error.__cause__:
        error = error.__cause__
    frames = list(traceback.walk_tb(error.__traceback__))
    lines = [(f.f_code, line) for f, line in reversed(frames) if watcher.is_own(f.f_code)]
    for code, line in lines[:1]:  # reaching a `raise` is no step forward
        watcher.reached -= {(code, other) for other in read(code).raising.get(line, ())}
    compared = [pair for frame, line in frames[-1:] if lines for pair in compared_sizes(frame, line)]
    traceback.clear_frames(error.__traceback__)  # or every failed attempt would keep its tensors alive
    return Outcome(
        built, len(watcher.reached), error, watcher.failed, lines, watcher.flattened, compared=compared
    )
