"""Puts into words the errors from autograd that are no kind of fault: where it was raised, and the usual cause."""

from __future__ import annotations

import re

from depinplace.sources.documents import display
from depinplace.targets.runs import Run
from depinplace_codemods.facts.places import Line, Unit

_FRAME = re.compile(r'^(?:\[rank\d+\]:)? *File "(.+?)(?::cell (\d+))?", line (\d+)', re.MULTILINE)
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?\w*Error: (.+)", re.MULTILINE)
_RAISE = re.compile(r"^(?:\[rank\d+\]:)? +(raise|assert) ", re.MULTILINE)
_IN_TORCH = re.compile(r"[/\\]torch[/\\]")
_TERMS_OF_AUTOGRAD = re.compile(r"requires?[ _]grad|grad_fn|autograd|differentia|\bleaf\b", re.IGNORECASE)
_LONGEST_QUOTE = 200

_REENTRANT = "Usually `autograd.grad` meets a reentrant checkpoint: pass `use_reentrant=False`."
# By a part of PyTorch's message.
_USUAL_CAUSES = {
    "does not require grad and does not have a grad_fn": (
        "Usually the loss was cut from the parameters by `.detach()`, `.item()`, `torch.tensor(...)`, numpy or "
        "`argmax`, was computed under `no_grad`, or comes from frozen parameters only."
    ),
    "implicitly created only for scalar outputs": (
        "Usually the loss still has one value for each sample: reduce it with `.mean()` or `.sum()`."
    ),
    "implicitly created only for real scalar outputs": (
        "Usually the loss is complex: make it real, as `.abs()` does."
    ),
    "not have been used in the graph": (
        "Usually the input that `autograd.grad` was given is a slice or a copy made after the forward pass, "
        "or a parameter that this output does not depend on."
    ),
    "One of the differentiated Tensors does not require grad": (
        "Usually `requires_grad_()` was not called on the input before the forward pass, or a parameter is frozen."
    ),
    "Can't call numpy() on Tensor that requires grad": (
        "Usually a tensor is plotted or logged: call `.detach()` first. No gradient passes through numpy."
    ),
    "only change requires_grad flags of leaf variables": (
        "Usually the flag is set on the result of an operation: use `.detach()` to cut it from its graph."
    ),
    "support the deepcopy protocol": (
        "Usually a module keeps a computed tensor as an attribute, as the old `weight_norm` does: detach it, "
        "or copy the module before its first forward pass."
    ),
    "can't optimize a non-leaf Tensor": (
        "Usually the tensor was moved or scaled after `requires_grad` was set: set it last."
    ),
    "(torch.nn.Parameter or None expected)": (
        "Usually a parameter is updated by assignment: write to it under `torch.no_grad()`, or use "
        "`torch.func.functional_call` where the update has to be differentiable."
    ),
    "Cowardly refusing to serialize non-leaf tensor": (
        "Usually a dataset or a queue hands a model's output to another process: call `.detach()` first."
    ),
    "floating point and complex dtype can require gradients": (
        "Usually the tensor was made from integers: give it a floating-point dtype."
    ),
    "out=... arguments don't support automatic differentiation": (
        "Usually `out=` is there to save memory: assign the result instead."
    ),
    "cannot resize variables that require grad": "Usually `resize_` stands for `reshape` or `view`.",
    "Mismatch in shape: grad_output": (
        "Usually the gradient that the pass starts from has another shape than its output: use `torch.ones_like`."
    ),
    "returned an invalid gradient": (
        "Usually a custom backward returns its gradients in another order or shape than forward's arguments, "
        "or a parameter's `.data` changed shape after the forward pass."
    ),
    "returned an incorrect number of gradients": (
        "Usually a custom backward lacks a `None` for an argument of forward that is no tensor."
    ),
    "returned nan values": (
        "Usually that operation took the root, logarithm or norm of zero, or divided by it: add a small constant."
    ),
    "derivative for": "Usually the operation has no derivative, or no second one: use another, or detach its input.",
    "marked with @once_differentiable": "Usually a second derivative is taken through a custom Function.",
    "Expected to have finished reduction in the prior iteration": (
        "Usually some parameters take no part in the loss: freeze them, or give DDP `find_unused_parameters=True`."
    ),
    "Expected to mark a variable ready only once": (
        "Usually a reentrant checkpoint under DDP uses a parameter twice: pass `use_reentrant=False`."
    ),
    "Recomputed values for the following tensors have different metadata": (
        "Usually a checkpointed function reads state that changed before backward, such as a cache."
    ),
    "attempting to assign a gradient of": (
        "Usually `.grad` is set by hand: give it the shape, dtype and device of its tensor."
    ),
    "Can't detach views in-place": "Usually `detach_()` is called on a slice or a reshaped tensor: use `.detach()`.",
    "implement either the backward or vjp method": "Usually a custom Function lacks its `backward`.",
    "incompatible with .grad()": _REENTRANT,
    "Checkpointing is not compatible with .grad()": _REENTRANT,
    "would mutate a captured Tensor": (
        "Usually a buffer, such as BatchNorm's statistics, is updated inside a torch.func transform: "
        "compute a new tensor, or pass the buffer as an argument."
    ),
    "vmap: inplace arithmetic": (
        "Usually a tensor from `torch.zeros` is filled inside `vmap`: make it with `x.new_zeros`."
    ),
    "leaf Variable that requires grad is being used in an in-place operation": (
        "Usually a function under a torch.func transform writes to its argument: write to a `.clone()` of it."
    ),
    "leaf variable has been moved into the graph interior": (
        "Usually a leaf that requires grad was written in place: write to a `.clone()` of it."
    ),
}
# PyTorch only warns of this, and the error comes when the None is used.
_GRAD_OF_NON_LEAF = "The .grad attribute of a Tensor that is not a leaf Tensor is being accessed"
_NO_GRAD = (
    "Usually the tensor was moved, scaled or assigned anew after `requires_grad` was set, so it is no leaf and "
    "its `.grad` is None: set the flag last, and update the tensor in place under `torch.no_grad()`."
)
_IN_TRANSFORM = (
    "Usually the function does what a torch.func transform cannot follow: it writes to a tensor that is not "
    "batched, calls `.item()`, or branches on a value."
)
_ELSEWHERE = (
    "Usually a tensor requires grad where it should not, or the other way round: "
    "look for a missing `.detach()` or `requires_grad_()`."
)
_IN_BACKWARD = (
    "The cause usually lies in the forward pass, or in a hook or a custom backward. "
    "Under `torch.autograd.detect_anomaly()`, PyTorch also shows the forward line."
)


