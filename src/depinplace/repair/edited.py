"""Applies edits in memory, and places the faults of an edited program in the original source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from depinplace.sources.documents import Documents
from depinplace_codemods.edits import Change, Edit
from depinplace_codemods.facts.faults import Backward, Fault, Stack, Write
from depinplace_codemods.facts.places import Line, Site, Unit
from depinplace_codemods.facts.training import Names
from depinplace_codemods.source.text import Edited


def apply(documents: Documents, edits: Sequence[Edit]) -> dict[Unit, Edited]:
    changes: dict[Unit, list[Change]] = defaultdict(list)
    for edit in edits:
        for change in edit.changes:
            changes[change.unit].append(change)
    return {unit: Edited(documents.text(unit), its_changes) for unit, its_changes in changes.items()}


def contents(documents: Documents, edits: Sequence[Edit]) -> dict[str, bytes]:
    return documents.edited({unit: edited.text for unit, edited in apply(documents, edits).items()})


def in_original(fault: Fault, edited: Mapping[Unit, Edited]) -> Fault:
    original = _Original(edited)
    return replace(
        fault,
        write=fault.write and original.write(fault.write),
        saved=original.stack(fault.saved),
        origin=original.stack(fault.origin),
        backward=fault.backward and original.backward(fault.backward),
    )


class _Original:
    def __init__(self, edited: Mapping[Unit, Edited]) -> None:
        self._edited = edited

    def site(self, site: Site) -> Site:
        if site.unit not in self._edited:
            return site
        return self._edited[site.unit].original_site(site)

    def stack(self, frames: Stack) -> Stack:
        return tuple(replace(frame, site=self.site(frame.site)) for frame in frames)

    def write(self, write: Write) -> Write:
        layer = write.layer
        if layer is not None:
            others = tuple(tuple(map(self.site, built)) for built in layer.others)
            layer = replace(layer, built=tuple(map(self.site, layer.built)), others=others)
        return replace(write, stack=self.stack(write.stack), layer=layer)

    def backward(self, backward: Backward) -> Backward:
        training = replace(
            backward.training,
            names=tuple(map(self._names, backward.training.names)),
            lines_stepped=self._lines(backward.training.lines_stepped),
            lines_built=self._lines(backward.training.lines_built),
        )
        return Backward(self.stack(backward.stack), training)

    def _names(self, names: Names) -> Names:
        placed = dict(names)
        for path, named in names.items():
            if named.built_at:
                placed[path] = named._replace(built_at=self.site(named.built_at))
        return placed

    def _lines(self, lines: Iterable[Line]) -> frozenset[Line]:
        return frozenset((unit, self.site(Site(unit, line, line)).line) for unit, line in lines)
