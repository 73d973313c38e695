"""Where tensors are kept for backward: the stack of saved-tensor hooks, checkpoints and custom Functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from depinplace.runtime.autograd import private
from depinplace.runtime.autograd.private import Around
from depinplace.runtime.python.patches import replaced

_PUSH = "_C._autograd._push_saved_tensors_default_hooks"
_POP = "_C._autograd._pop_saved_tensors_default_hooks"
_CHECKPOINT = "utils.checkpoint._checkpoint_without_reentrant_generator"

push_hooks = private.fetch(_PUSH)
pop_hooks = private.fetch(_POP)
_around_push = private.patcher(_PUSH)
_around_pop = private.patcher(_POP)
_around_disable = private.patcher("_C._autograd._saved_tensors_hooks_disable")
_around_enable = private.patcher("_C._autograd._saved_tensors_hooks_enable")

# Newer versions hand a checkpoint's keyword arguments on as one dict.
_TAKES_DICT = private.optional(f"{_CHECKPOINT}_impl") is not None
_around_checkpoint = private.patcher(f"{_CHECKPOINT}_impl" if _TAKES_DICT else _CHECKPOINT)
_FIRST_FORWARD = private.fetch("utils.checkpoint._checkpoint_hook").__name__
_RECOMPUTATION = private.fetch("utils.checkpoint._recomputation_hook").__name__


def around_hook_stack(push: Around, pop: Around, disable: Around, enable: Around) -> ExitStack:
    stack = ExitStack()
    stack.enter_context(_around_push(push))
    stack.enter_context(_around_pop(pop))
    stack.enter_context(_around_disable(disable))
    stack.enter_context(_around_enable(enable))
    return stack


def is_checkpoint_hook(pack: Callable[..., Any]) -> bool:
    """Whether a pack hook is that of a non-reentrant checkpoint's first forward pass."""
    return getattr(pack, "__qualname__", "").startswith(_FIRST_FORWARD)


def is_recomputation_hook(pack: Callable[..., Any]) -> bool:
    return getattr(pack, "__qualname__", "").startswith(_RECOMPUTATION)


def on_checkpoint(note: Callable[[Any, dict[str, Any]], None]) -> AbstractContextManager[None]:
    """Tells the function and the keyword arguments of each non-reentrant checkpoint as it is entered."""

    def around(generator: Any, /, *args: Any, **kwargs: Any) -> Any:
        note(args[0], args[2] if _TAKES_DICT else kwargs)
        return generator(*args, **kwargs)

    return _around_checkpoint(around)


def around_functions(around: Around) -> AbstractContextManager[None]:
    """Calls of a custom Function's `apply(...)` become `around(apply, function, ...)`."""
    descriptor = inspect.getattr_static(torch.autograd.Function, "apply")  # written in Python, or in C

    def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
        return around(descriptor.__get__(None, function), function, *args, **kwargs)

    return replaced(torch.autograd.Function, "apply", classmethod(apply))


context_class: Callable[[type], type] = private.getter("autograd.Function._backward_cls")
