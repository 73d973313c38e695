"""The sentences that say what a fault is, in the names that the user's code has for things."""

from __future__ import annotations

import re

from depinplace.findings import Place
from depinplace.report.kinds import public_name
from depinplace_codemods.facts.faults import PIECE_MAKERS, Fault, Kind, Stack

_SECOND_TIME = '"Trying to backward through the graph a second time"'


def tensor_name(fault: Fault) -> str:
    """A parameter's full name, or else the plainest name that holds the tensor where it is saved or written."""
    if fault.details.tensor:
        return fault.details.tensor
    if fault.kind in (Kind.FREED, Kind.UNTRACED):
        return ""
    return _plainest_holder(fault.written) or _plainest_holder(fault.saved)


def _plainest_holder(stack: Stack) -> str:
    holders = stack[0].holders if stack else None
    tensors = [name for name in holders or () if not name.endswith("[]")]
    return min(sorted(tensors), key=len, default="")


def message(
    fault: Fault, error: float | None, written_name: str, filled_at: Place | None, made_at: Place | None
) -> str:
    """`written_name` is what the line that writes calls the tensor.

    `filled_at` adds to the container that keeps a graph, and `made_at` makes an inference tensor.
    """
    name = fault.details.tensor or written_name or tensor_name(fault)
    sentences = [_what_happens(fault, name, error)]
    if fault.kind is Kind.OVERWRITTEN and fault.details.is_disjoint:
        sentences.append(
            "The saved slice keeps its values. But all slices of a tensor share one version counter, so PyTorch "
            "cannot tell, and raises."
        )
    if fault.kind is Kind.INFERENCE_SAVED and made_at:
        sentences.append(f"The tensor comes from {_line(made_at)}.")
    if fault.only_on_gpu:
        sentences.append(
            f"This fails only on a GPU: there {fault.saver} saves the tensor, and the CPU's does not."
        )
    if fault.details.container and fault.kind in (Kind.STALE, Kind.FREED):
        sentences.append(_about_container(fault.details.container, filled_at))
    return " ".join(sentences)


def _what_happens(fault: Fault, name: str, error: float | None) -> str:
    writer = _writer(fault)
    match fault.kind:
        case Kind.OVERWRITTEN if fault.details.is_disjoint:
            return f"{writer} goes to another part of the tensor from which {_saver(fault)} saved a slice."
        case Kind.OVERWRITTEN:
            return f"{writer} overwrites {_saved(fault, name)}."
        case Kind.SILENT:
            return (
                f"{writer} changes {_saved(fault, name)}. PyTorch raises nothing, and today's gradients are "
                f"{_how_wrong(error)}."
            )
        case Kind.ORDER:
            return _too_early(fault, name)
        case Kind.STALE:
            return _stale(fault)
        case Kind.FREED:
            return _freed(fault)
        case Kind.INFERENCE_SAVED:
            return (
                f"{_tensor(fault, name, 'A')} was made under torch.inference_mode(), and {_saver(fault)} has to "
                "save it for backward, which PyTorch refuses. The reference saves a normal copy."
            )
        case Kind.UNTRACED:
            return (
                "This backward pass fails inside torch.func or a graph from torch.compile, where the write could "
                f"not be traced. PyTorch says: {fault.tensor}"
            )
    target, reference = _refused(fault, name)
    if not fault.bridged:
        reference = "There are no reference gradients past it, only forward values."
    return f"{writer} {target} {reference}"


def _refused(fault: Fault, name: str) -> tuple[str, str]:
    """What a write that PyTorch refuses goes to, and what it is taken to mean."""
    named = f"`{name}`, " if name else ""
    as_copy = "The reference is a write to a differentiable copy."
    match fault.kind:
        case Kind.LEAF:
            return (
                f"goes to {named}a leaf that requires grad or a view of one, which PyTorch refuses.",
                as_copy,
            )
        case Kind.PARAMETER:
            target = f"goes to {named}a parameter, outside torch.no_grad(), which PyTorch refuses."
            return target, "The reference is the same write under no_grad."
        case Kind.EXPANDED:
            return f"goes to {named}an expanded tensor, whose elements share memory.", as_copy
        case Kind.INFERENCE_WRITE:
            target = (
                f"goes to {named}a tensor made under torch.inference_mode(), which is read-only outside it."
            )
            return target, "The reference is the same write to a normal tensor."
    if fault.saver in PIECE_MAKERS:  # the write may go to a piece, or to the tensor that was split
        target = (
            f"changes {named or 'a tensor, '}and with it a view made by {fault.saver}, which PyTorch refuses."
        )
        return target, "The reference is a write through ordinary views of the same elements."
    maker = fault.saver or "split, unbind, a custom Function or a no_grad block"
    return f"changes {named}a view made by {maker}, which PyTorch refuses.", as_copy


