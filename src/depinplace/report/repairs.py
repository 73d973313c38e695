"""The sentences about a finding's repair and its alternatives."""

from __future__ import annotations

from depinplace.findings import Alternative, Finding, Repair
from depinplace.report.wording import file_and_line, sentence

# A repair with one of these statuses is in the report's diff. The others carry a diff of their own.
IN_THE_DIFF = ("applied", "proposed")

_SAFE_OPENINGS = {"applied": "Repaired", "proposed": "Repair"}
_OPENINGS = {
    "applied": "Repaired (unsafe)",
    "proposed": "Unsafe repair",
    "needs-unsafe-fixes": "Unsafe repair, applied only with --unsafe-fixes",
    "suggested": "Installed packages are never edited. Verified change to suggest to the library",
    "unverified": "Unverified repair, which is never written",
}


def about_repair(finding: Finding) -> list[str]:
    """A line for what is done, and one for why it holds or could not be verified."""
    repair = finding.repair
    if repair is None:
        if finding.rejected:
            return [sentence(f"No repair passed verification: {finding.rejected}")]
        return []
    lines = [f"{_opening(repair)}: {repair.description}. {repair.note}".strip()]
    if repair.status == "unverified":
        if finding.rejected:
            lines.append(sentence(f"It could not be verified: {finding.rejected}"))
    elif repair.holds:
        lines.append(sentence(f"Holds beyond this run: {repair.holds}"))
    return lines


def _opening(repair: Repair) -> str:
    if repair.safe and repair.status in _SAFE_OPENINGS:
        return _SAFE_OPENINGS[repair.status]
    return _OPENINGS[repair.status]


def about_alternative(alternative: Alternative) -> str:
    flags = f"--use {alternative.rule}"
    if not alternative.safe:
        flags += " --unsafe-fixes"
    return f"Or, with {flags}: {with_consequences(alternative)}"


def with_consequences(alternative: Alternative) -> str:
    sentences = [sentence(alternative.description)]
    if alternative.obstacle:
        obstacle = alternative.obstacle.removesuffix(".")
        if alternative.place and file_and_line(alternative.place) not in obstacle:
            obstacle += f" ({file_and_line(alternative.place)})"
        sentences.append(f"In its way: {obstacle}.")
    if alternative.effect:
        sentences.append(sentence(f"Measured: {alternative.effect}"))
    return " ".join(sentences)


def all_lines(finding: Finding) -> list[str]:
    return [*about_repair(finding), *map(about_alternative, finding.alternatives)]
