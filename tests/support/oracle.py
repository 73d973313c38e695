"""Runs scripts without any part of depinplace. Cloning on pack gives the gradients of a program as written."""

import contextlib
import difflib
import io

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


def cloning_on_pack():
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved)


def observe(source, as_written=False):
    """Each parameter's gradients at each step, the final state of modules and leaves, and `result`."""
    steps, namespace = {}, {"__name__": "__main__"}

    def record(optimizer, args, kwargs):
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            gradient = None if parameter.grad is None else parameter.grad.clone()
            steps.setdefault(id(parameter), []).append(gradient)

    torch.manual_seed(0)
    hooks = cloning_on_pack() if as_written else contextlib.nullcontext()
    with register_optimizer_step_pre_hook(record), hooks, contextlib.redirect_stdout(io.StringIO()):
        exec(compile(source, "<program>", "exec"), namespace)
    seen = {"result": namespace.get("result")}
    for name, value in namespace.items():
        if isinstance(value, torch.nn.Module):
            seen[name] = value.state_dict()
            for key, parameter in value.named_parameters():
                seen[f"{name}.{key}"] = steps.get(id(parameter)) if steps else parameter.grad
    if "w" in namespace:
        seen["w"], seen["w.grad"] = namespace["w"].detach(), namespace["w"].grad
    return seen


def assert_same_program(repaired, original):
    torch.testing.assert_close(observe(repaired), observe(original, as_written=True), rtol=1e-4, atol=1e-6)


def changed_lines(before, after):
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), n=0, lineterm="")
    return [
        line[0] + line[1:].strip()
        for line in lines
        if line[:2] not in ("--", "++", "@@") and line[1:].strip()
    ]