def _writer(fault: Fault) -> str:
    write = fault.write
    if write is None:
        return "A write that was not seen"
    if fault.details.writing_layer:
        return f"The in-place layer {fault.details.writing_layer}"
    if write.layer:
        return f"The in-place {write.layer.name}"
    return f"This write ({write.operation})"


def _saver(fault: Fault) -> str:
    """The layer and the operation, unless the layer's name says both, as "`body[1]` (Sigmoid)" does."""
    layer, operation = fault.details.saving_layer, public_name(fault.saver)
    if not layer:
        return operation or "an operation"
    if operation.replace("_", "") in layer.lower():
        return layer
    return f"{operation} in {layer}"


def _tensor(fault: Fault, name: str, article: str = "a") -> str:
    return f"`{name}` ({fault.tensor})" if name else f"{article} tensor ({fault.tensor})"


def _saved(fault: Fault, name: str) -> str:
    if fault.is_gradient:
        return f"the gradient ({fault.tensor}) that {fault.saver} was given, which other branches share"
    if fault.kind is Kind.SILENT and not fault.bridged:
        return "what a checkpointed function reads, so that it computes another result in backward"
    return f"{_tensor(fault, name)}, which {_saver(fault)} saved for backward"


def _how_wrong(error: float | None) -> str:
    if not error:
        return "wrong"
    if error >= 9.9:
        return f"off by up to {error:.2g} times their size"
    return f"off by up to {error * 100:.3g}% of their size"


def _backward(fault: Fault, otherwise: str) -> str:
    loss = fault.details.loss
    return f"the backward pass of `{loss}`" if loss else otherwise


def _too_early(fault: Fault, name: str) -> str:
    network = fault.details.network
    stepped = f"`{network}` is stepped too early" if network else "This update comes too early"
    needs = _backward(fault, "a later backward pass")
    return f"{stepped}: {needs} still needs the old value of {_saved(fault, name)}."


def _stale(fault: Fault) -> str:
    changed = "whose weights have changed"
    if fault.details.tensor:
        changed = f"which needs the old `{fault.details.tensor}`"
    if fault.graph_was_freed:
        return (
            f"The next backward pass goes through the graph from before this step, which the last pass has freed: "
            f"{_SECOND_TIME}. `retain_graph=True` would only lead to the in-place error, as this step changes "
            f"the weights in that graph.{_carried(fault)}"
        )
    return f"The next backward pass goes through the graph from before this step, {changed}.{_carried(fault)}"


def _carried(fault: Fault) -> str:
    names = dict.fromkeys(f"`{carrier.name}`" for carrier in fault.carriers)
    return f" That graph is carried by {', '.join(names)}." if names else ""


def _freed(fault: Fault) -> str:
    if fault.write is None or fault.backward is None:
        return f"This backward pass goes through a graph that an earlier one has freed: {_SECOND_TIME}."
    is_same_line = fault.written[:1] == fault.backward.stack[:1]
    later = "its next run" if is_same_line else _backward(fault, "a later pass")
    return (
        f"This backward pass frees a graph that {later} goes through again: {_SECOND_TIME}.{_carried(fault)} "
        "The reference keeps the graph."
    )


def _about_container(container: str, filled_at: Place | None) -> str:
    kept = f"`{container}` keeps tensors with their graphs"
    if filled_at is not None:
        kept += f", from `{_abridged(filled_at)}` at {_line(filled_at)}"
    return (
        f"{kept}. If each is meant to train once, empty `{container}` after the backward pass. Otherwise store "
        "them with `.detach()`, and what computed them is no longer trained through them; or store the inputs, "
        "and compute them again for each backward pass."
    )


def _abridged(addition: Place) -> str:
    """`memory.append(...)`, or `cache[key] = ...`."""
    code = addition.source.split("\n")[0][addition.column - 1 :]
    start = re.match(r"[^(=]*[(=]?", code)
    assert start is not None
    return f"{start[0]}...)" if start[0].endswith("(") else f"{start[0]} ..."


def _line(place: Place) -> str:
    return str(place).rpartition(":")[0]
