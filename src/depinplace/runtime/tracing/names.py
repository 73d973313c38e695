"""Finds the names by which the user's code knows tensors and modules. It runs none of that code."""

from __future__ import annotations

import functools
import linecache
import re
from collections import deque
from collections.abc import Iterator
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from depinplace.runtime.autograd import modules
from depinplace.runtime.autograd.tensors import CONTAINERS, is_tensor, storage_key, tensors_in
from depinplace_codemods.facts.places import Site

_DOTTED = re.compile(r"(?<![\w.])[^\W\d]\w*(?:\.[^\W\d]\w*)*")
_MOST_NAMES = 3000
_MOST_ITEMS = 32
_OPAQUE = (ModuleType, type, FunctionType, MethodType, torch.Tensor, torch.optim.Optimizer, *CONTAINERS)


def attributes(value: Any) -> dict[str, Any]:
    if issubclass(type(value), _OPAQUE):
        return {}
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    if not issubclass(type(value), torch.nn.Module):
        return dict(own)
    return modules.attributes_in(own)


def visible(frame: FrameType, depth: int, with_items: bool = False) -> Iterator[tuple[str, Any]]:
    """Dotted names and their values, shortest first, down to `depth` attributes.

    `with_items` also goes into short lists and dicts, for such names as `agents[0].actor`.
    """
    used_globals = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
    names = {**used_globals, **frame.f_locals}
    pending = deque((name, value, 0) for name, value in names.items() if not is_hidden(name))
    opened = set()
    for _ in range(_MOST_NAMES):
        if not pending:
            return
        name, value, level = pending.popleft()
        yield name, value
        if level == depth or (id(value), level) in opened:
            continue
        opened.add((id(value), level))
        for key, member in attributes(value).items():
            if not is_hidden(key):
                pending.append((f"{name}.{key}", member, level + 1))
        if with_items:
            pending += ((f"{name}[{key!r}]", item, level + 1) for key, item in _objects_in(value))


def _objects_in(value: Any) -> Iterator[tuple[int | str, Any]]:
    """The items that have attributes, each with its index or key."""
    if type(value) not in (list, tuple, dict) or len(value) > _MOST_ITEMS:
        return
    items = value.items() if type(value) is dict else enumerate(value)
    for key, item in list(items):
        if type(key) in (int, str) and attributes(item):
            yield key, item


@functools.lru_cache(maxsize=_MOST_NAMES)
def is_hidden(name: Any) -> bool:
    """Names that cannot be written in source, and IPython's history."""
    if not isinstance(name, str) or not name.isidentifier():
        return True
    return bool(re.fullmatch(r"__.*|_\d*|_oh|Out|exit|quit", name))


def _holder(name: str, value: Any, key: int) -> str | None:
    """The name if its value is on the storage, and `name[]` if an item of its value is."""
    if is_tensor(value):
        return name if storage_key(value) == key else None
    if key in map(storage_key, tensors_in(value)):
        return f"{name}[]"
    return None


def holders(frame: FrameType, key: int) -> frozenset[str]:
    """All the names in a frame that hold a storage."""
    found = {_holder(name, value, key) for name, value in visible(frame, depth=1)}
    return frozenset(filter(None, found))


@functools.lru_cache(maxsize=4096)
def _mentioned(filename: str, line: int, end_line: int) -> frozenset[str]:
    return frozenset(_DOTTED.findall("".join(linecache.getlines(filename)[line - 1 : end_line])))


def holders_at(frame: FrameType, site: Site, key: int) -> frozenset[str] | None:
    """The names on a site's own lines that hold a storage. None if the lines are not to be had."""
    if not linecache.getlines(frame.f_code.co_filename):
        return None
    found, scope = set(), frame.f_locals
    # The position of a chained method call starts on its last line, and its receiver stands above.
    for dotted in _mentioned(frame.f_code.co_filename, max(site.line - 1, 1), site.end_line):
        name, *path = dotted.split(".")
        value = scope[name] if name in scope else frame.f_globals.get(name)
        for attribute in path:
            members = attributes(value)
            if attribute not in members:
                break
            name, value = f"{name}.{attribute}", members[attribute]
        found.add(_holder(name, value, key))
    return frozenset(filter(None, found))
