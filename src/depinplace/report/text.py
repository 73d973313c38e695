"""The labelled report for people."""

from __future__ import annotations

import textwrap
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from depinplace.findings import Finding, Place, Results
from depinplace.report import kinds, repairs, wording


class Row(NamedTuple):
    text: str
    style: str = ""  # a style of Rich


_MOST_LINES = 4


def render(report: Results) -> str:
    return "".join(f"{row.text}\n" for row in rows(report))


def rows(report: Results) -> Iterator[Row]:
    findings = (row for finding in report.findings for row in (*finding_rows(finding), Row("")))
    for row in (*findings, *closing_rows(report)):
        yield row._replace(text=wording.printable(row.text))


def closing_rows(report: Results) -> Iterator[Row]:
    for target in report.targets:
        if target.output.strip():
            yield Row(f"Output of {target.name}:", "bold")
            yield Row(
                textwrap.indent(target.output.rstrip().replace("\r", "\n"), "  | ", lambda line: True), "dim"
            )
        yield Row(wording.about_target(target), {"unchecked": "red", "clean": "green"}.get(target.status, ""))
    for sentence in wording.summary(report):
        yield Row(
            sentence,
            "red" if sentence == report.error else "green" if sentence.startswith("Verified") else "",
        )


def finding_rows(finding: Finding) -> Iterator[Row]:
    main = finding.write or finding.saved or finding.backward
    ranks = f"  (rank {', '.join(map(str, finding.ranks))})" if finding.ranks else ""
    yield Row(f"{main or 'unknown place'}  {finding.kind}{ranks}", "bold")
    saves, writes, needs = kinds.labels(finding)
    labels = [
        (finding.saved, "-", saves, "cyan"),
        (finding.write, "^", writes, "red"),
        (finding.library, "^", "the write, inside an installed package", "red"),
        (finding.backward, "-", needs, "cyan"),
    ]
    previous, shown = main, None
    for place, mark, label, style in labels:
        if place is None or previous is None:
            continue
        if (place.path, place.cell) != (previous.path, previous.cell):
            yield Row(f"      --> {str(place).rpartition(':')[0]}", "dim")
        source = list(_source(place))
        yield from source if source != shown else ()
        yield Row(f"      |  {_underline(place, mark)} {label}", style)
        previous, shown = place, source
    plain = finding.kind == "overwritten-saved-tensor" and finding.message.startswith("This write")
    for sentence in ("" if plain else finding.message, repairs.about_repair(finding)):
        if sentence:
            yield Row(f"  {sentence}")
    if finding.repair and finding.repair.status in ("needs-unsafe-fixes", "suggested"):
        yield from (row._replace(text=f"    {row.text}") for row in diff_rows(finding.repair.diff))


def diff_rows(diff: str) -> Iterator[Row]:
    for line in diff.replace("\r\n", "\n").removesuffix("\n").split("\n") if diff else ():
        style = (
            "bold"
            if line[:3] in ("+++", "---")
            else {"+": "green", "-": "red", "@": "cyan"}.get(line[:1], "")
        )
        yield Row(wording.printable(line), style)


def _source(place: Place) -> Iterator[Row]:
    lines = place.source.split("\n")
    margin = _margin(place)
    for number, line in list(enumerate(lines, place.line))[:_MOST_LINES]:
        yield Row(f"{number:>5} |  {line[margin:].expandtabs(4)}")


def _margin(place: Place) -> int:
    return min(
        (len(line) - len(line.lstrip()) for line in place.source.split("\n") if line.strip()), default=0
    )


def _underline(place: Place, mark: str) -> str:
    lines, margin = place.source.split("\n"), _margin(place)
    if len(lines) > 1:
        return mark * max(_width(line[margin:]) for line in lines[:_MOST_LINES])
    start = _width(lines[0][margin : place.column - 1])
    return " " * start + mark * max(_width(lines[0][margin : place.end_column - 1]) - start, 1)


def _width(text: str) -> int:
    shown = wording.printable(text.expandtabs(4))
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in shown
    )
