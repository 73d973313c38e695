"""SARIF 2.1.0, for code scanning and reviewdog."""

from __future__ import annotations

import json
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from depinplace.findings import Finding, Place, Repair, Replacement, Results
from depinplace.report import kinds, repairs, repository, wording

_HELP = (
    "Run `depinplace fix` on the same target for a repair whose values and gradients are verified. "
    "To suppress the finding, put `# depinplace: ignore` on the line."
)


def _message(text: str) -> dict[str, str]:
    """Square brackets would start a link, and braces a placeholder."""
    escaped = {"[": "\\[", "]": "\\]", "\\": "\\\\", "{": "{{", "}": "}}"}
    return {"text": wording.printable(text).translate(str.maketrans(escaped))}


def _artifact(path: str) -> dict[str, str]:
    relative = repository.from_root(path)
    if relative.startswith("../"):  # SARIF allows no way out of a base
        return {"uri": Path(path).resolve().as_uri()}
    return {"uri": quote(relative, errors="surrogateescape"), "uriBaseId": "%SRCROOT%"}


def _location(place: Place) -> dict[str, Any]:
    region = zip(
        ("startLine", "endLine", "startColumn", "endColumn"), repository.span_in_file(place), strict=True
    )
    physical = {
        "artifactLocation": _artifact(place.path),
        "region": {k: v for k, v in region if v is not None},
    }
    return {"physicalLocation": physical}


def _deleted_region(change: Replacement) -> dict[str, int]:
    start, end = {"startLine": change.line, "startColumn": 1}, change.line + change.deleted
    if change.deleted and change.text and not change.text.endswith("\n"):
        return {**start, "endLine": end - 1}  # the file ends without a newline, so no line follows
    return {**start, "endLine": end, "endColumn": 1}


def _fix(repair: Repair) -> dict[str, Any]:
    by_file = defaultdict(list)
    for change in repair.replacements:
        region = _deleted_region(change)
        by_file[change.path].append({"deletedRegion": region, "insertedContent": {"text": change.text}})
    changes = [
        {"artifactLocation": _artifact(path), "replacements": spans} for path, spans in by_file.items()
    ]
    return {"description": _message(repair.description), "artifactChanges": changes}


def _result(finding: Finding) -> dict[str, Any]:
    place = finding.write or finding.saved or finding.backward
    cell = f"Cell {place.cell}, line {place.line}: " if place and place.cell else ""
    related = [
        (number, other, role)
        for number, other, role in (
            (1, finding.saved, "Saved here"),
            (2, finding.backward, "Backward runs here"),
        )
        if other
    ]
    message = _message(f"{cell}{finding.message} {repairs.about_repair(finding)}".strip())
    # Code scanning shows a related location only if the message links to it.
    message["text"] += "".join(f" [{role}]({number})." for number, _, role in related)
    repair = finding.repair
    return {
        "ruleId": finding.kind,
        "ruleIndex": list(kinds.KINDS).index(finding.kind),
        "level": "note" if finding.repaired else "error",
        "message": message,
        # Code scanning requires a location, so a fault with no known line gets the project's folder.
        "locations": [
            _location(place) if place else {"physicalLocation": {"artifactLocation": _artifact(".")}}
        ],
        "relatedLocations": [
            {"id": number, **_location(other), "message": _message(f"{role}.")}
            for number, other, role in related
        ],
        # Tools apply a fix with one click, so only those that `fix` itself would apply are offered.
        "fixes": [_fix(repair)] if repair and repair.status in ("applied", "proposed") else [],
    }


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


def render(report: Results) -> str:
    problems = [wording.about_target(target) for target in report.targets if target.status == "unchecked"]
    driver = {
        "name": "depinplace",
        "version": version("depinplace"),
        "rules": [_rule(*k) for k in kinds.KINDS.items()],
    }
    invocation = {
        "executionSuccessful": report.exit_code != 2,
        "exitCode": report.exit_code,
        "toolExecutionNotifications": [
            {"level": "error", "message": _message(problem)}
            for problem in filter(None, [*problems, report.error])
        ],
    }
    run = {
        "tool": {"driver": driver},
        "invocations": [invocation],
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding) for finding in report.findings],
    }
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2) + "\n"
