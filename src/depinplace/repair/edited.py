"""Applies edits in memory, and places the faults of an edited program in the original source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from depinplace.sources.documents import Documents
from depinplace_codemods.edits import Change, Edit
from depinplace_codemods.facts.faults import Fault, Stack
from depinplace_codemods.facts.places import Site, Unit
from depinplace_codemods.source.text import Edited


def apply(documents: Documents, edits: Sequence[Edit]) -> dict[Unit, Edited]:
    changes: dict[Unit, list[Change]] = defaultdict(list)
    for edit in edits:
        for change in edit.changes:
            changes[change.unit].append(change)
    return {unit: Edited(documents.text(unit), its_changes) for unit, its_changes in changes.items()}


def contents(documents: Documents, edits: Sequence[Edit]) -> dict[str, bytes]:
    return documents.edited({unit: edited.text for unit, edited in apply(documents, edits).items()})


def in_original(fault: Fault, edited: dict[Unit, Edited]) -> Fault:
    def site(new: Site) -> Site:
        return edited[new.unit].original_site(new) if new.unit in edited else new

    def stack(frames: Stack) -> Stack:
        return tuple(replace(frame, site=site(frame.site)) for frame in frames)

    write, backward = fault.write, fault.backward
    if write and (layer := write.layer):
        others = tuple(tuple(map(site, built)) for built in layer.others)
        write = replace(write, layer=replace(layer, built=tuple(map(site, layer.built)), others=others))
    return replace(
        fault,
        write=write and replace(write, stack=stack(write.stack)),
        saved=stack(fault.saved),
        backward=backward and replace(backward, stack=stack(backward.stack)),
    )
