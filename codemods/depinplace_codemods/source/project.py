"""All the sources of a project, whether the run loaded them or not, and what the run found in them.

Parsing is slow, so each text is read once into an index of its words, and only the sources that mention a
name are parsed for it.
"""

from __future__ import annotations

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import libcst as cst

from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.layers import BuiltLayers
from depinplace_codemods.facts.places import Site, Unit
from depinplace_codemods.source.spelling import Source

_RECURSION = 20_000
_WORD = re.compile(r"\w+")
_STAR_IMPORT = re.compile(r"import\s*\*")
# A project's own `utils/torch.py` or `nets/math.py` is not what `import torch` finds.
_ALWAYS_INSTALLED = {"torch", "numpy", *sys.stdlib_module_names}


@contextmanager
def deep_recursion() -> Iterator[None]:
    """To libcst, a string of 400 joined pieces is a tree of 400 levels."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


class Project:
    def __init__(self, read: Callable[[Unit], str]) -> None:
        self._read = read
        self._sources: dict[Unit, Source] = {}
        self._source_of: dict[cst.CSTNode, Source] = {}
        self._units_with: dict[str, list[Unit]] = defaultdict(list)
        self._modules_named: dict[str, list[Unit]] = defaultdict(list)
        self.units: set[Unit] = set()
        self.answers: dict[Any, Any] = {}  # see `tree.remembered`
        self.unparsed: set[Unit] = set()
        self.failures: list[str] = []  # of rules that met code which they were not made for
        self.is_complete = True  # False if the project has sources that could not be listed or read
        self.loaded: Collection[Unit] = ()  # all that the program imported or ran
        self.layers = BuiltLayers()
        self.faults: Sequence[Fault] = ()

    def add(self, unit: Unit) -> None:
        if unit in self.units:
            return
        self.units.add(unit)
        self.answers.clear()
        for word in set(_WORD.findall(self._read(unit))):
            self._units_with[word].append(unit)
        self._modules_named[_module_path(unit).name].append(unit)

    def __getitem__(self, unit: Unit) -> Source:
        if unit not in self._sources:
            try:
                with deep_recursion():
                    source = Source(unit, self._read(unit))
            except (cst.ParserSyntaxError, cst.CSTValidationError, RecursionError):
                source = Source(unit, "")  # no rule finds a node in it
                self.unparsed.add(unit)
            self._sources[unit] = source
            self._source_of.update(dict.fromkeys([source.module, *source.parents], source))
        return self._sources[unit]

    def source_of(self, node: cst.CSTNode) -> Source:
        return self._source_of[node]

    def parent(self, node: cst.CSTNode) -> cst.CSTNode | None:
        return self._source_of[node].parent(node)

    def site_of(self, node: cst.CSTNode) -> Site | None:
        source = self._source_of.get(node)
        return None if source is None or node is source.module else source.site_of(node)

    def units_with(self, word: str) -> list[Unit]:
        return self._units_with.get(word, [])

    def mentioning(self, word: str, pattern: str = "") -> list[Source]:
        """The sources that hold a word, and in which the regular expression matches."""
        return [self[unit] for unit in self.units_matching(word, pattern)]

    def loaded_with(self, word: str, pattern: str = "") -> list[Source]:
        """As `mentioning`, among the sources that the program imported or ran."""
        return [self[unit] for unit in self.units_matching(word, pattern) if unit in self.loaded]

    def may_import(self, home: Unit, word: str) -> list[Source]:
        """The other sources that hold a word, and may get it from `home`: at once, or through each other."""
        reached = {home}
        pending = [home]
        holders = set(self.units_with(word))
        while pending:
            for unit in self._naming_module(pending.pop()):
                if unit not in reached and (unit in holders or _STAR_IMPORT.search(self._read(unit))):
                    reached.add(unit)
                    pending.append(unit)
        return [self[unit] for unit in self.units_with(word) if unit in reached and unit != home]

    def _naming_module(self, unit: Unit) -> list[Unit]:
        """Within a package, `from . import name` does not spell the package. Nor does a cell spell its notebook."""
        module = _module_path(unit)
        found = list(self.units_with(module.name))
        if unit.cell is not None:
            found += [other for other in self.units if other.path == unit.path]
        elif PurePath(unit.path).stem == "__init__":
            found += [other for other in self.units if other.path.startswith(f"{module}{os.sep}")]
        return found

    def names_module(self, unit: Unit, module: Unit) -> bool:
        return unit == module or unit in self._naming_module(module)

    def units_matching(self, word: str, pattern: str) -> list[Unit]:
        """As `mentioning`, without parsing anything."""
        if (word, pattern) not in self.answers:
            search = re.compile(pattern).search
            self.answers[word, pattern] = [unit for unit in self.units_with(word) if search(self._read(unit))]
        return list(self.answers[word, pattern])

    def has_text(self, word: str, pattern: str) -> bool:
        return bool(self.units_matching(word, pattern))

    def can_read_all(self, word: str) -> bool:
        return self.is_complete and self.unparsed.isdisjoint(self.units_with(word))

    def other_cells(self, unit: Unit, word: str) -> list[Source]:
        """The cells of a notebook share their global names."""
        return [self[other] for other in self.units_with(word) if other.path == unit.path and other != unit]

    def modules(self, name: str, importer: Unit) -> list[Source]:
        """The sources that a module's name may mean in an import. None of them, if it is installed."""
        parts = tuple(name.lstrip(".").split(".")) if name.strip(".") else ()
        folders = list(PurePath(importer.path).parents)
        dots = len(name) - len(name.lstrip("."))
        if dots:
            wanted = folders[min(dots, len(folders)) - 1].joinpath(*parts)
            return [self[unit] for unit in self._modules_named[wanted.name] if _module_path(unit) == wanted]
        if not parts or parts[0] in _ALWAYS_INSTALLED:
            return []
        units = [
            unit
            for unit in self._modules_named[parts[-1]]
            if _module_path(unit).parts[-len(parts) :] == parts
        ]
        for folder in folders:
            if nearest := [unit for unit in units if _module_path(unit) == folder.joinpath(*parts)]:
                return [self[unit] for unit in nearest]
        return [self[unit] for unit in units]


def _module_path(unit: Unit) -> PurePath:
    path = PurePath(unit.path)
    return path.parent if path.stem == "__init__" else path.with_suffix("")
