"""Runs programs without any part of depinplace.

Cloning on pack gives backward the values that forward saw, and so the gradients of a program as written.
A program is the text of one script, or a dict from file names to texts whose script is `train.py`.
"""

import contextlib
import importlib.util
import io
import sys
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
        exec(compile(self._files[name], f"<{name}>", "exec"), vars(module))


def execute(program, args=(), as_written=False):
    """Runs the program with a fixed seed, and returns the variables of its script."""
    files = {SCRIPT: program} if isinstance(program, str) else program
    namespace = {"__name__": "__main__"}
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", [SCRIPT, *args]))
        stack.enter_context(mock.patch.object(sys, "meta_path", [_Importer(files), *sys.meta_path]))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if as_written:
            stack.enter_context(cloning_on_pack())
        for name in files:
            stack.callback(sys.modules.pop, name.removesuffix(".py"), None)
        exec(compile(files[SCRIPT], "<program>", "exec"), namespace)
    return namespace


def observe(program, as_written=False, args=()):
    """Each parameter's gradients at each step, the final state of modules and of `w`, and `result`."""
    steps = {}

    def record(optimizer, args, kwargs):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                gradient = None if parameter.grad is None else parameter.grad.clone()
                steps.setdefault(id(parameter), []).append(gradient)

    with register_optimizer_step_pre_hook(record):
        namespace = execute(program, args, as_written)
    seen = {"result": namespace.get("result")}
    for name, value in namespace.items():
        if isinstance(value, torch.nn.Module):
            seen[name] = value.state_dict()
            for key, parameter in value.named_parameters():
                seen[f"{name}.{key}"] = steps.get(id(parameter)) if steps else parameter.grad
    if "w" in namespace:
        seen["w"] = namespace["w"].detach()
        seen["w.grad"] = namespace["w"].grad
    return seen


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def assert_same_program(repaired, original):
    """The repaired program, on plain PyTorch, gives the numbers of the original as written."""
    assert_close(observe(repaired), observe(original, as_written=True))


def assert_same_on_another_path(repaired, original, args):
    """A path that was not traced may have faults of its own, so both programs run as written."""
    assert_close(observe(repaired, True, args), observe(original, True, args))
