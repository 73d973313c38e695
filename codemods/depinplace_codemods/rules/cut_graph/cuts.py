"""One part of an edit that cuts a graph, and the spelling of a detach."""

from __future__ import annotations

from typing import NamedTuple

from depinplace_codemods.edits import Change
from depinplace_codemods.facts.training import CarriedTensor, Form
from depinplace_codemods.source.project import Project

_DETACHED = {
    Form.TENSOR: "{0}.detach()",
    Form.TUPLE: "tuple(t.detach() for t in {0})",
    Form.LIST: "[t.detach() for t in {0}]",
    Form.LIST_OF_TUPLES: "[tuple(t.detach() for t in pair) for pair in {0}]",
    Form.DICT: "{{k: t.detach() for k, t in {0}.items()}}",
}


class Cut(NamedTuple):
    changes: tuple[Change, ...]
    description: str
    detached: CarriedTensor | None = None
    keeps_first_step: bool = False
    keeps_first_loss: bool = True


def can_detach(carrier: CarriedTensor) -> bool:
    return carrier.form in _DETACHED


def detaching(project: Project, carrier: CarriedTensor, name: str) -> str:
    """The statement that detaches a carrier, where it goes by this name."""
    if carrier.form in (Form.TENSOR, Form.TUPLE) and _has_both_kinds_of_state(project):
        pair, single = _DETACHED[Form.TUPLE].format(name), _DETACHED[Form.TENSOR].format(name)
        return f"{name} = {pair} if isinstance({name}, tuple) else {single}"
    return f"{name} = {_DETACHED[carrier.form].format(name)}"


def _has_both_kinds_of_state(project: Project) -> bool:
    """An LSTM's state is a pair, and a GRU's is one tensor. An option often chooses between the two."""

    def names_layer(*layers: str) -> bool:
        return any(project.loaded_with(layer, rf"""[.'"]{layer}\b""") for layer in layers)

    return names_layer("LSTM", "LSTMCell") and names_layer("GRU", "GRUCell", "RNN", "RNNCell")
