"""Calls a model as a training loop would: several times, on fresh inputs, each with a backward pass."""

from __future__ import annotations

import copy
import dataclasses
import functools
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.programs import Entry
from depinplace.runtime import inputs
from depinplace.runtime.autograd import engine, modes
from depinplace.runtime.autograd.tensors import storage_key
from depinplace.runtime.inputs import guessing
from depinplace.runtime.programs import importing

if TYPE_CHECKING:
    from depinplace.runtime.reference.recorder import Recorder
    from depinplace.runtime.session import Session

CALLS = 3  # faults in state and in TorchScript start at the second call


def guess(session: Session, entry: Entry) -> inputs.Recipe:
    module = importing.import_target(entry.path, session.plan.roots)
    target = importing.find_entry(module, entry.name, entry.path)
    training = False if entry.eval else None
    roots = session.plan.roots
    recipe = guessing.guess(target, vars(module), entry.init, entry.inputs, training=training, roots=roots)
    if recipe.is_from_project:
        session.outcome.notes.append(f"{entry.name}: {recipe.origin}.")
    return recipe


def run(session: Session, entry: Entry) -> None:
    plan, observer = session.plan, session.observer
    assert observer is not None
    module = importing.import_target(entry.path, plan.roots)
    namespace = vars(module)
    model = _build(importing.find_entry(module, entry.name, entry.path), namespace, entry, plan.seed)
    if entry.known_good:
        model = _known_good(model, namespace, entry, session)
    if plan.device:
        model = model.to(plan.device)
    if entry.eval:
        model.eval()
    if observer.recorder:
        observer.recorder.identities.only(model)
        observer.recorder.follows_leaves = False
    session.outcome.answer = {type(part).__name__ for part in model.modules()}
    for call in range(plan.steps or CALLS):
        torch.manual_seed(plan.seed + call + 1)
        random.seed(plan.seed + call + 1)
        given = inputs.make_inputs(entry.inputs, namespace, model)
        leaves: list[torch.Tensor] = []
        as_input = functools.partial(_as_input, entry=entry, device=plan.device, leaves=leaves)
        args, kwargs = _mapped(given, as_input)
        arguments = list(_tensors((args, kwargs)))
        if observer.tracing:
            observer.tracing.writers.entry_inputs = set(map(storage_key, arguments))
        outputs = list(_tensors(model(*args, **kwargs)))
        _backward(outputs, call)
        if observer.recorder:
            _record(observer.recorder, model, outputs, arguments, leaves)
        model.zero_grad()


def _record(
    recorder: Recorder,
    model: torch.nn.Module,
    outputs: list[torch.Tensor],
    arguments: list[torch.Tensor],
    leaves: list[torch.Tensor],
) -> None:
    """The inputs too, as a caller may rely on what the model writes to them."""
    for kind, tensors in (("output", outputs), ("input", arguments)):
        for index, tensor in enumerate(tensors):
            recorder.ledger.add(kind, f"{kind} {index}", tensor)
    for index, leaf in enumerate(leaves):
        recorder.identities.assign(leaf, f"input {index}")
    recorder.add_gradients("leaf gradient", [*model.parameters(), *leaves])


def _build(target: Any, namespace: dict[str, Any], entry: Entry, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    with modes.deterministic(fill_uninitialized=True):
        model = inputs.build(target, namespace, entry.init or "")
    # Memory that was never initialised, now NaN, would differ from run to run, and a parameter of zeros
    # makes the gradients behind it zero, which proves nothing.
    generator = torch.Generator().manual_seed(seed)
    with modes.unobserved():
        for tensor in (*model.parameters(), *model.buffers()):
            if torch.nn.parameter.is_lazy(tensor) or not tensor.is_floating_point() or tensor.is_meta:
                continue
            if tensor.layout == torch.strided and _says_nothing(tensor):
                tensor.data.copy_(0.05 + 0.1 * torch.rand(tensor.shape, generator=generator, device="cpu"))
    return model


def _says_nothing(tensor: torch.Tensor) -> bool:
    if not tensor.numel():
        return False
    low, high = tensor.aminmax()
    return bool(low.isnan()) or (tensor.requires_grad and bool(low == high == 0))


def _known_good(model: torch.nn.Module, namespace: dict[str, Any], entry: Entry, session: Session) -> Any:
    path, _, name = entry.known_good.rpartition(":")
    if not path or not name.replace(".", "_").isidentifier():
        path, name = entry.known_good, entry.name
    module = importing.import_target(path, session.plan.roots)
    target = importing.find_entry(module, name, path)
    good = inputs.build(target, namespace | vars(module), entry.init or "")
    try:
        good.load_state_dict(model.state_dict())
    except RuntimeError as error:
        raise CannotCheck(
            f"--reference {entry.known_good} cannot take the entry's weights. {error}"
        ) from None
    return good


def _as_input(
    tensor: torch.Tensor, entry: Entry, device: str | None, leaves: list[torch.Tensor]
) -> torch.Tensor:
    """A float input stands for the output of an earlier layer: it needs a gradient, and is no leaf."""
    if device:
        tensor = tensor.to(device)
    if not (entry.input_grad and tensor.is_floating_point() and tensor.layout == torch.strided):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    leaves.append(tensor.detach().clone().requires_grad_())
    return leaves[-1].clone()


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        if type(value) in (dict, OrderedDict):  # another kind may not survive being copied
            value = copy.copy(value)
        dict.update(value, {key: _mapped(item, change) for key, item in dict.items(value)})
    elif type(value) in (list, tuple):
        return type(value)(_mapped(item, change) for item in value)
    return value


def _tensors(value: Any, depth: int = 8) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
        return
    if not depth:
        return
    if isinstance(value, Mapping):
        members = [value[key] for key in value]
    elif isinstance(value, list | tuple):
        members = list(value)
    elif dataclasses.is_dataclass(value):
        members = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, torch.nn.Module | type) or callable(value):
        members = []
    else:  # a distribution, a cache, a namespace
        members = list(getattr(value, "__dict__", {}).values())
    for member in members:
        yield from _tensors(member, depth - 1)


def _backward(outputs: list[torch.Tensor], call: int) -> None:
    """The weights are random because a plain sum has no gradient through softmax or a normalisation."""
    generator = torch.Generator().manual_seed(call)
    roots = [_dense(output) for output in outputs if output.requires_grad]
    weights = [torch.randn(root.shape, generator=generator, device="cpu").to(root) for root in roots]
    if roots:
        engine.backward(roots, weights)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_sparse:
        return tensor.to_dense()
    if tensor.is_nested:
        return tensor.values()
    return tensor
