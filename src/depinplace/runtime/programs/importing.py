"""Imports a file as its project would, and finds the entry in it."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import inspect
import operator
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from depinplace.protocol.errors import CannotCheck
from depinplace.runtime.inputs.signatures import is_module_class

_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+(\.+)", re.MULTILINE)


def import_target(target: str, roots: Sequence[str]) -> ModuleType:
    """`target` is a file or a dotted name, and `roots` are the folders of the project."""
    here = Path.cwd()
    if not Path(target).is_file():
        _extend_path([here, here / "src", *map(Path, roots)])
        return importlib.import_module(target)
    path = Path(target).resolve()
    top = _top_folder(path)
    in_project = [folder for folder in path.parents if any(map(folder.is_relative_to, roots))]
    # A package's own folder comes last, so that its files do not hide top-level modules.
    _extend_path([top, here, *in_project[1:], here / "src"], last=[path.parent])
    parts = path.with_suffix("").relative_to(top).parts
    name = ".".join(parts).removesuffix(".__init__")
    has_dotted_name = path.suffix == ".py" and "." not in "".join(parts)
    if has_dotted_name and not _is_taken(name, path):
        return importlib.import_module(name)
    return _import_by_location(path)


def _import_by_location(path: Path) -> ModuleType:
    name = path.stem
    if name in sys.modules:
        name = f"_{name}"
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _extend_path(first: Sequence[Path], last: Sequence[Path] = ()) -> None:
    sys.path[:] = dict.fromkeys(map(str, [*first, *sys.path, *last]))


def _top_folder(path: Path) -> Path:
    """The folder from which the file's dotted name starts. Packages need no `__init__.py`."""
    levels = max(map(len, _RELATIVE_IMPORT.findall(path.read_bytes())), default=0)
    top = path.parents[min(levels, len(path.parents) - 1)]
    while (top / "__init__.py").is_file() and top != top.parent:
        top = top.parent
    return top


def _is_taken(name: str, path: Path) -> bool:
    """Whether the name already stands for a module from elsewhere, as `random` does."""
    imported = sys.modules.get(name.partition(".")[0])
    if imported is None:
        return False
    file = getattr(imported, "__file__", None)
    return not (file and path.is_relative_to(Path(file).parent))


def module_classes(module: ModuleType) -> list[str]:
    """The module classes that a file defines and that can be called."""
    names = []
    for name, value in vars(module).items():
        if not is_module_class(value) or (value.__module__, value.__name__) != (module.__name__, name):
            continue
        if value.forward is not torch.nn.Module.forward and not inspect.isabstract(value):
            names.append(name)
    return names


def find_entry(module: ModuleType, name: str, path: str) -> Any:
    with suppress(AttributeError):
        if callable(entry := operator.attrgetter(name)(module)):
            return entry
    message = f"{path} has no module class, factory or instance named {name!r}."
    candidates = _possible_entries(module)
    if not candidates:
        raise CannotCheck(f"{message} It defines none.")
    if close := difflib.get_close_matches(name, candidates, n=1):
        message += f" Did you mean --entry {close[0]}?"
    raise CannotCheck(f"{message} Candidates: {', '.join(candidates)}.")


def _possible_entries(module: ModuleType) -> list[str]:
    instances, factories = [], []
    for name, value in vars(module).items():
        if name.startswith("_"):
            continue
        if isinstance(value, torch.nn.Module):
            instances.append(name)
        elif inspect.isfunction(value) and value.__module__ == module.__name__:
            factories.append(name)
    return [*module_classes(module), *instances, *factories]