def explained(run: Run) -> str:
    """Empty unless autograd raised the error that ended the run."""
    errors = list(_ERROR.finditer(run.output))
    if not run.status or not errors:
        return ""
    message = errors[-1][1].strip()
    before = run.output[: errors[-1].start()]
    traceback = before.rpartition("Traceback (most recent call last)")[2]
    backward = _backward_that_raised(run, message)
    cause = _known_cause(message, before)
    if not cause:
        cause = _IN_BACKWARD if backward else _likely_cause(message, traceback)
    if not cause:
        return ""
    line = backward or _last_line_of_user(run, traceback)
    quote = message.partition(". ")[0].rstrip(".")[:_LONGEST_QUOTE]
    return f'It ended in "{quote}"{_at(line)}. {cause} depinplace has no repair for this.'


def _known_cause(message: str, output: str) -> str:
    for part, cause in _USUAL_CAUSES.items():
        if part in message:
            return cause
    if "NoneType" in message and _GRAD_OF_NON_LEAF in output:
        return _NO_GRAD
    return ""


def _likely_cause(message: str, traceback: str) -> str:
    """For an error that is not in the table. One that Python code raises outside torch is its own."""
    frames = list(_FRAME.finditer(traceback))
    if not frames:
        return ""
    innermost = frames[-1]
    if _RAISE.search(traceback, innermost.end()) and not _IN_TORCH.search(innermost[1]):
        return ""
    if _TERMS_OF_AUTOGRAD.search(message):
        return _ELSEWHERE
    if "vmap" in message or "functorch" in message:
        return _IN_TRANSFORM
    return ""


def _backward_that_raised(run: Run, message: str) -> Line | None:
    for outcome in run.outcomes:
        if outcome.trace.backward_error:
            raised, site = outcome.trace.backward_error
            if raised.startswith(message):
                return site.unit, site.line
    return None


def _last_line_of_user(run: Run, traceback: str) -> Line | None:
    files = {path for outcome in run.outcomes for path in outcome.process.files}
    for path, cell, line in reversed(_FRAME.findall(traceback)):
        if cell:
            return Unit(path, int(cell)), int(line)
        if path in files:
            return Unit(path), int(line)
    return None


def _at(line: Line | None) -> str:
    if line is None:
        return ""
    unit, number = line
    if unit.cell is None:
        return f" at {display(unit.path)}:{number}"
    return f" at {display(unit.path)}:cell {unit.cell}:{number}"
