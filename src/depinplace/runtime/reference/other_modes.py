"""Calls modules again once the program has ended: in eval mode, and in bfloat16.

A run that trains never sees the layer that returns its input in eval mode, or the sum that an out-of-place edit
promotes to float32. So the reference run keeps the arguments of the first call of each module class. At its end
it calls the modules that a fault lies in once more, in each mode. What worked then is part of the reference, and
an edited run makes the same calls, with the same arguments, at its own end.
"""

from __future__ import annotations

import io
import random
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from typing import Any

import torch

from depinplace.runtime.autograd import modes, state
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import Sites
from depinplace.runtime.reference import keys, values
from depinplace.runtime.reference.arguments import Arguments, results_in
from depinplace.runtime.reference.ledger import Ledger
from depinplace_codemods.facts.faults import Fault

EVAL, BFLOAT16 = "in eval mode", "in bfloat16"
_MOST_BYTES = 32 << 20  # of all the arguments that are kept
_MOST_OUTERMOST = 4  # instances of one class
_MOST_CALLS = 8
# Both are processor time, so that a busy machine compares as much as an idle one.
_SECONDS = 5.0  # after which no further call is chosen
_SLOW_SECONDS = 0.5  # bfloat16 can take a CPU fifty times as long as float32


@dataclass(frozen=True)
class ModuleCall:
    module: int  # its number
    title: str
    arguments: Arguments
    compares_inputs: bool
    modes: tuple[str, ...] = ()  # in which it worked


@dataclass
class _FirstCall:
    module: torch.nn.Module
    arguments: Arguments
    compares_inputs: bool = False


class FirstCalls:
    """For the reference run."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._calls: list[_FirstCall] = []
        self._classes: dict[type, int] = {}  # how many calls of each have been looked at
        self._outermost: set[int] = set()
        self._thread = threading.local()
        self._room = _MOST_BYTES

    def recording(self) -> AbstractContextManager[None]:
        return wrapped(torch.nn.Module, "__call__", self._call)

    def _call(self, original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_nested = getattr(self._thread, "inside", False)
        if is_nested and type(module) in self._classes:
            return original(module, *args, **kwargs)
        call = self._keep(module, is_nested, args, kwargs)
        inputs = results_in((args, kwargs)) if call else []
        counts = list(map(values.write_count, inputs))
        self._thread.inside = True
        try:
            result = original(module, *args, **kwargs)
        finally:
            self._thread.inside = is_nested
        if call and not is_nested:
            # A nested module's write shows in the module around it, and one that training makes shows in the run.
            call.compares_inputs = counts == list(map(values.write_count, inputs))
        return result

    def _keep(self, module: torch.nn.Module, is_nested: bool, args: Any, kwargs: Any) -> _FirstCall | None:
        """Keeps the call if the user wrote the module's class, or if it is an outermost `Sequential`."""
        kind = type(module)
        count = self._classes.setdefault(kind, 0)
        if count >= _MOST_OUTERMOST or id(module) in self._outermost:
            return None
        if not self._methods(kind):
            if not isinstance(module, torch.nn.Sequential):
                self._classes[kind] = _MOST_OUTERMOST  # no other instance needs a look
                return None
            if is_nested:
                return None
        self._classes[kind] += 1
        self._outermost.add(id(module))
        arguments = Arguments.copy_of(args, kwargs, self._room)
        if arguments is None:
            return None
        self._room -= arguments.size
        self._calls.append(_FirstCall(module, arguments))
        return self._calls[-1]

    def _methods(self, kind: type) -> set[tuple[str, str]]:
        """The file, and the name with the first line, of each method that the user wrote."""
        found = set()
        for base in kind.__mro__:
            for method in vars(base).values():
                while hasattr(method, "__wrapped__"):
                    method = method.__wrapped__
                code = getattr(method, "__code__", None)
                if code and code.co_name != "__init__" and (unit := self._sites.units[code.co_filename]):
                    found.add((unit.path, f"{code.co_name}:{code.co_firstlineno}"))
        return found

    def around(self, faults: Sequence[Fault], modules: Sequence[torch.nn.Module]) -> list[ModuleCall]:
        """The calls of the modules that a repair may edit."""
        functions = set()
        for fault in faults:
            for frame in (*fault.written, *fault.saved):
                functions.add((frame.site.unit.path, frame.site.function))
        numbers = {id(module): number for number, module in enumerate(modules)}
        found = []
        for call in self._calls:
            is_involved = self._methods(type(call.module)) & functions or _has_in_place_layer(call.module)
            if faults and is_involved and id(call.module) in numbers:
                title = type(call.module).__name__
                found.append(
                    ModuleCall(numbers[id(call.module)], title, call.arguments, call.compares_inputs)
                )
        return found[:_MOST_CALLS]


