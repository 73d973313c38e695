"""The private torch API that the runtime needs, apart from the dispatcher kernels."""

from __future__ import annotations

import inspect
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint

from depinplace.protocol.errors import CannotCheck
from depinplace.runtime.python.patches import replaced, wrapped

KEY_NAME = "TESTING_ONLY_GenericWrapper"  # a spare dispatch key above autograd
NO_STORAGE = 0  # stands for the storage of all sparse and other opaque tensors

_REQUIRED = (
    "_C._IncludeDispatchKeyGuard",
    "_C._ExcludeDispatchKeyGuard",
    "_C._DisableTorchDispatch",
    "_C.DisableTorchFunction",
    "_C._autograd._push_saved_tensors_default_hooks",
    "_C._autograd._pop_saved_tensors_default_hooks",
    "_C._autograd._saved_tensors_hooks_disable",
    "_C._autograd._saved_tensors_hooks_enable",
    "_C._autograd._get_sequence_nr",
    "_C._current_autograd_node",
    "_C._dispatch_get_all_op_names",
    "_C._dispatch_has_kernel_for_dispatch_key",
    "_C._dispatch_tls_set_dispatch_key_excluded",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._jit_get_all_schemas",
    "_C._parse_dispatch_key",
    "_C._profiler.gather_traceback",
    "_C._profiler.symbolize_tracebacks",
    "_C._set_deterministic_algorithms",
    "_C._storage_Use_Count",
    "Tensor._use_count",
    "autograd._engine_run_backward",
    "library.Library.fallback",
    "utils.checkpoint._checkpoint_without_reentrant_generator",
    "utils.hooks.BackwardHook.setup_output_hook",
)


def require() -> None:
    missing = []
    for name in _REQUIRED:
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            missing.append(f"torch.{name}")
    if missing:
        raise CannotCheck(
            f"torch {torch.__version__} lacks {', '.join(missing)}, which tracing needs. "
            "Use one of the torch versions listed in docs/limits.md."
        )


require()
_C: Any = torch._C
KEY = _C._parse_dispatch_key(KEY_NAME)
KEY_SET = _C.DispatchKeySet(KEY)
include_key = _C._IncludeDispatchKeyGuard
exclude_keys = _C._ExcludeDispatchKeyGuard
no_torch_function = _C.DisableTorchFunction
push_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_hooks = _C._autograd._pop_saved_tensors_default_hooks
set_data = _C.TensorBase.data.__set__
current_node = _C._current_autograd_node
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
is_transformed: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor


def set_excluded(excluded: bool) -> None:
    _C._dispatch_tls_set_dispatch_key_excluded(KEY, excluded)


def storage_key(tensor: torch.Tensor) -> int:
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError):
        return NO_STORAGE


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def is_newest(tensor: torch.Tensor) -> bool:
    """Whether the tensor is the result of the operation that is running."""
    node = None if tensor._is_view() else tensor.grad_fn  # asking a view can rebuild its history
    return node is not None and sequence_number(node) == next_sequence_number() - 1


def has_other_owners(gradient: Any) -> bool:
    """For the argument of a Python backward. The engine and Python account for three references."""
    return bool(gradient._use_count() + _C._storage_Use_Count(gradient.untyped_storage()._cdata) > 3)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


@contextmanager
def unobserved() -> Iterator[None]:
    """Our own arithmetic: hidden from autograd, autocast, the tracer and the user's modes."""
    with (
        exclude_keys(KEY_SET),
        no_torch_function(),
        _C._DisableTorchDispatch(),
        _C._DisableAutocast(),
        _C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield


def script_frames() -> list[dict[str, Any]]:
    """The TorchScript frames that are running, innermost first."""
    captured = _C._profiler.gather_traceback(python=False, script=True, cpp=False)
    return list(_C._profiler.symbolize_tracebacks([captured])[0])


@contextmanager
def deterministic(fill_uninitialized: bool) -> Iterator[None]:
    """The public switch imports Inductor, which takes seconds."""
    was = _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()
    was_filling = _C._get_deterministic_fill_uninitialized_memory()
    _C._set_deterministic_algorithms(True, warn_only=True)
    _C._set_deterministic_fill_uninitialized_memory(fill_uninitialized)
    try:
        yield
    finally:
        _C._set_deterministic_algorithms(was[0], warn_only=was[1])
        _C._set_deterministic_fill_uninitialized_memory(was_filling)


def around_engine(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Every `backward` and `autograd.grad` passes through here."""
    return wrapped(torch.autograd, "_engine_run_backward", around)


def backward(roots: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> None:
    """`torch.autograd.backward` imports sympy to check the shapes of `grads`, which takes most of a second."""
    run = vars(torch.autograd)["_engine_run_backward"]
    run(tuple(roots), tuple(grads), False, False, (), allow_unreachable=True, accumulate_grad=True)


def run_engine(roots: Any, root_grads: Any, leaves: Any) -> tuple[torch.Tensor | None, ...]:
    """`autograd.grad`, past our own wrappers, keeping the graph."""
    engine: Any = torch.autograd.Variable._execution_engine
    return tuple(
        engine.run_backward(
            roots, root_grads, True, False, leaves, allow_unreachable=True, accumulate_grad=False
        )
    )


def around_hook_stack(
    push: Callable[..., Any], pop: Callable[..., Any], disable: Callable[..., Any], enable: Callable[..., Any]
) -> ExitStack:
    stack = ExitStack()
    stack.enter_context(wrapped(_C._autograd, "_push_saved_tensors_default_hooks", push))
    stack.enter_context(wrapped(_C._autograd, "_pop_saved_tensors_default_hooks", pop))
    stack.enter_context(wrapped(_C._autograd, "_saved_tensors_hooks_disable", disable))
    stack.enter_context(wrapped(_C._autograd, "_saved_tensors_hooks_enable", enable))
    return stack


def on_checkpoint(note: Callable[[Any, dict[str, Any]], None]) -> AbstractContextManager[None]:
    """Tells the function and the keyword arguments of each non-reentrant checkpoint as it is entered."""
    name = "_checkpoint_without_reentrant_generator"
    takes_dict = hasattr(torch.utils.checkpoint, f"{name}_impl")

    def around(generator: Any, /, *args: Any, **kwargs: Any) -> Any:
        note(args[0], args[2] if takes_dict else kwargs)
        return generator(*args, **kwargs)

    return wrapped(torch.utils.checkpoint, f"{name}_impl" if takes_dict else name, around)


def around_functions(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Calls of a custom Function's `apply(...)` become `around(apply, function, ...)`."""
    descriptor = inspect.getattr_static(torch.autograd.Function, "apply")  # written in Python, or in C

    def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
        return around(descriptor.__get__(None, function), function, *args, **kwargs)

    return replaced(torch.autograd.Function, "apply", classmethod(apply))


def around_recurrent_cells(around: Callable[..., Any]) -> ExitStack:
    stack = ExitStack()
    for name in ("gru_cell", "lstm_cell", "gru", "lstm"):
        stack.enter_context(wrapped(torch._VF, name, around))
    return stack


def force_eager() -> None:
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:
        from torch._dynamo import config

        config.disable = True


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are out of plain reach: inside a torch.func transform, or a wrapper subclass."""
    return is_transformed(tensor) or _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)


def grad_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """`.grad` without the warning for a leaf that is playing its own copy."""
    with warnings.catch_warnings(action="ignore") if tensor.grad_fn else nullcontext():
        return tensor.grad
