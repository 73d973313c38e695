"""Workflow commands that annotate lines, and the Markdown job summary."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from depinplace.findings import Finding, Results
from depinplace.report import repairs, repository, text, wording

_MOST_SUMMARY_BYTES = 1000 * 1000  # GitHub drops a summary above 1 MiB


def _data(value: str) -> str:
    return "%0D".join(
        wording.printable(part).replace("%", "%25").replace("\n", "%0A") for part in value.split("\r")
    )


def _property(value: object) -> str:
    return _data(str(value)).replace(":", "%3A").replace(",", "%2C")


def _command(level: str, message: str, **properties: object) -> str:
    listed = ",".join(f"{name}={_property(value)}" for name, value in properties.items() if value is not None)
    return f"::{level} {listed}::{_data(message)}\n"


def render(report: Results) -> str:
    """GitHub shows ten annotations of a level in each step, so the faults that remain come first."""
    problems = [wording.about_target(target) for target in report.targets if target.status == "unchecked"]
    errors = [
        _command("error", problem, title="depinplace") for problem in filter(None, [*problems, report.error])
    ]
    return "".join(
        [*errors, *map(_annotation, sorted(report.findings, key=lambda finding: finding.repaired))]
    )


def _annotation(finding: Finding) -> str:
    place = finding.write or finding.saved or finding.backward
    saved = ""
    if finding.saved:
        saved = f"Saved at {replace(finding.saved, path=repository.from_root(finding.saved.path))}."
    cell = f"Cell {place.cell}, line {place.line}." if place and place.cell else ""
    message = "\n".join(filter(None, [cell, finding.message, saved, repairs.about_repair(finding)]))
    level, title = "warning" if finding.repaired else "error", f"depinplace {finding.kind}"
    if place is None:
        return _command(level, message, title=title)
    line, end_line, column, end_column = repository.span_in_file(place)
    columns = {"col": column, "endColumn": end_column and end_column - 1} if line == end_line else {}
    return _command(
        level,
        message,
        file=repository.from_root(place.path),
        line=line,
        endLine=end_line,
        **columns,
        title=title,
    )


def defused(log: str) -> str:
    """The runner obeys commands on stderr too, and the explanation quotes the user's text.

    A command is `::` at the start of a line, or `##[` anywhere. `::stop-commands::` is no cure: the runner
    reads stdout and stderr in separate threads, so it could swallow the annotations.
    """
    return re.sub(r"(^|[\r\n])([^\S\r\n]*)::", r"\1\2\\::", log).replace("##[", "##\\[")


def _fenced(content: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    # Only the last newline goes: a diff may end in blank lines of context.
    shown = wording.printable(content.replace("\r\n", "\n")).removesuffix("\n")
    return f"{fence}{language}\n{shown}\n{fence}\n"


def _sections(report: Results) -> Iterator[str]:
    """All that comes from the user's files stands in code blocks, where it cannot be markup."""
    repaired = sum(finding.repaired for finding in report.findings)
    outcome = {
        0: f"repaired {wording.counted(repaired, 'line')}" if repaired else "no fault",
        1: f"{wording.counted(len(report.findings) - repaired, 'faulty line')} left",
        2: "could not check",
    }[report.exit_code]
    if repaired and report.exit_code:
        outcome = f"repaired {wording.counted(repaired, 'line')}; {outcome}"
    yield f"## depinplace: {outcome}\n"
    closing = [row.text for row in text.closing_rows(report)]
    if (folder := repository.from_root(".")) != ".":
        closing.append(f"Paths count from {folder}/.")
    yield _fenced("\n".join(closing), "text")
    for number, finding in enumerate(report.findings, 1):
        labelled = "\n".join(row.text for row in text.finding_rows(finding))
        yield f"### {number}. {finding.kind}\n\n{_fenced(labelled, 'text')}"
    if report.diff:
        yield f"### Diff\n\n{_fenced(report.diff, 'diff')}"


def summary(report: Results) -> str:
    kept, size = [], 0
    for section in _sections(report):
        size += len(section.encode()) + 1
        if size > _MOST_SUMMARY_BYTES:
            kept.append("The rest does not fit into a job summary. See the log.\n")
            break
        kept.append(section)
    return "\n".join(kept)
