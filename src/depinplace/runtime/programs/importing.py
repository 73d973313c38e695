"""Imports a file as its project would, and finds the entry in it."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import inspect
import operator
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from depinplace.protocol.errors import CannotCheck


def import_target(target: str, roots: Sequence[str]) -> ModuleType:
    here = Path.cwd()
    if not Path(target).is_file():
        _extend_path([here, here / "src", *map(Path, roots)])
        return importlib.import_module(target)
    path = Path(target).resolve()
    top = _top_folder(path)
    parts = path.with_suffix("").relative_to(top).parts
    name = ".".join(parts).removesuffix(".__init__")
    above = [folder for folder in path.parents if any(folder.is_relative_to(root) for root in roots)]
    # A package's own folder comes last, so that its files do not hide top-level modules.
    _extend_path([top, here, *above[1:], here / "src"], last=path.parent)
    if not any("." in part for part in parts) and path.suffix == ".py" and _leads_to(name, path):
        return importlib.import_module(name)
    name = f"_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _extend_path(first: list[Path], last: Path | None = None) -> None:
    sys.path[:] = dict.fromkeys([*map(str, first), *sys.path, *([str(last)] if last else [])])


def _top_folder(path: Path) -> Path:
    """The folder from which the file's dotted name starts. Packages need no `__init__.py`."""
    lines = (line.split() for line in path.read_bytes().splitlines())
    modules = [words[1] for words in lines if words[:1] == [b"from"] and len(words) > 1]
    levels = max((len(module) - len(module.lstrip(b".")) for module in modules), default=0)
    top = path.parents[min(levels, len(path.parents) - 1)]
    while (top / "__init__.py").is_file() and top != top.parent:
        top = top.parent
    return top


def _leads_to(name: str, path: Path) -> bool:
    first = sys.modules.get(name.partition(".")[0])
    return first is None or path.is_relative_to(
        Path(getattr(first, "__file__", None) or path / "none").parent
    )


def module_classes(module: ModuleType) -> list[str]:
    """The module classes that a file defines and that can be called."""
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, type)
        and issubclass(value, torch.nn.Module)
        and (value.__module__, value.__name__) == (module.__name__, name)
        and value.forward is not torch.nn.Module.forward
        and not inspect.isabstract(value)
    ]


def find_entry(module: ModuleType, name: str, path: str) -> Any:
    try:
        entry = operator.attrgetter(name)(module)
    except AttributeError:
        entry = None
    if callable(entry):
        return entry
    own = {key: value for key, value in vars(module).items() if not key.startswith("_")}
    factories = [k for k, v in own.items() if inspect.isfunction(v) and v.__module__ == module.__name__]
    instances = [key for key, value in own.items() if isinstance(value, torch.nn.Module)]
    candidates = [*module_classes(module), *instances, *factories]
    close = difflib.get_close_matches(name, candidates, n=1)
    raise CannotCheck(
        f"{path} has no module class, factory or instance named {name!r}. "
        + (f"Did you mean --entry {close[0]}? " if close else "")
        + (f"Candidates: {', '.join(candidates)}." if candidates else "It defines none.")
    )
