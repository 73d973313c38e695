"""Runs programs without any part of depinplace.

Cloning on pack gives backward the values that forward saw, and so the gradients of a program as written.
A program is the text of one script, or a dict from file names to texts whose script is `train.py`.
"""

import contextlib
import functools
import importlib.util
import inspect
import io
import sys
import warnings
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

SCRIPT = "train.py"


def cloning_on_pack():
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved)


class _Importer:
    """Serves a program's files from memory, so that no stale module or bytecode outlives an edit."""

    def __init__(self, files):
        self._files = files

    def find_spec(self, name, path=None, target=None):
        if f"{name}.py" in self._files:
            return importlib.util.spec_from_loader(name, self)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        name = f"{module.__name__}.py"
        exec(_compiled(self._files[name], f"<{name}>"), vars(module))


@functools.lru_cache(64)
def _compiled(text, name):
    return compile(text, name, "exec")


def execute(program, args=(), as_written=False, script=SCRIPT):
    """Runs the program with a fixed seed, and returns the variables of its script."""
    files = {SCRIPT: program} if isinstance(program, str) else program
    namespace = {"__name__": "__main__"}
    torch.default_generator.manual_seed(0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", [script, *args]))
        stack.enter_context(mock.patch.object(sys, "meta_path", [_Importer(files), *sys.meta_path]))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if as_written:
            stack.enter_context(cloning_on_pack())
        for name in files:
            stack.callback(sys.modules.pop, name.removesuffix(".py"), None)
        exec(_compiled(files[script], "<program>"), namespace)
    return namespace


def observe(program, as_written=False, args=(), script=SCRIPT):
    """Each parameter's gradients at each step, the final state of modules and of `w`, and `result`."""
    steps = {}

    def record(optimizer, args, kwargs):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                gradient = None if parameter.grad is None else parameter.grad.clone()
                steps.setdefault(id(parameter), []).append(gradient)

    with register_optimizer_step_pre_hook(record):
        namespace = execute(program, args, as_written, script)
    seen = {"result": namespace.get("result")}
    for name, module in _modules_in(namespace):
        seen[name] = module.state_dict()
        for key, parameter in module.named_parameters():
            seen[f"{name}.{key}"] = steps.get(id(parameter)) if steps else parameter.grad
    if "w" in namespace:
        seen["w"] = namespace["w"].detach()
        seen["w.grad"] = namespace["w"].grad
    return seen


def _modules_in(variables, depth=3):
    """Also those in lists, dicts and objects, as in `agents[0].actor`."""
    for name, value in variables.items():
        if isinstance(value, torch.nn.Module):
            yield str(name), value
        elif depth and name != "__builtins__":
            for path, module in _modules_in(_parts_of(value), depth - 1):
                yield f"{name}.{path}", module


def _parts_of(value):
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    is_code = inspect.ismodule(value) or inspect.isclass(value)
    return {} if is_code else getattr(value, "__dict__", {})


def attempt(program, as_written=False, args=(), script=SCRIPT):
    """What `observe` sees, or None if the program raises."""
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        return observe(program, as_written, args, script)
    return None


def difference(actual, expected, tolerance=1e-4, name=""):
    """Words for the first difference, or "". The tolerance is relative to a tensor's largest element."""
    if isinstance(expected, float):
        actual, expected = torch.tensor(actual), torch.tensor(expected)
    if type(actual) is not type(expected):
        return f"{name} is a {type(actual).__name__}, and was a {type(expected).__name__}"
    if isinstance(expected, torch.Tensor):
        return _tensor_difference(actual.detach(), expected.detach(), tolerance, name)
    if isinstance(expected, list | tuple):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    if not isinstance(expected, dict):
        return "" if actual == expected else f"{name} is {actual}, and was {expected}"
    if actual.keys() != expected.keys():
        return f"{name} holds {list(actual)}, and held {list(expected)}"
    for key in expected:
        if found := difference(actual[key], expected[key], tolerance, f"{name}[{key}]" if name else key):
            return found
    return ""


def _tensor_difference(actual, expected, tolerance, name):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{name} is {actual.dtype}{list(actual.shape)}, and was {expected.dtype}{list(expected.shape)}"
    actual, expected = actual.double(), expected.double()
    # A gradient whose terms cancel is rounding noise, so the scale has a floor.
    scale = max(expected.nan_to_num().abs().max().item(), 0.05)
    if torch.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True):
        return ""
    return f"{name} differs by {(actual - expected).abs().max() / scale:.1e} of its size"


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def assert_same_program(repaired, original):
    """The repaired program, on plain PyTorch, gives the numbers of the original as written."""
    assert_close(observe(repaired), observe(original, as_written=True))


def assert_same_on_another_path(repaired, original, args):
    """A path that was not traced may have faults of its own, so both programs run as written."""
    assert_close(observe(repaired, True, args), observe(original, True, args))
