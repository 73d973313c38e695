"""Walks the autograd graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from depinplace.runtime.autograd import private

Node = Any

# Each thread numbers its nodes in the order in which it makes them.
next_sequence_number: Callable[[], int] = private.fetch("_C._autograd._get_sequence_nr")
# Every node has the method, but only a newer torch declares it on the abstract `Node`.
sequence_number: Callable[[Node], int] = private.method("_C._FunctionBase._sequence_nr")

_ExpandBackward = private.fetch("_C._functions.ExpandBackward0")
_shape_before_expand = private.getter("_C._functions.ExpandBackward0._saved_self_sym_sizes")
_results_of_expand = private.optional("_C._functions.ExpandBackward0._input_metadata")  # not in an old torch


def root_nodes(roots: Iterable[torch.Tensor]) -> list[Node]:
    return [root.grad_fn for root in roots if root.grad_fn is not None]


def children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def first_child(node: Node) -> Node | None:
    return next(iter(children(node)), None)


def repeats_elements(node: Node, parent: Node | None) -> bool:
    """Whether the node is that of an `expand` whose result is larger than its operand.

    `parent` took a view of that result. An old torch tells the result's shape only there.
    """
    if not isinstance(node, _ExpandBackward):
        return False
    if _results_of_expand is None:
        shape = getattr(parent, "_saved_self_sym_sizes", ())
    else:
        shape = _results_of_expand.__get__(node)[0].shape
    return bool(math.prod(shape) > math.prod(_shape_before_expand(node)))


def reachable(starts: Iterable[Node], descend: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    seen = dict.fromkeys(starts)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if not descend(node):
            continue
        for child in children(node):
            if child not in seen:
                seen[child] = None
                pending.append(child)
    return list(seen)


def is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def is_custom(node: Node) -> bool:
    """Whether the node's backward is written in Python. DDP's sink is, and does nothing."""
    is_python = isinstance(node, torch.autograd.function.BackwardCFunction)
    return is_python and type(node).__name__ != "_DDPSinkBackward"


def leaves(nodes: Iterable[Node]) -> list[torch.Tensor]:
    return [node.variable for node in nodes if is_leaf(node)]


def leaf_ids(starts: Iterable[Node]) -> frozenset[int]:
    return frozenset(map(id, leaves(reachable(starts))))
