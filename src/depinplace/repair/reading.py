"""Gives the rules the whole project: the files that ran, and those that could."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from depinplace.diagnosis.subject import Subject
from depinplace.protocol.errors import CannotCheck
from depinplace.sources import listing, roots
from depinplace.sources.documents import MOST_SOURCE_BYTES, Documents
from depinplace_codemods.facts.places import Unit
from depinplace_codemods.source.project import Project

_IMPORTED = re.compile(r"(?:\bfrom|\bimport|import_module\()[ .'\"]+(\w+)")


class ProjectReader:
    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        self._project = Project(self._text)

    def parse_open_documents(self) -> None:
        """The targets' own files are sure to be needed, and can be parsed while torch is starting."""
        for document in list(self._documents.values()):
            for unit in document.units:
                self._project[unit]

    def project_of(self, subjects: Sequence[Subject]) -> Project:
        project = self._project
        found = listing.sources_below(root for subject in subjects for root in subject.target.plan.roots)
        project.is_complete = found.is_complete
        files = {path for subject in subjects for path in subject.files}
        loaded = self._units(files)
        for unit in (*loaded, *self._without_other_projects(self._units(found.paths), files)):
            project.add(unit)
        project.loaded = set(loaded)
        for subject in subjects:
            for outcome in subject.outcomes:
                project.layers.update(outcome.trace.layers)
        return project

    def _without_other_projects(self, units: list[Unit], loaded: Collection[str]) -> list[Unit]:
        """A repository may hold several projects. The others count if one of their files imports from ours."""
        own = roots.own_project(loaded)
        if own is None:
            return units
        inside = {unit for unit in units if Path(unit.path).is_relative_to(own)}
        modules = {own.name}
        for unit in inside:
            modules.update(Path(unit.path).with_suffix("").relative_to(own).parts)
        for unit in units:
            if unit not in inside and not modules.isdisjoint(_IMPORTED.findall(self._text(unit))):
                return units
        return [unit for unit in units if unit in inside]

    def _text(self, unit: Unit) -> str:
        try:
            return self._documents.text(unit)
        except CannotCheck:
            return ""

    def _units(self, paths: Iterable[str]) -> list[Unit]:
        units: list[Unit] = []
        for path in sorted(set(paths)):
            try:
                units += self._documents[path].units
            except CannotCheck:
                # Python cannot run a file that is missing or does not decode. It can run one that is too large.
                if os.path.isfile(path) and os.path.getsize(path) > MOST_SOURCE_BYTES:
                    self._project.is_complete = False
        return units