def _has_in_place_layer(module: torch.nn.Module) -> bool:
    return any(vars(layer).get("inplace") is True for layer in state.children(module).values())


def record(ledger: Ledger, calls: Iterable[ModuleCall], modules: Sequence[torch.nn.Module]) -> None:
    """Tries each call, and makes those that work a part of the reference."""
    deadline = time.thread_time() + _SECONDS
    for call in calls:
        if time.thread_time() > deadline:
            break
        for arguments in call.arguments.smallest_first():
            attempt = replace(call, arguments=arguments)
            if working := _working_modes(ledger, attempt, modules[call.module]):
                ledger.index.calls.append(replace(attempt, modes=working))
                break


def _working_modes(ledger: Ledger, call: ModuleCall, module: torch.nn.Module) -> tuple[str, ...]:
    working: list[str] = []
    for mode in (EVAL, BFLOAT16):
        started = time.thread_time()
        try:
            results = _call_again(module, call, mode)
        except Exception:  # the program as written does not work in this mode, so a repair need not
            break
        _add(ledger, call, mode, results)
        working.append(mode)
        if time.thread_time() - started > _SLOW_SECONDS:
            break
    return tuple(working)


def repeat(ledger: Ledger, modules: Sequence[torch.nn.Module]) -> None:
    """For an edited run."""
    for call in ledger.index.calls:
        for mode in call.modes:
            try:
                results = _call_again(modules[call.module], call, mode)
            except Exception as error:
                problem = f"{type(error).__name__}: {error}".splitlines()[0]
                ledger.add(keys.OTHER_MODE, f"{call.title} {mode}", f"raising {problem}")
            else:
                _add(ledger, call, mode, results)


def _add(ledger: Ledger, call: ModuleCall, mode: str, results: dict[str, torch.Tensor]) -> None:
    ledger.add(keys.OTHER_MODE, f"{call.title} {mode}", "working")
    for name, tensor in results.items():
        ledger.add(keys.OTHER_MODE, f"{name} of {call.title} {mode}", tensor)


def _call_again(module: torch.nn.Module, call: ModuleCall, mode: str) -> dict[str, torch.Tensor]:
    with _apart_from_the_run(), _in_eval_mode(module), _converted(module, mode):
        args, kwargs = call.arguments.fresh(torch.bfloat16 if mode == BFLOAT16 else None)
        inputs = results_in((args, kwargs)) if call.compares_inputs else []
        outputs = results_in(module(*args, **kwargs))
    results = {f"output {index}": tensor for index, tensor in enumerate(outputs)}
    results.update((f"input {index}", tensor) for index, tensor in enumerate(inputs))
    return results


@contextmanager
def _apart_from_the_run() -> Iterator[None]:
    torch.manual_seed(0)
    random.seed(0)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(0)
    unheard = io.StringIO()
    with (
        modes.without_kernels(),
        state.inference(),
        redirect_stdout(unheard),
        redirect_stderr(unheard),
    ):
        yield


@contextmanager
def _in_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    was_training = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        yield
    finally:
        for part, training in was_training:
            part.training = training


@contextmanager
def _converted(module: torch.nn.Module, mode: str) -> Iterator[None]:
    """As `module.bfloat16()`, which cannot be undone."""
    originals = []
    try:
        if mode == BFLOAT16:
            for tensor in (*module.parameters(), *module.buffers()):
                if tensor.is_floating_point():
                    originals.append((tensor, tensor.detach()))
                    state.set_values(tensor, tensor.detach().bfloat16())
        yield
    finally:
        for tensor, original in reversed(originals):
            state.set_values(tensor, original)
