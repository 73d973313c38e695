"""The labelled report for people, as rows that a terminal or a notebook can colour."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from depinplace.findings import Finding, Results
from depinplace.report import kinds, repairs, snippets, wording

_TARGET_STYLES = {"unchecked": "red", "clean": "green"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


class Row(NamedTuple):
    text: str
    style: str = ""  # a style of Rich


def render(report: Results) -> str:
    return "".join(f"{row.text}\n" for row in rows(report))


def rows(report: Results) -> Iterator[Row]:
    for row in _raw_rows(report):
        yield Row(wording.printable(row.text), row.style)


def _raw_rows(report: Results) -> Iterator[Row]:
    for finding in report.findings:
        yield from finding_rows(finding)
        yield Row("")
    yield from closing_rows(report)


def closing_rows(report: Results) -> Iterator[Row]:
    for target in report.targets:
        if output := target.output.rstrip().replace("\r", "\n"):
            yield Row(f"Output of {target.name}:", "bold")
            yield Row(textwrap.indent(output, "  | ", lambda line: True), "dim")
        yield Row(wording.about_target(target), _TARGET_STYLES.get(target.status, ""))
    for sentence in wording.summary(report):
        if sentence == report.error:
            yield Row(sentence, "red")
        elif sentence.startswith("Verified"):
            yield Row(sentence, "green")
        else:
            yield Row(sentence)


def finding_rows(finding: Finding) -> Iterator[Row]:
    yield from fault_rows(finding)
    for line in repairs.about_repair(finding):
        yield Row(f"  {line}")
    if finding.repair and finding.repair.status not in repairs.IN_THE_DIFF:
        yield from diff_rows(finding.repair.diff, indent="    ")
    for alternative in finding.alternatives:
        yield Row(f"  {repairs.about_alternative(alternative)}", "dim")


def fault_rows(finding: Finding) -> Iterator[Row]:
    """What is wrong, with no word of a repair."""
    heading = f"{wording.main_place(finding) or 'unknown place'}  {finding.kind}"
    if finding.ranks:
        heading += f"  (rank {', '.join(map(str, finding.ranks))})"
    yield Row(heading, "bold")
    yield from _labelled_source(finding)
    if not _labels_say_it_all(finding):
        yield Row(f"  {finding.message}")


def _labelled_source(finding: Finding) -> Iterator[Row]:
    saves, writes, needs = kinds.labels(finding)
    labels = [
        (finding.saved, "-", saves, "cyan"),
        (finding.write, "^", writes, "red"),
        (finding.library, "^", "the write, inside an installed package", "red"),
        (finding.reader, "-", "may read what the write wrote", "yellow"),
        (finding.backward, "-", needs, "cyan"),
    ]
    previous = wording.main_place(finding)
    previous_lines = None
    for place, mark, label, style in labels:
        if place is None or previous is None:
            continue
        if (place.path, place.cell) != (previous.path, previous.cell):
            yield Row(f"      --> {wording.file_and_line(place)}", "dim")
            previous_lines = None
        lines = snippets.quoted(place)
        if lines != previous_lines:
            yield from map(Row, lines)
        yield Row(snippets.underline(place, mark, label), style)
        previous, previous_lines = place, lines


def _labels_say_it_all(finding: Finding) -> bool:
    """True of one sentence on a plain write. A layer's name, or a second sentence, tells more."""
    if finding.kind != "overwritten-saved-tensor" or not finding.message.startswith("This write"):
        return False
    return finding.message.endswith(f"which {finding.saved_by} saved for backward.")


def diff_rows(diff: str, indent: str = "") -> Iterator[Row]:
    if not diff:
        return
    for line in diff.replace("\r\n", "\n").removesuffix("\n").split("\n"):
        style = _DIFF_STYLES.get(line[:1], "")
        if line.startswith(("+++", "---")):
            style = "bold"
        yield Row(indent + wording.printable(line), style)
