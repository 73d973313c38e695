"""Workflow commands that annotate lines, and the Markdown job summary."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from depinplace.findings import Finding, Place, Results
from depinplace.report import repairs, repository, text, wording

_MOST_SUMMARY_BYTES = 1000 * 1000  # GitHub drops a summary above 1 MiB


def render(report: Results) -> str:
    """GitHub shows ten annotations of a level in each step, so the faults that remain come first."""
    commands = []
    for problem in wording.problems(report):
        commands.append(_command("error", problem, title="depinplace"))
    for finding in sorted(report.findings, key=lambda finding: finding.repaired):
        commands.append(_annotation(finding))
    for suspect in report.suspects:
        commands.append(_command("notice", wording.SUSPECT, **_position(suspect), title="depinplace suspect"))
    return "".join(commands)


def _annotation(finding: Finding) -> str:
    place = wording.main_place(finding)
    lines = [finding.message]
    if place and place.cell:
        lines.insert(0, f"Cell {place.cell}, line {place.line}.")
    if finding.saved:
        lines.append(f"Saved at {_from_root(finding.saved)}.")
    if finding.reader:
        lines.append(f"What is written is read at {_from_root(finding.reader)}.")
    lines += repairs.all_lines(finding)
    level = "warning" if finding.repaired else "error"
    return _command(level, "\n".join(lines), **_position(place), title=f"depinplace {finding.kind}")


def _from_root(place: Place) -> Place:
    return replace(place, path=repository.from_root(place.path))


def _position(place: Place | None) -> dict[str, object]:
    if place is None:
        return {}
    line, end_line, column, end_column = repository.span_in_file(place)
    position: dict[str, object] = {
        "file": repository.from_root(place.path),
        "line": line,
        "endLine": end_line,
    }
    if line == end_line and end_column:  # GitHub takes columns only within a line, and includes the last
        position.update(col=column, endColumn=end_column - 1)
    return position


def _command(level: str, message: str, **properties: object) -> str:
    listed = ",".join(f"{name}={_property(value)}" for name, value in properties.items())
    return f"::{level} {listed}::{_data(message)}\n"


def _data(value: str) -> str:
    readable = "\r".join(map(wording.printable, value.split("\r")))
    return readable.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(value: object) -> str:
    return _data(str(value)).replace(":", "%3A").replace(",", "%2C")


def defused(log: str) -> str:
    """The runner obeys commands on stderr too, and the explanation quotes the user's text.

    A command is `::` at the start of a line, or `##[` anywhere. `::stop-commands::` is no cure: the runner
    reads stdout and stderr in separate threads, so it could swallow the annotations.
    """
    return re.sub(r"(^|[\r\n])([^\S\r\n]*)::", r"\1\2\\::", log).replace("##[", "##\\[")


def summary(report: Results) -> str:
    kept, size = [], 0
    for section in _sections(report):
        size += len(section.encode()) + 1
        if size > _MOST_SUMMARY_BYTES:
            kept.append("The rest does not fit into a job summary. See the log.\n")
            break
        kept.append(section)
    return "\n".join(kept)


def _sections(report: Results) -> Iterator[str]:
    """All that comes from the user's files stands in code blocks, where it cannot be markup."""
    yield f"## depinplace: {_headline(report)}\n"
    closing = [row.text for row in text.closing_rows(report)]
    if (folder := repository.from_root(".")) != ".":
        closing.append(f"Paths count from {folder}/.")
    yield _fenced("\n".join(closing), "text")
    for number, finding in enumerate(report.findings, 1):
        labelled = "\n".join(row.text for row in text.finding_rows(finding))
        yield f"### {number}. {finding.kind}\n\n{_fenced(labelled, 'text')}"
    if report.diff:
        yield f"### Diff\n\n{_fenced(report.diff, 'diff')}"


def _headline(report: Results) -> str:
    repaired = sum(finding.repaired for finding in report.findings)
    parts = []
    if repaired:
        parts.append(f"repaired {wording.counted(repaired, 'line')}")
    if report.exit_code == 1:
        parts.append(f"{wording.counted(len(report.findings) - repaired, 'faulty line')} left")
    if report.exit_code == 2:
        parts.append("could not check")
    if parts:
        return "; ".join(parts)
    if any(target.stopped for target in report.targets):
        return "no fault in the steps that ran"
    return "no fault"


def _fenced(content: str, language: str) -> str:
    longest = max(map(len, re.findall("`+", content)), default=0)
    fence = "`" * max(longest + 1, 3)
    # Only the last newline goes: a diff may end in blank lines of context.
    shown = wording.printable(content.replace("\r\n", "\n")).removesuffix("\n")
    return f"{fence}{language}\n{shown}\n{fence}\n"
