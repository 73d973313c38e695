"""The one way to a private name of torch.

The files of this folder fetch what they need as they are imported, before the user's program starts. So the
start-up check is the set of names in use, and a torch that lacks one gets a message that says which.
Names are dotted paths below `torch`, such as `_C._current_autograd_node`.
"""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch

from depinplace.protocol.errors import CannotCheck
from depinplace.runtime.python.patches import wrapped

Around = Callable[..., Any]


def optional(name: str) -> Any:
    """None where this torch lacks the name. The caller has a way without it."""
    found: Any = torch
    for part in name.split("."):
        found = _member(found, part)
        if found is None:
            break
    return found


def fetch(name: str) -> Any:
    found = optional(name)
    if found is None:
        raise CannotCheck(
            f"torch {torch.__version__} lacks torch.{name}, which depinplace needs. "
            "Use one of the torch versions listed in docs/versions.md."
        )
    return found


def getter(name: str) -> Callable[[Any], Any]:
    """For an attribute of instances: `getter("Tensor._version")(tensor)` is `tensor._version`."""
    fetch(name)
    return operator.attrgetter(name.rpartition(".")[2])


def method(name: str) -> Callable[[Any], Any]:
    """For a method without arguments: `method("Tensor._use_count")(tensor)` is `tensor._use_count()`."""
    fetch(name)
    return operator.methodcaller(name.rpartition(".")[2])


def patcher(name: str) -> Callable[[Around], AbstractContextManager[None]]:
    """`with patcher(name)(around)` turns the calls of a private function into `around(original, ...)`."""
    fetch(name)
    owner, _, attribute = name.rpartition(".")
    return functools.partial(wrapped, fetch(owner) if owner else torch, attribute)


def _member(owner: Any, name: str) -> Any:
    found = getattr(owner, name, None)
    if found is not None or not isinstance(owner, ModuleType):
        return found
    try:
        return importlib.import_module(f"{owner.__name__}.{name}")
    except ImportError:
        return None
