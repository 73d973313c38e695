"""Turns edits into the repairs of a report: one for each line at fault, with its own diff."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from depinplace.diagnosis.explanation import line_of, write_site
from depinplace.findings import Repair, Replacement
from depinplace.repair import edited
from depinplace.repair.search import Progress
from depinplace.sources import diffs
from depinplace.sources.documents import Documents, display
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault

_MOST_LINES_NAMED = 3


def edits_by_line(progress: Progress) -> dict[Hashable, list[Edit]]:
    """For the lines that are repaired in full."""
    unrepaired = set(map(line_of, progress.remaining))
    edits: dict[Hashable, list[Edit]] = defaultdict(list)
    for edit, faults in progress.edits.items():
        for line in dict.fromkeys(map(line_of, faults)):
            if line not in unrepaired:
                edits[line].append(edit)
    return dict(edits)


def repairs(documents: Documents, progress: Progress, status: str) -> dict[Hashable, Repair]:
    described = {}
    for line, edits in edits_by_line(progress).items():
        others = [fault for edit in edits for fault in progress.edits[edit] if line_of(fault) != line]
        described[line] = repair(documents, edits, status, _shared_with(others))
    return described


def repair(documents: Documents, edits: Sequence[Edit], status: str, remark: str = "") -> Repair:
    diff = ""
    replacements: list[Replacement] = []
    for path, data in edited.contents(documents, edits).items():
        document = documents[path]
        diff += diffs.unified(display(path), document.data, data)
        replacements += diffs.replacements(display(path), document.data, data, document.encoding)
    is_safe = all(edit.safe for edit in edits)
    return Repair(
        rule=edits[0].rule,
        description=_joined("; ", (edit.description for edit in edits)),
        safe=is_safe,
        status=status,
        diff=diff,
        replacements=tuple(replacements),
        note=_joined(" ", (*(edit.note for edit in edits), remark)),
        holds=_joined("; ", (edit.holds for edit in edits)) if is_safe else "",
    )


def _joined(separator: str, texts: Iterable[str]) -> str:
    return separator.join(dict.fromkeys(filter(None, texts)))


def _shared_with(others: Iterable[Fault]) -> str:
    places = list(dict.fromkeys(filter(None, map(_place, others))))
    if len(places) > _MOST_LINES_NAMED:
        return f"The same edit repairs {len(places)} other lines."
    if places:
        return f"The same edit repairs {', '.join(places)}."
    return ""


def _place(fault: Fault) -> str:
    site = write_site(fault)
    if site is None:
        return ""
    cell = "" if site.unit.cell is None else f":cell {site.unit.cell}"
    return f"{display(site.unit.path)}{cell}:{site.line}"
