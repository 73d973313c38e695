"""SARIF 2.1.0, for code scanning and reviewdog.

Tools apply a fix with one click, and reviewdog offers only its first replacement in the finding's own file. Half a
repair can be a program that runs and no longer trains. So a fix is given only where one replacement is all of it.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from depinplace.findings import Finding, Place, Replacement, Results
from depinplace.report import kinds, repairs, repository, wording

_HELP = (
    "Run `depinplace fix` on the same target for a repair whose values and gradients are verified. "
    "To suppress the finding, put `# depinplace: ignore` on the line."
)
_NO_FIX = "This repair cannot be applied with one click. `depinplace fix` writes all of it."
# Square brackets would start a link, and braces a placeholder.
_ESCAPES = str.maketrans({"[": "\\[", "]": "\\]", "\\": "\\\\", "{": "{{", "}": "}}"})


def render(report: Results) -> str:
    driver = {
        "name": "depinplace",
        "version": version("depinplace"),
        "rules": [_rule(kind, description) for kind, description in kinds.KINDS.items()],
    }
    all_changes: list[Replacement] = []
    for finding in report.findings:
        all_changes += _changes(finding)
    run = {
        "tool": {"driver": driver},
        "invocations": [_invocation(report)],
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding, all_changes) for finding in report.findings],
    }
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2) + "\n"


def _rule(kind: str, description: str) -> dict[str, Any]:
    return {
        "id": kind,
        "name": kind.title().replace("-", ""),
        "shortDescription": {"text": description},
        "fullDescription": {"text": description},
        "help": {"text": f"{description} {_HELP}", "markdown": f"{description}\n\n{_HELP}"},
        "defaultConfiguration": {"level": "error"},
        "properties": {"precision": "very-high", "problem.severity": "error", "tags": ["correctness"]},
    }


def _invocation(report: Results) -> dict[str, Any]:
    """A suspect is no result: code scanning would open an alert on a line that may be healthy."""
    notifications: list[dict[str, Any]] = []
    for problem in wording.problems(report):
        notifications.append({"level": "error", "message": _message(problem)})
    for suspect in report.suspects:
        notifications.append(
            {"level": "warning", "message": _message(wording.SUSPECT), "locations": [_location(suspect)]}
        )
    return {
        "executionSuccessful": report.exit_code != 2,
        "exitCode": report.exit_code,
        "toolExecutionNotifications": notifications,
    }


def _result(finding: Finding, all_changes: Sequence[Replacement]) -> dict[str, Any]:
    place = wording.main_place(finding)
    sentences = [finding.message, *repairs.all_lines(finding)]
    if place and place.cell:
        sentences.insert(0, f"Cell {place.cell}, line {place.line}:")
    fixes = []
    changes = _changes(finding)
    if finding.repair and _stands_alone(changes, all_changes):
        fixes.append(_fix(finding.repair.description, changes[0]))
    elif changes:
        sentences.append(_NO_FIX)
    message = _message(" ".join(sentences))
    related = []
    for number, (role, other) in enumerate(_related(finding).items(), 1):
        if other:
            related.append({"id": number, **_location(other), "message": _message(f"{role}.")})
            # Code scanning shows a related location only if the message links to it.
            message["text"] += f" [{role}]({number})."
    return {
        "ruleId": finding.kind,
        "ruleIndex": list(kinds.KINDS).index(finding.kind),
        "level": "note" if finding.repaired else "error",
        "message": message,
        "locations": [_location(place)],
        "relatedLocations": related,
        "fixes": fixes,
    }


def _related(finding: Finding) -> dict[str, Place | None]:
    return {
        "Saved here": finding.saved,
        "Backward runs here": finding.backward,
        "What is written is read here": finding.reader,
    }


def _changes(finding: Finding) -> tuple[Replacement, ...]:
    """Only what `fix` itself would apply is offered."""
    if finding.repair and finding.repair.status in repairs.IN_THE_DIFF:
        return finding.repair.replacements
    return ()


def _stands_alone(changes: Sequence[Replacement], all_changes: Sequence[Replacement]) -> bool:
    """A replacement that covers the lines of another repair would undo that one."""
    if len(changes) != 1:
        return False
    return not any(_overlap(changes[0], other) for other in all_changes if other != changes[0])


def _overlap(one: Replacement, other: Replacement) -> bool:
    if one.path != other.path:
        return False
    return one.line < other.line + other.deleted and other.line < one.line + one.deleted


def _fix(description: str, change: Replacement) -> dict[str, Any]:
    artifact_change = {"artifactLocation": _artifact(change.path), "replacements": [_replacement(change)]}
    return {"description": _message(description), "artifactChanges": [artifact_change]}


def _replacement(change: Replacement) -> dict[str, Any]:
    """reviewdog suggests every line that the region touches, so it stops before the last line's end if it can."""
    region = {"startLine": change.line, "startColumn": 1}
    text = change.text
    if change.deleted and text:
        region["endLine"] = change.line + change.deleted - 1
        text = text.removesuffix("\n").removesuffix("\r")
    else:
        region.update(endLine=change.line + change.deleted, endColumn=1)
    return {"deletedRegion": region, "insertedContent": {"text": text}}


def _location(place: Place | None) -> dict[str, Any]:
    if place is None:  # code scanning requires a location, so this fault gets the project's folder
        return {"physicalLocation": {"artifactLocation": _artifact(".")}}
    line, end_line, column, end_column = repository.span_in_file(place)
    region = {"startLine": line, "endLine": end_line}
    if column and end_column:
        region.update(startColumn=column, endColumn=end_column)
    return {"physicalLocation": {"artifactLocation": _artifact(place.path), "region": region}}


def _artifact(path: str) -> dict[str, str]:
    relative = repository.from_root(path)
    if relative.startswith("../"):  # SARIF allows no way out of a base
        return {"uri": Path(path).resolve().as_uri()}
    return {"uri": quote(relative, errors="surrogateescape"), "uriBaseId": "%SRCROOT%"}


def _message(text: str) -> dict[str, str]:
    return {"text": wording.printable(text).translate(_ESCAPES)}
