"""What a program asks of `torch.cuda`, `torch.mps` and `torch.accelerator`: devices, memory, streams, generators.

Every answer is a constant, so that runs repeat.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from depinplace.runtime.python.patches import replaced
from depinplace.runtime.redirection.placement import HOST, Placement

_MEMORY = 16 << 30
_PROPERTIES = SimpleNamespace(
    name="CPU in place of a GPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1
)
_DO_NOTHING = (
    *("init", "synchronize", "empty_cache", "ipc_collect", "set_stream", "set_per_process_memory_fraction"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_rng_state", "set_rng_state_all", "manual_seed"),
)
_COUNT_NOTHING = (
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved", "memory_cached"),
    *("max_memory_cached", "memory_usage", "utilization"),
    *("current_allocated_memory", "driver_allocated_memory"),
)


def _answering(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


class Event:
    """The CPU has done its work by the time a call returns."""

    __init__ = record = wait = synchronize = _answering(None)
    query = _answering(True)
    elapsed_time = _answering(1.0)  # programs divide by it


class Stream(nullcontext[Any]):
    wait_event = wait_stream = synchronize = _answering(None)
    query = _answering(True)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


def redirected(placement: Placement) -> ExitStack:
    stack = ExitStack()
    for modules in _modules_by_device():
        # No object may stand for two of torch's: Dynamo has a rule for each, by identity, and refuses a clash.
        answers = _constant_answers() | _current_device(placement)
        for module in modules:
            for name in answers.keys() & vars(module).keys():
                stack.enter_context(replaced(module, name, answers[name]))
    stack.enter_context(replaced(torch.cuda, "default_generators", (torch.default_generator,)))
    stack.enter_context(replaced(torch.nn.parallel, "data_parallel", _on_one_device))
    for name in ("range_push", "range_pop", "mark"):
        stack.enter_context(replaced(torch.cuda.nvtx, name, _answering(0)))
    stack.enter_context(replaced(torch.cuda.nvtx, "range", _empty_context("range")))
    stack.enter_context(replaced(torch, "Generator", _generator_class(placement)))
    return stack


def _modules_by_device() -> list[tuple[ModuleType, ...]]:
    """`torch.cuda` takes most of its names from its submodules, and programs use both."""
    cuda = torch.cuda
    groups: list[tuple[ModuleType, ...]] = [(cuda, cuda.memory, cuda.streams, cuda.random), (torch.mps,)]
    if hasattr(torch, "accelerator"):  # since torch 2.6
        groups.append((torch.accelerator,))
    return groups


def _on_one_device(
    module: torch.nn.Module,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    """For `data_parallel`. The class `DataParallel` does this by itself where there is no GPU."""
    if not isinstance(inputs, tuple):
        inputs = (inputs,)
    return module(*inputs, **(module_kwargs or {}))


def _constant_answers() -> dict[str, Any]:
    answers: dict[str, Any] = {
        "Event": Event,
        "Stream": Stream,
        "current_stream": _answering(Stream()),
        "default_stream": _answering(Stream()),
        "is_current_stream_capturing": _answering(False),
        "is_bf16_supported": _answering(True),
        "get_device_name": _answering(_PROPERTIES.name),
        "get_device_capability": _answering((_PROPERTIES.major, _PROPERTIES.minor)),
        "get_device_properties": _answering(_PROPERTIES),
        "mem_get_info": _answering((_MEMORY, _MEMORY)),
        "get_memory_info": _answering((_MEMORY, _MEMORY)),
        "recommended_max_memory": _answering(_MEMORY),
        "memory_summary": _answering(""),
        "memory_stats": _answering(defaultdict(int)),
        "initial_seed": lambda: torch.initial_seed(),
        "get_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
    }
    for name in _DO_NOTHING:
        answers[name] = _answering(None)
    for name in _COUNT_NOTHING:
        answers[name] = _answering(0)
    for name in ("stream", "device", "device_of", "device_index"):
        answers[name] = _empty_context(name)
    return answers


def _empty_context(name: str) -> type:
    """A class, because torch asks `isinstance(value, torch.cuda.device)`."""
    return type(name, (Stream,), {})


def _current_device(placement: Placement) -> dict[str, Any]:
    def set_device(device: Any) -> None:
        gpu = placement.named_by(device)
        if gpu is not None and gpu is not HOST:
            placement.current_index = gpu.index

    def current_device() -> int:
        return placement.current_index

    return {
        "set_device": set_device,
        "set_device_index": set_device,
        "current_device": current_device,
        "current_device_index": current_device,
    }


def _generator_class(placement: Placement) -> type:
    real = torch.Generator

    class MakesCpuGenerators(type):
        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            return real(HOST if placement.named_by(device) else device)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    return MakesCpuGenerators("Generator", (), {"__module__": "torch"})
